"""rknn::matmul and its packed B, against torch.matmul in int64 and float64."""

import pytest
import torch
from operands import assert_product, operand, strided_views

from torch_rknn.packing import pack_weight
from torch_rknn.schemes import find_scheme

ops = torch.ops.rknn
HALF, INT8 = torch.float16, torch.int8

# a, b, and each result that the pair has; the first is the default.
TYPES = [
    (HALF, HALF, [HALF, torch.float32]),
    (INT8, INT8, [torch.int32]),
    (HALF, INT8, [HALF, torch.float32]),
    (HALF, "int4", [HALF, torch.float32, torch.bfloat16]),
    (INT8, "int4", [torch.int32, HALF]),
    ("int4", "int4", [torch.int32, torch.int16]),
    (torch.float32, torch.float32, [torch.float32]),
    (torch.bfloat16, torch.bfloat16, [torch.bfloat16]),
]
SHAPES = [
    ((7,), (7,)),
    ((7,), (7, 5)),
    ((3, 7), (7,)),
    ((7,), (2, 3, 7, 5)),
    ((2, 3, 4, 7), (7,)),
    ((2, 3, 4, 7), (7, 5)),
    ((4, 7), (2, 7, 5)),
    ((2, 1, 4, 7), (3, 7, 5)),
    ((2, 3, 4, 7), (2, 1, 7, 5)),
    ((2, 1, 3, 1, 4, 7), (1, 2, 1, 2, 7, 5)),
    ((1100, 1, 3), (1100, 3, 2)),
    ((0, 7), (7, 5)),
    ((3, 0), (0, 5)),
    ((2, 3, 0), (2, 0, 5)),
    ((3, 7), (7, 0)),
    ((0, 3, 7), (1, 7, 5)),
    ((0,), (0,)),
]


def bits(a_kind, b_kind):
    return {name: 4 for name, kind in [("a_bits", a_kind), ("b_bits", b_kind)] if kind == "int4"}


@pytest.mark.parametrize(("a_kind", "b_kind", "outputs"), TYPES, ids=str)
def test_every_type_with_plain_and_packed_b(kernel_set, a_kind, b_kind, outputs):
    options = bits(a_kind, b_kind)
    for m, k, n in [(1, 33, 3), (5, 64, 65), (37, 129, 47), (70, 300, 130)]:
        a, b = operand((m, k), a_kind), operand((k, n), b_kind)
        assert ops.matmul(a, b, **options).dtype == outputs[0]
        for dtype in outputs:
            results = [
                ops.matmul(a, b, out_dtype=dtype, **options),
                ops.matmul(a, b.T.contiguous(), out_dtype=dtype, trans_b=True, **options),
            ]
            if b.dtype in (HALF, INT8):
                packed = ops.pack_b(b, b_bits=options.get("b_bits"))
                results.append(ops.matmul(a, packed, out_dtype=dtype, **options))
                results.append(ops.matmul(a, packed, out_dtype=dtype, b_shape=b.shape, **options))
            for result in results:
                assert_product(result, a, b, dtype)


@pytest.mark.parametrize("kind", [HALF, INT8, torch.float32], ids=str)
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_shapes_follow_torch_matmul(kind, a_shape, b_shape):
    a, b = operand(a_shape, kind), operand(b_shape, kind)
    dtype = kind if kind.is_floating_point else torch.int32
    assert_product(ops.matmul(a, b), a, b, dtype)
    assert_product(ops.matmul(a, b.mT.contiguous() if b.dim() > 1 else b, trans_b=True), a, b, dtype)


@pytest.mark.parametrize("kind", [HALF, INT8, torch.float32], ids=str)
@pytest.mark.parametrize("b_shape", [(70, 35), (2, 3, 70, 35), (2, 1, 70, 35)], ids=str)
def test_any_strides(kind, b_shape):
    for a in strided_views((2, 3, 18, 70), kind):
        for b in strided_views(b_shape, kind):
            result = ops.matmul(a, b)
            assert result.is_contiguous()
            assert_product(result, a, b, result.dtype)


@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize(("left", "right"), [(127, 127), (-127, 127), (-128, -128), (-128, 127)])
def test_extreme_int8_is_exact(kernel_set, rows, left, right):
    a, b = torch.full((rows, 64), left, dtype=INT8), torch.full((64, 33), right, dtype=INT8)
    for other in (b, ops.pack_b(b)):
        assert ops.matmul(a, other).unique().tolist() == [64 * left * right]


def test_the_longest_k_is_exact():
    a = torch.full((1, 131071), -128, dtype=INT8)
    assert ops.matmul(a, a, trans_b=True).item() == 131071 * 128 * 128


def test_int4_sums_saturate_once():
    # The first column passes int16's limit half way, and comes back.
    a = torch.full((1, 2000), -8, dtype=INT8)
    b = torch.tensor([[-7, -8, 7]] * 1000 + [[7, -8, 7]] * 1000, dtype=INT8)
    for other in (b, ops.pack_b(b, b_bits=4)):
        result = ops.matmul(a, other, a_bits=4, b_bits=4, out_dtype=torch.int16)
        assert result.tolist() == [[0, 32767, -32768]]


def test_fp16_sums_are_fp32_and_scaled_before_narrowing():
    a = torch.ones(2, 4097, dtype=HALF)
    assert ops.matmul(a, a, trans_b=True, out_dtype=torch.float32).unique().tolist() == [4097]
    b = torch.full((4097, 3), 127, dtype=INT8)
    assert ops.matmul(a, b, b_scale=torch.tensor(1 / 127)).unique().tolist() == [4096]


def test_fp32_is_not_narrowed_under_autocast():
    a, b = operand((2, 9, 40), torch.float32), operand((40, 5), torch.float32)
    with torch.autocast("cpu"):
        result = ops.matmul(a, b)
    assert_product(result, a, b, torch.float32)


@pytest.mark.parametrize(("a_kind", "b_kind"), [(HALF, INT8), (HALF, "int4"), (INT8, "int4")], ids=str)
@pytest.mark.parametrize("granularity", ["layer", "channel", 7, 32, 128, 1000])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_b_scales(kernel_set, a_kind, b_kind, granularity, asymmetric):
    k, n = 200, 37
    group = granularity if isinstance(granularity, int) else None
    shape = (-(-k // group), n) if group else (n,) if granularity == "channel" else ()
    scale, zero_point = torch.rand(shape) / 8 + 0.01, torch.randint(-8, 8, shape) * asymmetric
    b = operand((k, n), b_kind)
    spread = (lambda t: t.repeat_interleave(group, 0)[:k]) if group else (lambda t: t)
    real = (b - spread(zero_point).double()) * spread(scale)
    options = {"out_dtype": HALF, "group_size": group, **bits(a_kind, b_kind)}
    for a in (operand((1, k), a_kind), operand((2, 20, k), a_kind)):
        for other, turn in [(b, False), (ops.pack_b(b, b_bits=options.get("b_bits")), False), (b.T, True)]:
            oriented = torch.t if turn else torch.clone
            result = ops.matmul(
                a,
                other,
                trans_b=turn,
                b_scale=oriented(scale),
                b_zero_point=oriented(zero_point) if asymmetric else None,
                **options,
            )
            assert_product(result, a, real, HALF)


@pytest.mark.parametrize("kind", [HALF, INT8, torch.uint8, "int4"], ids=str)
@pytest.mark.parametrize(("k", "n"), [(0, 3), (3, 0), (1, 1), (33, 70), (300, 129), (8250, 5)])
def test_unpack_inverts_pack(kernel_set, kind, k, n):
    b_bits = 4 if kind == "int4" else None
    for b in strided_views((k, n), kind):
        packed = ops.pack_b(b, b_bits=b_bits)
        assert (packed.dim(), packed.dtype) == (1, INT8)
        assert torch.equal(packed, ops.pack_b(b.T.contiguous(), trans_b=True, b_bits=b_bits))
        torch.testing.assert_close(ops.unpack_b(packed), b, rtol=0, atol=0)
        assert torch.equal(ops.unpack_b(packed, (n, k), b.dtype, trans_b=True), b.T)


@pytest.mark.parametrize("kind", [HALF, INT8], ids=str)
def test_one_packed_b_serves_any_rows_and_batch(kind):
    b = operand((8300, 40), kind)  # several K segments
    packed = ops.pack_b(b)
    for leading in [(), (0,), (1,), (3,), (33,), (2, 3, 5)]:
        a = operand((*leading, 8300), kind)
        result = ops.matmul(a, packed)
        assert_product(result, a, b, result.dtype)


def test_a_vector_that_starts_like_a_header_is_a_vector():
    b = torch.tensor(list(b"RKNN" * 20), dtype=INT8)
    assert_product(ops.matmul(b, b), b, b, torch.int32)


def test_a_linear_weight_is_not_taken_for_a_packed_b():
    weight = pack_weight(torch.randn(32, 64), find_scheme("w8a8"))
    with pytest.raises(RuntimeError, match="expected a tensor from pack_b"):
        ops.matmul(operand((1, 64), INT8), weight)
