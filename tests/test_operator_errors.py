"""Each bad call gets a clear error, and the same one from the fake where that can know."""

import pytest
import torch
from operands import operand
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

import torch_rknn

pytestmark = pytest.mark.sanitized

ops = torch.ops.rknn
HALF, INT8, UINT8 = torch.float16, torch.int8, torch.uint8


def f(*shape):
    return torch.ones(shape)


def h(*shape):
    return torch.ones(shape, dtype=HALF)


def i(*shape):
    return torch.ones(shape, dtype=INT8)


def u(*shape):
    return torch.ones(shape, dtype=UINT8)


def case(message, name, *args, **options):
    return pytest.param(message, name, args, options, id=f"{name}: {message}")


PACKED = ops.pack_b(i(40, 5))

FROM_SHAPES = [
    case(
        r"mismatched K: a of shape \[2, 3\] has 3, and b of shape \[4, 5\] has 4", "matmul", h(2, 3), h(4, 5)
    ),
    case("mismatched K", "matmul", h(2, 3), h(3, 5), trans_b=True),
    case("mismatched K", "qmatmul", u(2, 41), PACKED, b_shape=(40, 5)),
    case(r"\[2\], and of b, \[3\], do not broadcast", "matmul", f(2, 4, 4), f(3, 4, 4)),
    case("to have a dimension", "matmul", h(), h(3)),
    case("unsupported dtype pair torch.int8 x torch.float16", "matmul", i(2, 3), h(3, 2)),
    case("unsupported dtype pair torch.float64", "matmul", f(3).double(), f(3).double()),
    case("unsupported dtype pair int4 x torch.int8", "matmul", i(3), i(3), a_bits=4),
    case("unsupported dtype pair torch.float16", "qmatmul", h(3), i(3)),
    case("out_dtype .* qmatmul|qmatmul has scaled", "matmul", i(3), i(3), out_dtype=INT8),
    case("b_bits to be 4 or 8", "matmul", i(3), i(3), b_bits=2),
    case("b_bits only with torch.int8", "matmul", h(3), h(3), b_bits=4),
    case("b_scale to hold one value, or one for each of 5", "matmul", h(2, 3), i(3, 5), b_scale=f(4)),
    case(r"b_scale of shape \[3, 5\] for groups", "matmul", h(70), i(70, 5), b_scale=f(2, 5), group_size=32),
    case("group_size to be positive", "matmul", h(3), i(3, 5), b_scale=f(1, 5), group_size=0),
    case("come with b_scale", "matmul", h(3), i(3, 5), group_size=32),
    case("only with an integer b", "matmul", h(3), h(3, 5), b_scale=f(5)),
    case("only with a float result", "matmul", i(3), i(3, 5), b_scale=f(5)),
    case("K of at most 131071", "matmul", i(131072), i(131072)),
    case("K of at most 65793", "qmatmul", u(65794), i(65794)),
    case("K of at most 33025", "qmatmul", u(33026), u(33026)),
    case("ac_layout to be 0", "matmul", h(3), h(3), ac_layout=2),
    case("expected a native A", "matmul", h(2, 32), h(32, 5), ac_layout=1),
    case("truncated", "matmul", i(2, 40), PACKED[:-1], b_shape=(40, 5)),
    case("truncated", "unpack_b", PACKED[:64], (40, 5), INT8),
    case("two sizes", "matmul", i(2, 40), PACKED, b_shape=(1, 40, 5)),
    case("flat, contiguous int8", "matmul", i(2, 40), i(40, 5), b_shape=(40, 5)),
    case("packed with 4 bits", "matmul", i(2, 40), PACKED, b_shape=(40, 5), b_bits=4),
    case("scale to hold one value", "qmatmul", u(3), i(3, 5), scale=f(4)),
    case("scale to be a float tensor", "qmatmul", u(3), i(3, 5), scale=i(5)),
    case("bias to be an integer tensor", "qmatmul", u(3), i(3, 5), bias=f(5)),
    case("a_zero_point to hold one value", "qmatmul", u(2, 3), i(3, 5), a_zero_point=u(2)),
    case("got both", "qmatmul", u(3), i(3), scale=f(), multiplier=i()),
    case("a multiplier with shift", "qmatmul", u(3), i(3), shift=i()),
    case("expected scale, and no out_zero_point", "qmatmul", u(3), i(3), out_dtype=HALF),
    case("out_min of at most out_max", "qmatmul", u(3), i(3), out_min=2, out_max=1),
    case("whole bounds", "qmatmul", u(3), i(3), out_min=0.5),
    case("to be a matrix", "pack_b", i(2, 3, 4)),
    case("float16, int8 or uint8", "pack_b", f(3, 4)),
    case(r"scale of shape \[3\] for axis 1", "quantize", f(2, 3), f(2)),
    case(r"scale of shape \[2, 2\]", "dequantize", i(2, 3), f(2, 1), group_size=2),
    case("zero_point to hold one value or", "quantize", f(2, 3), f(3), i(2)),
    case("expected an axis", "quantize", f(2, 3), f(3), axis=2),
    case("expected quantized values", "quantize", f(2), f(), dtype=torch.int32),
    case("expected length", "dequantize", i(3), f(), bits=4, length=7),
]
FROM_VALUES = [
    case("int4 values of b to be from -8 to 7", "matmul", h(3), 8 * i(3, 5), b_bits=4),
    case("int4 values of a to be from -8 to 7", "matmul", -9 * i(3), i(3, 5), a_bits=4, b_bits=4),
    case("int4 values of b to be from -8 to 7", "pack_b", 8 * i(3, 5), b_bits=4),
    case("truncated", "matmul", i(2, 40), PACKED[:-1]),
    case("truncated", "unpack_b", PACKED[:9]),
    case("as b_shape says; got K = 40 and N = 5", "matmul", i(2, 40), PACKED, b_shape=(40, 6)),
    case("without its header", "matmul", i(2, 40), 0 * PACKED, b_shape=(40, 5)),
    case("got one packed from torch.int8", "unpack_b", PACKED, (40, 5), UINT8),
    case("unsupported dtype pair torch.int8 x torch.uint8", "matmul", i(3), ops.pack_b(u(3, 3))),
    case("a_zero_point from 0 to 255, got -1", "qmatmul", u(3), i(3), a_zero_point=-i()),
    case("b_zero_point from -128 to 127, got 200", "qmatmul", u(3), i(3), b_zero_point=200 * u()),
    case("shift from -31 to 30, got 31", "qmatmul", u(3), i(3), multiplier=i(), shift=31 * i()),
    case("bias from -2147483648", "qmatmul", u(3), i(3), bias=torch.tensor(2**31)),
    case("scale holds NaN", "qmatmul", u(3), i(3, 9), scale=(7 - torch.arange(9)).sqrt(), out_dtype=INT8),
    case("one device, got cpu and meta", "matmul", i(3), i(3).to("meta")),
    case("one device, got cpu and meta", "quantize", f(3), f().to("meta")),
    case("zero_point from -8 to 7", "quantize", f(2), f(), 8 * i(), bits=4),
]


def error_of(message, name, args, options):
    with pytest.raises(RuntimeError, match=message) as caught:
        getattr(ops, name)(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize(("message", "name", "args", "options"), FROM_SHAPES)
def test_kernel_fake_and_validate_give_one_error(message, name, args, options):
    error = error_of(message, name, args, options)
    if name.endswith("matmul"):
        verdict = torch_rknn.validate(name, *args, **options)
        assert (bool(verdict), verdict.reason) == (False, error)
    for mode in (FakeTensorMode(), FakeTensorMode(shape_env=ShapeEnv())):
        fakes = tree_map_only(torch.Tensor, mode.from_tensor, (args, options))
        with mode:
            assert error_of(message, name, *fakes) == error


@pytest.mark.parametrize(("message", "name", "args", "options"), FROM_VALUES)
def test_bad_values(message, name, args, options):
    error_of(message, name, args, options)


@pytest.mark.parametrize("position", [(0, 0), (150, 64), (299, 69)])
@pytest.mark.parametrize("value", [8, -9, -128])
def test_one_value_beyond_int4_is_found(kernel_set, position, value):
    b = operand((300, 70), "int4")
    b[position] = value
    for matrix in (b, b.T):
        error_of("int4 values", "pack_b", [matrix], {"b_bits": 4})
        error_of("int4 values", "matmul", [i(len(matrix)), matrix], {"b_bits": 4})
        with pytest.raises(RuntimeError, match="int4 values"):
            torch_rknn.layout.to_native(matrix, "A", "rk3588", bits=4)


def test_a_trace_asks_for_the_shape_of_a_packed_b():
    with FakeTensorMode() as mode:
        packed = mode.from_tensor(PACKED)
        error_of("knows a packed b only by b_shape", "matmul", [i(2, 40), packed], {})
        error_of("pass b_shape and dtype", "unpack_b", [packed], {})
