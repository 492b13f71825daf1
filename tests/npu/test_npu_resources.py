"""Contexts, memory, domains, cores and threads: bounded, freed, and idle when there is no work."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import standin
import torch
from engines import assert_same_bits, on_cpu, on_npu
from layer_checks import SCHEMES, packed_linear
from torch import nn

from torch_rknn import kernel_set, npu
from torch_rknn._native import control

pytestmark = pytest.mark.usefixtures("fresh_engine")


def stack(depth, width, scheme="w8a8"):
    return nn.Sequential(*(packed_linear(width, width, scheme, bias=True) for _ in range(depth)))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.standin
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_steady_state_creates_nothing(scheme):
    model, inputs = stack(8, 192, scheme), [torch.randn(m, 192) for m in (1, 40, 7)]
    for _ in range(2):
        with standin.counting() as rises:
            for x in inputs:
                on_npu(model, x)
    assert rises["contexts"] == rises["allocations"] == rises["imports"] == 0
    if "in place" in npu.report().entries[0].route:
        assert rises["bound_b_bytes"] == 0


@pytest.mark.parametrize("scheme", ["w8a8", "fp16"])
def test_both_engines_read_one_copy_of_the_weights(scheme):
    layer = packed_linear(256, 256, scheme)
    assert npu.place(layer.packed.data).data_ptr() == layer.packed.data_ptr()
    assert npu.report().resident_bytes == layer.packed.numel()


@pytest.mark.standin
def test_the_ring_does_not_grow_with_the_model():
    x, held = torch.randn(8, 512), []
    for depth in (4, 40):
        assert_same_bits(stack(depth, 512, "w4a8"), x)
        held.append([standin.counters()[name] for name in ("live_bytes", "live_contexts")])
    assert held[0] == held[1]


def test_everything_is_freed():
    on_npu(stack(1, 96), torch.randn(1, 96))  # opens what stays open: the library and the lock
    npu.reset()
    before = descriptors()
    for scheme in SCHEMES:
        on_npu(stack(4, 96, scheme), torch.randn(9, 96))
    npu.reset()
    report = npu.report()
    assert (descriptors(), report.contexts, report.buffers, report.resident_bytes) == (before, 0, 0, 0)


@pytest.mark.standin
def test_ever_new_shapes_keep_a_bounded_number_of_contexts():
    a, live = torch.ones(1, 32 * 24, dtype=torch.int8), []
    for k in range(32, 32 * 25, 32):
        for n in range(96, 96 * 6, 96):
            on_npu(torch.ops.rknn.matmul, a[:, :k], torch.ones(k, n, dtype=torch.int8))
        live.append(standin.counters()["live_contexts"])
    assert live[-1] == live[-4] < 300


@pytest.mark.standin
def test_layers_fill_domains_in_order():
    standin.configure(domain_bytes=4 << 20)
    npu.configure(first_domain=3)
    model, x = stack(32, 512), torch.randn(2, 512)
    domains = npu.report().domains
    assert len(domains) > 2 and domains == list(range(3, 3 + len(domains)))
    assert_same_bits(model, x)
    with standin.counting() as rises:
        on_npu(model, x)
    assert rises["domain_switches"] == len(domains)
    assert all(entry.route.endswith("in place") for entry in npu.report().entries)
    assert standin.counters()["live_allocations"] < 32 + 8 * len(domains)


@pytest.mark.standin
@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore::torch_rknn.npu.NpuWarning")
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_tiny_domains_and_few_handles(scheme):
    standin.configure(domain_bytes=1 << 20, handle_limit=64)
    model, x = stack(100, 96, scheme), torch.randn(200, 96)
    expected = on_cpu(model, x)
    for m in range(1, 201):
        assert torch.equal(model(x[:m]), expected[:m]), m
    report = npu.report()
    assert report.npu_calls == 100 * 200, report
    del model
    npu.reset()
    assert standin.counters()["live_allocations"] == standin.counters()["live_contexts"] == 0


@pytest.mark.standin
def test_weights_that_fit_no_domain_stay_in_ordinary_memory():
    standin.configure(domain_bytes=8 << 20, domains=1)
    with pytest.warns(npu.NpuWarning, match="ordinary memory") as said:
        model = stack(12, 1024)
    assert len(said) == 1
    assert_same_bits(model, torch.randn(2, 1024))


@pytest.mark.standin
@pytest.mark.parametrize("cores", [(0,), (2,), (0, 2), (0, 1, 2)])
def test_the_chosen_cores_run_at_once_and_give_one_answer(cores):
    npu.configure(cores=cores)
    layer, x = packed_linear(64, 96), torch.randn(4, 64)
    standin.configure(run_us=100_000)
    with standin.counting() as rises:
        assert_same_bits(layer, x)
    assert tuple(core for core in range(3) if rises[f"core{core}_runs"]) == cores
    assert standin.counters()["peak_parallel_runs"] >= len(cores)


@pytest.mark.standin
@pytest.mark.falls_back
@pytest.mark.parametrize(
    ("run_us", "verdict"),
    [(0, ("npu", "the NPU is faster at this size")), (200_000, ("cpu", "the CPU is as fast at this size"))],
)
def test_auto_follows_what_it_measures(request, run_us, verdict):
    """A slow CPU meets an NPU that costs nothing, or one that is far slower still."""
    npu.configure(min_rows=0)
    layer, x = packed_linear(2048, 2048), torch.zeros(512, 2048)
    standin.configure(free_above=0x8000, run_us=run_us)
    request.addfinalizer(partial(control, "kernel_set", kernel_set()))
    control("kernel_set", "portable")
    layer(x)
    assert [(entry.engine, entry.reason) for entry in npu.report().entries] == [verdict]


@pytest.mark.standin
@pytest.mark.parametrize(
    ("m", "n", "ms"),
    [(1, 2048, 0.390), (128, 2048, 0.797), (128, 8192, 3.102), (32, 768, 0.218), (512, 768, 1.080)],
)
def test_the_cost_model_meets_what_boards_report_for_one_core_at_k_2048(m, n, ms):
    npu.configure(cores=[0])
    terms = npu.plan_linear(m, 2048, n, "w8a8").terms
    assert 1e3 * (terms.runs + terms.arithmetic) == pytest.approx(ms, rel=0.15)


@pytest.mark.standin
@pytest.mark.parametrize(("scheme", "m", "k", "n"), [("w8a8", 4096, 32, 32), ("w4a8", 1, 2048, 4096)])
def test_the_next_rows_or_weights_are_made_ready_while_a_core_runs(scheme, m, k, n):
    npu.configure(cores=[0])
    layer, x = packed_linear(k, n, scheme), torch.randn(m, k)
    on_npu(layer, x)
    standin.configure(run_us=50_000)
    with standin.counting() as rises:
        on_npu(layer, x)
    assert rises["syncs_during_runs"] > 0


@pytest.mark.falls_back
def test_min_rows_divides_the_calls():
    npu.configure(min_rows=8)
    layer, x = packed_linear(64, 96), torch.randn(8, 64)
    assert torch.equal(layer(x[:7]), layer(x)[:7])
    assert {(entry.engine, entry.min_rows) for entry in npu.report().entries} == {("cpu", 7), ("npu", 8)}


def test_threads_share_the_npu():
    shared = stack(2, 96)

    def work(index):
        own = packed_linear(96, 200, ["w8a8", "w4a8"][index % 2])
        x = torch.randn(1 + 5 * index, 96)
        return own, x, own(shared(x))

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(24)))
    assert npu.report().npu_calls == 3 * 24
    assert all(torch.equal(output, on_cpu(own, on_cpu(shared, x))) for own, x, output in results)


def engine_threads():
    """How long each of the engine's threads has run, and how often."""
    tasks = [task for task in Path("/proc/self/task").iterdir() if "rknn" in (task / "comm").read_text()]
    return {task.name: (task / "schedstat").read_text() for task in tasks}


def test_no_thread_runs_while_idle():
    layer = packed_linear(64, 4096)
    on_npu(layer, torch.randn(600, 64))
    seen = [engine_threads()]
    while len(seen) < 2 or seen[-1] != seen[-2]:  # a late wake-up, or job control, may cost a try
        assert seen[0] and len(seen) < 6
        time.sleep(0.5)
        seen.append(engine_threads())
