"""Runs one thing on each engine."""

import torch

from torch_rknn import npu


def on_cpu(function, *arguments, **keywords):
    with npu.using(device="cpu"), torch.no_grad():
        return function(*arguments, **keywords)


def on_npu(function, *arguments, **keywords):
    before = npu.report()
    with npu.using(device="npu"), torch.no_grad():
        result = function(*arguments, **keywords)
    after = npu.report()
    assert after.npu_calls > before.npu_calls and after.cpu_calls == before.cpu_calls
    return result


def assert_same_bits(function, *arguments, **keywords):
    expected = on_cpu(function, *arguments, **keywords)
    torch.testing.assert_close(
        on_npu(function, *arguments, **keywords), expected, rtol=0, atol=0, equal_nan=True
    )


def assert_rows_close(actual, expected):
    """Within what rounding the activations to fp16 costs, however large or small each row is."""
    actual, expected = actual.double(), expected.double()
    assert ((actual - expected).norm(dim=-1) <= 2**-10 * expected.norm(dim=-1)).all()
