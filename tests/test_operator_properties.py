"""Seeded property tests of the operators. tests/test_sanitized.py runs them under ASan and UBSan too."""

import contextlib
import functools
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from operands import assert_product, operand, strided_views
from torch.utils._pytree import tree_map_only

from torch_rknn import layout

pytestmark = pytest.mark.sanitized

ops = torch.ops.rknn
HALF, INT8, UINT8 = torch.float16, torch.int8, torch.uint8
on_each_kernel_set = settings(max_examples=60, suppress_health_check=list(HealthCheck))
many = settings(max_examples=500, suppress_health_check=list(HealthCheck))

sizes = st.integers(0, 70) | st.sampled_from([127, 128, 129, 257, 515])


@st.composite
def tensors(draw, shape, kind):
    torch.manual_seed(draw(st.integers(0, 999)))
    return operand(shape, kind) if len(shape) < 2 else draw(st.sampled_from([*strided_views(shape, kind)]))


@st.composite
def products(draw, a_kind, b_kind):
    """a and b, and b as it is passed, with its keywords."""
    m, k, n = draw(st.tuples(st.integers(0, 40), sizes, sizes))
    batch = draw(st.lists(st.integers(1, 3), max_size=2))

    def shape(matrix):
        own = [draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]]
        return draw(st.sampled_from([(*own, *matrix)] * 5 + [(k,)]))

    a, b = draw(tensors(shape((m, k)), a_kind)), draw(tensors(shape((k, n)), b_kind))
    options = {"trans_b": draw(st.booleans())} | ({"b_bits": 4} if b_kind == "int4" else {})
    passed = b.mT if options["trans_b"] and b.dim() > 1 else b
    if b.dim() == 2 and draw(st.booleans()):
        passed, options = ops.pack_b(passed, **options), options | {"b_shape": passed.shape}
    return a, b, passed, options


@on_each_kernel_set
@given(st.data(), st.sampled_from([(HALF, HALF), (INT8, INT8), (HALF, INT8), (HALF, "int4"), (INT8, "int4")]))
def test_matmul_is_right(kernel_set, data, kinds):
    a, b, passed, options = data.draw(products(*kinds))
    assert_product(ops.matmul(a, passed, **options), a, b, HALF if a.dtype == HALF else torch.int32)


@on_each_kernel_set
@given(st.data(), st.sampled_from([INT8, UINT8]), st.sampled_from([INT8, UINT8]))
def test_qmatmul_is_right(kernel_set, data, a_dtype, b_dtype):
    a, b, passed, options = data.draw(products(a_dtype, b_dtype))
    columns = b.shape[-1:] if b.dim() > 1 else ()
    za, zb, bias = operand((), a_dtype), operand(columns, b_dtype), operand(columns, torch.int32)
    expected = (a.long() - za) @ (b.long() - zb) + bias
    assert torch.equal(
        ops.qmatmul(a, passed, a_zero_point=za, b_zero_point=zb, bias=bias, **options), expected.int()
    )


@on_each_kernel_set
@given(st.data(), st.sampled_from("ABC"), st.sampled_from([*layout.CHIPS]), st.tuples(sizes, sizes))
def test_layouts_round_trip(kernel_set, data, role, chip, shape):
    has_int4 = role != "C" and "int4" in layout.CHIPS[chip].tiles
    kind = data.draw(st.sampled_from([HALF, INT8] + ["int4"] * has_int4 + [torch.int32] * (role == "C")))
    t, bits = data.draw(tensors(shape, kind)), 4 if kind == "int4" else None
    native = layout.to_native(t, role, chip, bits=bits)
    assert torch.equal(layout.from_native(native, role, chip, bits=bits, shape=shape), t)


@on_each_kernel_set
@given(
    st.data(),
    st.lists(st.integers(0, 37), min_size=1, max_size=3),
    st.sampled_from([4, 8]),
    st.integers(1, 40),
)
def test_quantized_values_survive_a_round_trip(kernel_set, data, shape, bits, group_size):
    axis = data.draw(st.integers(0, len(shape) - 1))
    values = data.draw(tensors(shape, "int4"))
    scale = (
        torch.rand([-(-size // group_size) if dim == axis else size for dim, size in enumerate(shape)]) + 1
    )
    real = values * scale.repeat_interleave(group_size, axis).narrow(axis, 0, shape[axis])
    options = {"bits": bits, "axis": axis, "group_size": group_size}
    length = shape[-1] if bits == 4 else None
    assert torch.equal(
        ops.dequantize(ops.quantize(real, scale, **options), scale, length=length, **options), real
    )


DTYPES = [
    INT8,
    UINT8,
    HALF,
    torch.float32,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.bfloat16,
    torch.float64,
]
NUMBERS = st.sampled_from([1, 0, 4, 8, -1, 2, 3, 32, 2**31, 2**63 - 1, -(2**63)])


@st.composite
def any_tensor(draw):
    shape = draw(
        st.sampled_from([(), (8,), (8, 8), (1, 8), (2, 8, 8), (1,), (0,), (8, 0), (0, 8), (3,), (1, 1, 8)])
    )
    return torch.randint(-3, 9, shape).to(draw(st.sampled_from(DTYPES)))


ARGUMENTS = {
    "Tensor": any_tensor(),
    "ScalarType": st.sampled_from(DTYPES),
    "bool": st.booleans(),
    "int": NUMBERS,
    "float": st.floats(),
    "List[int]": st.lists(NUMBERS, max_size=3),
}


@functools.cache
def any_keywords(op):
    def values(argument):
        return ARGUMENTS[re.sub(r"Optional\[(.*)\]", r"\1", str(argument.real_type))]

    choices = [
        st.tuples(st.just(each.name), values(each)) for each in op._schema.arguments if each.kwarg_only
    ]
    return st.lists(st.one_of(choices), max_size=3).map(dict)


@many
@given(st.data())
def test_any_arguments_give_an_error_or_what_the_fake_says(data):
    name, *kinds = data.draw(
        st.sampled_from(
            [
                ("matmul", HALF, INT8),
                ("matmul", INT8, INT8),
                ("qmatmul", UINT8, INT8),
                ("pack_b", INT8),
                ("quantize", HALF, HALF),
                ("dequantize", INT8, HALF),
            ]
        )
    )
    op = getattr(ops, name).default
    args = [data.draw(any_tensor()).to(data.draw(st.sampled_from([kind] * 30 + DTYPES))) for kind in kinds]
    options = data.draw(any_keywords(op))
    try:
        result = op(*args, **options)
    except RuntimeError as error:
        assert any(word in str(error) for word in ("expected", "mismatched", "broadcast")), error
        return
    args, options = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, options))
    fake = op(*args, **options)
    assert (fake.shape, fake.dtype, fake.stride()) == (result.shape, result.dtype, result.stride())


@many
@given(st.data(), st.sampled_from([HALF, INT8, UINT8, "int4"]), st.integers(0, 31), st.integers(-128, 127))
def test_a_damaged_packed_b_is_refused_or_read_within_bounds(data, kind, position, byte):
    packed = ops.pack_b(operand((40, 33), kind), b_bits=4 if kind == "int4" else None)
    cut = data.draw(st.integers(0, len(packed) - 1))
    a = operand((3, 40), HALF if kind == HALF else INT8)
    multiply = ops.qmatmul if kind == UINT8 else ops.matmul
    with pytest.raises(RuntimeError, match="truncated"):
        multiply(a, packed[:cut].clone(), b_shape=(40, 33))
    packed[position] = byte
    with contextlib.suppress(RuntimeError):
        assert multiply(a, packed, b_shape=(40, 33)).shape == (3, 33)
    with contextlib.suppress(RuntimeError):
        assert ops.unpack_b(packed).numel() <= 64 * 64
