"""Compiled models use the NPU, and their fused products give the CPU's results there."""

import itertools

import pytest
import standin
import torch
from compiling import fresh, relative_error
from engines import assert_same_bits, on_cpu, on_npu
from torch import nn
from torch.nn.functional import silu

import torch_rknn
from torch_rknn import npu
from torch_rknn.compile import summaries


@pytest.fixture(autouse=True)
def forget_graphs():
    yield
    torch._dynamo.reset()  # they hold weights in NPU memory


class GatedBlock(nn.Module):
    """Compiles to products whose output is their own gate or residual, so none may run twice."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 200), nn.Linear(64, 200), nn.Linear(200, 64)

    def forward(self, x):
        x = x * 2
        return x + self.down(silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "fp16"])
def test_the_backend_packs_float_weights_for_the_npu(scheme):
    block = GatedBlock()
    compiled = fresh(block, dynamic=True, scheme=scheme)
    for m in (2, 37, 600):
        x = torch.randn(m, 64)
        if scheme == "fp16":
            assert relative_error(on_npu(compiled, x), on_cpu(block, x)) < 1e-3
        else:
            on_npu(compiled, x)
            assert_same_bits(compiled, x)
    assert summaries[-1].products == 3
    report = npu.report()
    assert {entry.route for entry in report.entries} == {npu.routes(report.chip)[scheme]}


@pytest.mark.standin
@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore::torch_rknn.npu.NpuWarning")
@pytest.mark.parametrize("scheme", ["w8a8", "fp16"])
def test_the_cpu_finishes_fused_products_from_any_failed_run(fresh_engine, scheme):
    block, x = torch_rknn.swap_linear(GatedBlock(), scheme), torch.randn(520, 64)  # two chunks
    x[3, 0] = torch.inf
    compiled = fresh(block)
    expected = on_cpu(compiled, x)
    assert summaries[-1].fusions.keys() >= {"gate", "residual"}
    for nth in itertools.count(1):
        on_npu(compiled, x)
        standin.configure(fail_run=nth)
        with standin.counting() as rises, torch.no_grad():
            actual = compiled(x)
        tolerance = 5e-3 if scheme == "fp16" else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        standin.restore()
        npu.reset()
        if not rises["injected"]:
            break
    assert nth > 6
