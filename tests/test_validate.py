"""torch_rknn.validate, which needs no data and no device."""

import pytest
import torch

from torch_rknn import layout, validate

HALF, INT8 = torch.float16, torch.int8

pytestmark = pytest.mark.cpu_only


def meta(*shape, dtype=INT8):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed(k, n, dtype=INT8, **options):
    return torch.ops.rknn.pack_b(meta(k, n, dtype=dtype), **options)


def test_a_large_product_goes_to_the_npu_and_is_padded():
    verdict = validate("matmul", meta(4, 128, 2001), packed(2001, 4001), b_shape=(2001, 4001), chip="rk3588")
    assert verdict
    assert (verdict.engine, verdict.padded) == ("npu", (512, 2016, 4032))
    assert (verdict.out_shape, verdict.out_dtype) == ((4, 128, 4001), torch.int32)


@pytest.mark.parametrize("chip", layout.CHIPS)
def test_a_tiny_product_stays_on_the_cpu(chip):
    verdict = validate(
        "qmatmul", meta(1, 32, dtype=torch.uint8), meta(32, 32), scale=torch.ones(()), chip=chip
    )
    assert (verdict.valid, verdict.engine, verdict.out_dtype) == (True, "cpu", torch.float32)
    assert verdict.reason


def test_what_no_npu_runs_is_valid_on_the_cpu():
    a = meta(512, 2048, dtype=torch.float32)
    verdict = validate("matmul", a, a, trans_b=True, chip="rk3588")
    assert (verdict.engine, verdict.reason) == ("cpu", "no NPU multiplies torch.float32")
    scale = meta(64, 2048, dtype=HALF)
    verdict = validate("matmul", a.half(), meta(2048, 2048), b_scale=scale, group_size=32, chip="rk3588")
    assert verdict.engine == "cpu"
    assert "scales that change along K" in verdict.reason


def test_real_tensors_need_no_b_shape():
    a, b = torch.ones(3, 70, dtype=HALF), torch.ops.rknn.pack_b(torch.ones(70, 9, dtype=INT8), b_bits=4)
    for options in ({}, {"trans_b": True}):
        verdict = validate("matmul", a, b, **options)
        assert (verdict.out_shape, verdict.out_dtype) == ((3, 9), HALF)


def test_an_unknown_chip_or_operator_is_the_callers_mistake():
    with pytest.raises(ValueError, match="expected one of the chips"):
        validate("matmul", meta(3), meta(3), chip="rk1")
    with pytest.raises(ValueError, match="expected the operator"):
        validate("linear", meta(3), meta(3))
