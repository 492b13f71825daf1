"""Whatever goes wrong, `auto` gives the right answer and says why once, and `npu` raises."""

import itertools

import pytest
import standin
import torch
from engines import on_cpu, on_npu
from layer_checks import packed_linear

from torch_rknn import Linear, npu

pytestmark = [pytest.mark.standin, pytest.mark.falls_back, pytest.mark.usefixtures("fresh_engine")]

FP16, INT8 = 1 << 1, 1 << 2

# The stand-in's settings, and the cause and the remedy that must be named.
FAULTS = {
    "failed run": ({"fail_run": 1}, "rknn_matmul_run failed.*dmesg"),
    "third run": ({"fail_run": 3, "failures": 1}, "rknn_matmul_run failed.*dmesg"),
    "timeout": ({"fail_run": 1, "run_error": -2}, "timed out.*dmesg"),
    "failed bind": ({"fail_bind": 1}, "rknn_matmul_set_io_mem failed.*install"),
    "failed sync": ({"fail_sync": 1}, "rknn_mem_sync failed.*install"),
    "failed creation": ({"fail_create": 1}, "creating an NPU context.*install"),
    "failed allocation": ({"fail_allocate": 1}, "cannot allocate NPU memory.*free memory"),
    "zeros": ({"zero_types": INT8}, "wrong result.*install"),
    "halved weights": ({"halved_types": INT8}, "wrong result.*install"),
    "refused type": ({"refused_types": INT8}, "int8 x int8.*refused.*install"),
}


def layer_and_input(scheme, when):
    """`when` the fault strikes: before anything is checked, or once the NPU is trusted."""
    x = torch.randn(4, 128)
    if when == "at once":
        return on_cpu(packed_linear, 128, 128, scheme), x
    on_npu(packed_linear(64, 96, scheme), torch.randn(1, 64))
    return packed_linear(128, 128, scheme), x


@pytest.mark.parametrize("when", ["at once", "later"])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
@pytest.mark.parametrize("fault", FAULTS)
class TestEachFault:
    def test_auto_goes_on_with_the_cpu(self, fault, scheme, when):
        settings, message = FAULTS[fault]
        layer, x = layer_and_input(scheme, when)
        standin.configure(**settings)
        with pytest.warns(npu.NpuWarning, match=message) as said:
            for batch in (x, -x, torch.cat([x, x])):
                assert torch.equal(layer(batch), on_cpu(layer, batch))
        assert len(said) == 1

    def test_npu_raises_and_recovers(self, fault, scheme, when):
        settings, message = FAULTS[fault]
        if (fault, when) == ("third run", "at once"):
            settings = settings | {"fail_run": 2}  # the third is another core's check, which only warns
        layer, x = layer_and_input(scheme, when)
        standin.configure(**settings)
        with pytest.raises(RuntimeError, match=message):
            on_npu(layer, x)
        standin.restore()
        assert torch.equal(on_npu(layer, x), on_cpu(layer, x))


@pytest.mark.filterwarnings("ignore::torch_rknn.npu.NpuWarning")
@pytest.mark.parametrize("failures", [1, 1000])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "fp16"])
@pytest.mark.parametrize("call", ["create", "allocate", "import", "bind", "sync", "run"])
def test_a_failure_at_any_point_leaves_the_right_answer_and_no_leak(call, scheme, failures):
    k = {"w8a8": 8224, "w4a8": 8224, "fp16": 2080}[scheme] if call == "import" else 32  # two segments
    x = torch.randn(2 if call == "import" else 520, k)  # two chunks
    x[1, 0] = torch.inf
    original = torch.nn.Linear(k, 96)
    expected = on_cpu(on_cpu(Linear.from_float, original, scheme), x)
    for nth in itertools.count(1):
        standin.configure(**{f"fail_{call}": nth}, failures=failures)
        with standin.counting() as rises:
            actual = Linear.from_float(original, scheme)(x)
        tolerance = 2e-3 if scheme == "fp16" else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        del actual
        standin.restore()
        npu.reset()
        counters = standin.counters()
        assert [counters[f"live_{kind}"] for kind in ("contexts", "allocations", "imports")] == [0, 0, 0], nth
        if not rises["injected"]:
            break
    assert nth > 3


@pytest.mark.parametrize("scheme", ["w8a8", "fp16", "w8a16"])
def test_zeros_from_the_npu_are_noticed_among_rows_of_zeros(scheme):
    layer, x = packed_linear(64, 96, scheme), torch.zeros(200, 64)
    x[77] = torch.randn(64)
    on_npu(layer, x)
    standin.configure(zero_types=FP16 | INT8)
    with pytest.warns(npu.NpuWarning, match="wrong result"):
        assert torch.equal(layer(x), on_cpu(layer, x))


def test_a_wrong_type_leaves_the_others_in_use():
    standin.configure(zero_types=FP16)
    x, good = torch.randn(4, 128), packed_linear(128, 128)
    with pytest.warns(npu.NpuWarning, match="fp16 x fp16 fails its known-answer check"):
        bad = packed_linear(128, 128, "fp16")
        assert torch.equal(bad(x), on_cpu(bad, x))
    with standin.counting() as rises:
        assert torch.equal(good(x), on_cpu(good, x))
    assert rises["runs"] > 0
    assert {(entry.engine, "known-answer" in entry.reason) for entry in npu.report().entries} == {
        ("npu", False),
        ("cpu", True),
    }


def test_a_cut_down_chip_uses_the_cores_that_it_has():
    standin.configure(cores=2)
    x = torch.randn(4, 64)
    with pytest.warns(npu.NpuWarning, match="core 2 is left out"):
        layer = packed_linear(64, 96)
    assert torch.equal(on_npu(layer, x), on_cpu(layer, x))
    assert npu.report().cores == 2


def test_nothing_depends_on_a_query():
    standin.configure(fail_query=1)
    layer, x = packed_linear(64, 96), torch.randn(4, 64)
    assert torch.equal(on_npu(layer, x), on_cpu(layer, x))
    assert npu.diagnose().problems == []


def test_the_wrong_chip_name_is_noticed():
    standin.configure(chip="rk3566")
    with pytest.raises(RuntimeError, match="TORCH_RKNN_CHIP"):
        on_npu(packed_linear, 64, 96)
