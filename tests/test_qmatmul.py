"""rknn::qmatmul, against int64 arithmetic, ONNX Runtime and gemmlowp."""

import itertools
import math

import gemmlowp
import pytest
import torch
from operands import onnx_runtime, operand, strided_views

from torch_rknn import quantize_multiplier

ops = torch.ops.rknn
INT8, UINT8 = torch.int8, torch.uint8
PAIRS = list(itertools.product([UINT8, INT8], repeat=2))
NARROW = [UINT8, INT8, torch.int16]
INT32 = torch.iinfo(torch.int32)


def affine_problem(a_dtype=UINT8, b_dtype=INT8, m=19, k=75, n=37, per_column=True):
    """The operands, the keywords, and the exact sums."""
    a, b = operand((m, k), a_dtype), operand((k, n), b_dtype)
    options = {
        "a_zero_point": operand((), a_dtype),
        "b_zero_point": operand((n,) if per_column else (), b_dtype),
        "bias": torch.randint(-9999, 9999, (n,), dtype=torch.int32),
    }
    sums = (a.long() - options["a_zero_point"]) @ (b.long() - options["b_zero_point"]) + options["bias"]
    return a, b, options, sums


def saturated(values, dtype):
    return values.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def assert_equal(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def with_sums(sums, **stage):
    """qmatmul's output stage alone: a zero product leaves the bias."""
    a, b = torch.zeros(1, 1, dtype=INT8), torch.zeros(1, len(sums), dtype=INT8)
    return ops.qmatmul(a, b, bias=sums, **stage)[0]


@pytest.mark.parametrize(("a_dtype", "b_dtype"), PAIRS, ids=str)
@pytest.mark.parametrize("per_column", [False, True])
def test_sums_are_exact(kernel_set, a_dtype, b_dtype, per_column):
    for m, k, n in [(1, 33, 3), (19, 75, 37), (70, 300, 130), (2, 0, 5), (2, 8250, 3)]:
        a, b, options, sums = affine_problem(a_dtype, b_dtype, m, k, n, per_column)
        assert_equal(ops.qmatmul(a, b, **options), sums.int())
        assert_equal(ops.qmatmul(a, b.T.contiguous(), trans_b=True, **options), sums.int())
        assert_equal(ops.qmatmul(a, ops.pack_b(b), **options), sums.int())
        assert_equal(ops.qmatmul(a, b), (a.long() @ b.long()).int())


def test_batches_broadcast_with_any_strides():
    zero_points = {"a_zero_point": torch.tensor(3), "b_zero_point": torch.tensor(250)}
    for a_shape in [(40,), (2, 1, 5, 40)]:
        a = operand(a_shape, UINT8)
        for b in [operand((40,), UINT8), *strided_views((3, 40, 35), UINT8)]:
            assert_equal(ops.qmatmul(a, b, **zero_points), ((a.long() - 3) @ (b.long() - 250)).int())


def test_the_longest_k_is_exact(kernel_set):
    a, b = torch.full((2, 33025), 255, dtype=UINT8), torch.full((33025, 2), -128, dtype=INT8)
    assert ops.qmatmul(a, b, b_zero_point=torch.tensor(127)).unique().tolist() == [-33025 * 255 * 255]


def onnx_operands(a_dtype, b_dtype):
    # Without VNNI, ONNX Runtime adds pairs of products in int16 if b is int8. Seven bits cannot saturate.
    a, b = operand((2, 19, 75), a_dtype), operand((75, 37), b_dtype)
    return a, b // 2 if b_dtype == INT8 else b


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [(UINT8, UINT8), (UINT8, INT8), (INT8, INT8)], ids=str)
@pytest.mark.parametrize("columns", [(), (37,)])
def test_onnx_runtime_agrees(kernel_set, a_dtype, b_dtype, columns):
    a, b = onnx_operands(a_dtype, b_dtype)
    za, zb, zy = operand((), a_dtype), operand(columns, b_dtype), operand((), a_dtype)
    sums = ops.qmatmul(a, b, a_zero_point=za, b_zero_point=zb)
    assert_equal(sums, onnx_runtime("MatMulInteger", a, b, za, zb))

    sa, sb, sy = torch.tensor(0.02), torch.rand(columns) / 100 + 0.005, torch.tensor(0.7)
    result = ops.qmatmul(a, b, a_zero_point=za, b_zero_point=zb, scale=sa * sb / sy, out_zero_point=zy)
    assert len(result.unique()) > 20
    assert_equal(result, onnx_runtime("QLinearMatMul", a, sa, za, b, sb, zb, sy, zy))


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("columns", [(), (37,)])
def test_scale(kernel_set, dtype, columns):
    a, b, options, sums = affine_problem()
    options["scale"] = (torch.rand(columns) + 0.5) / (20 if dtype == torch.int16 else 2000)
    expected = sums.float() * options["scale"]
    if not dtype.is_floating_point:
        options["out_zero_point"] = torch.tensor(11)
        expected = saturated(expected.round() + 11, dtype)
    assert_equal(ops.qmatmul(a, b, out_dtype=dtype, **options), expected.to(dtype))


def test_scale_rounds_half_to_even_before_the_zero_point(kernel_set):
    sums = torch.tensor([-5, -3, -1, 1, 3, 5, INT32.min, INT32.max])
    result = with_sums(sums, scale=torch.tensor(0.5), out_zero_point=torch.tensor(1, dtype=INT8))
    assert result.tolist() == [-1, -1, 1, 1, 3, 3, -128, 127]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("columns", [(), (37,)])
def test_fixed_point(kernel_set, dtype, columns):
    a, b, options, sums = affine_problem()
    multiplier, shift = quantize_multiplier((torch.rand(columns) + 0.5) / 2000)
    result = ops.qmatmul(
        a, b, multiplier=multiplier, shift=shift, out_zero_point=torch.tensor(11, dtype=dtype), **options
    )
    assert_equal(result, saturated(gemmlowp.rescale(sums, multiplier, shift) + 11, dtype))


def test_fixed_point_is_gemmlowps_bit_for_bit(kernel_set):
    edges = torch.tensor([INT32.min, INT32.min + 1, -(2**30), -6, -3, -1, 0, 1, 3, 6, 2**30, INT32.max])
    cases = torch.cartesian_prod(edges, edges, torch.arange(-31, 31))
    sums = operand((8000,), torch.int32) >> torch.randint(0, 31, (8000,))
    random = torch.stack([sums, operand((8000,), torch.int32), torch.randint(-31, 31, (8000,))], 1)
    sums, multiplier, shift = torch.cat([cases, random]).T
    expected = gemmlowp.rescale(sums, multiplier, shift)
    assert_equal(with_sums(sums, multiplier=multiplier, shift=shift), expected.int())
    moved = with_sums(sums, multiplier=multiplier, shift=shift, out_zero_point=torch.tensor(99, dtype=INT8))
    assert_equal(moved, saturated(expected + 99, INT8))
    assert_equal(with_sums(sums, multiplier=multiplier).long(), gemmlowp.rescale(sums, multiplier, 0 * shift))


@pytest.mark.parametrize(
    "stage",
    [
        {},
        {"scale": torch.tensor(1e-3)},
        {"scale": torch.tensor(1e-3), "out_zero_point": torch.tensor(9, dtype=UINT8)},
        {
            "multiplier": torch.tensor(2**30),
            "shift": torch.tensor(-9),
            "out_zero_point": torch.tensor(-9, dtype=INT8),
        },
    ],
)
def test_activation(kernel_set, stage):
    a, b, options, _ = affine_problem()
    options |= stage
    plain, zero = ops.qmatmul(a, b, **options), int(stage.get("out_zero_point", 0))
    assert plain.min() < zero < 60 < plain.max()
    assert_equal(ops.qmatmul(a, b, relu=True, **options), plain.clamp(min=zero))
    assert_equal(ops.qmatmul(a, b, out_min=20, out_max=60, **options), plain.clamp(20, 60))
    assert_equal(ops.qmatmul(a, b, relu=True, out_max=60, **options), plain.clamp(zero, 60))


def test_quantize_multiplier():
    scale = 2 ** (torch.rand(1000, dtype=torch.float64) * 60 - 31)
    multiplier, shift = quantize_multiplier(scale)
    assert (multiplier.dtype, shift.dtype) == (torch.int32, torch.int32)
    assert (multiplier >= 2**30).all()
    torch.testing.assert_close(multiplier * 2 ** (shift.double() - 31), scale, rtol=2**-31, atol=0)
    for real, expected in [(0.75, [3 << 29, 0]), (1 - 2**-40, [1 << 30, 1]), (0, [0, 0]), (2**-40, [0, 0])]:
        assert [part.item() for part in quantize_multiplier(real)] == expected


@pytest.mark.parametrize("scale", [-1.0, math.nan, math.inf, 2.0**30])
def test_quantize_multiplier_refuses(scale):
    with pytest.raises(ValueError, match="expected a scale from 0 to below"):
        quantize_multiplier(scale)
