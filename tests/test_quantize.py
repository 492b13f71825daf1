"""rknn::quantize and rknn::dequantize, against ONNX Runtime and plain torch."""

import math

import pytest
import torch
from operands import onnx_runtime, operand, strided_views

ops = torch.ops.rknn
INT8, UINT8 = torch.int8, torch.uint8
SHAPE = (3, 70, 45)
# The axis, the group size, and the shape of the scale.
GRANULARITIES = [
    (-1, None, ()),
    (0, None, (3,)),
    (1, None, (70,)),
    (-1, None, (45,)),
    (1, 32, (3, 3, 45)),
    (2, 16, (3, 70, 3)),
    (2, 7, (3, 70, 7)),
    (2, 1, SHAPE),
]


def spread(parameter, axis, group_size, shape=SHAPE):
    if group_size:
        return parameter.repeat_interleave(group_size, axis).narrow(axis, 0, shape[axis])
    return parameter.view(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


@pytest.mark.parametrize("dtype", [INT8, UINT8, torch.int16], ids=str)
@pytest.mark.parametrize(("axis", "group_size", "scales"), GRANULARITIES, ids=str)
def test_onnx_runtime_agrees(kernel_set, dtype, axis, group_size, scales):
    x, zero_point = torch.randn(SHAPE), operand(scales, dtype)
    scale = (torch.rand(scales) + 0.5) / torch.iinfo(dtype).max
    attributes = {"axis": axis, "block_size": group_size or 0}
    q = ops.quantize(x, scale, zero_point, axis=axis, group_size=group_size)
    assert q.dtype == dtype
    assert torch.equal(q, onnx_runtime("QuantizeLinear", x, scale, zero_point, **attributes))
    back = ops.dequantize(q, scale, zero_point, axis=axis, group_size=group_size)
    assert torch.equal(back, onnx_runtime("DequantizeLinear", q, scale, zero_point, **attributes))


@pytest.mark.parametrize(("dtype", "low"), [(INT8, -8), (UINT8, 0)], ids=str)
@pytest.mark.parametrize(("axis", "group_size", "scales"), GRANULARITIES, ids=str)
def test_int4_is_packed_with_the_even_value_low(kernel_set, dtype, low, axis, group_size, scales):
    x, scale, zero_point = (
        torch.randn(SHAPE),
        torch.rand(scales) / 4 + 0.1,
        torch.randint(low, low + 16, scales),
    )
    options = {"bits": 4, "axis": axis, "group_size": group_size}
    each_scale, each_zero_point = spread(scale, axis, group_size), spread(zero_point, axis, group_size)
    values = ((x / each_scale).round() + each_zero_point).clamp(low, low + 15).long()
    nibbles = torch.nn.functional.pad(values & 15, (0, 1))
    q = ops.quantize(x, scale, zero_point, dtype=dtype, **options)
    assert q.dtype == dtype
    assert torch.equal(q.view(UINT8).long(), nibbles[..., 0::2] + 16 * nibbles[..., 1::2])
    back = ops.dequantize(q, scale, zero_point, length=SHAPE[-1], **options)
    assert torch.equal(back, (values - each_zero_point) * each_scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(301, 1002), (301, 1001), (0, 4), (4, 0)], ids=str)
def test_large_and_empty_inputs_of_each_float_type(kernel_set, dtype, bits, shape):
    x, scale = operand(shape, dtype), (torch.rand(shape[0], -(-shape[1] // 48)) / 8 + 0.01).to(dtype)
    each, limit = spread(scale, 1, 48, shape).float(), 2 ** (bits - 1)
    q = ops.quantize(x, scale, bits=bits, group_size=48)
    back = ops.dequantize(
        q, scale, dtype=dtype, bits=bits, group_size=48, length=shape[1] if bits == 4 else None
    )
    assert torch.equal(back, ((x.float() / each).round().clamp(-limit, limit - 1) * each).to(dtype))


def test_ties_go_to_even_and_the_result_saturates(kernel_set):
    x = torch.tensor([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 1e30, -1e30, math.inf, -math.inf])
    assert ops.quantize(x, torch.tensor(1.0), torch.tensor(1)).tolist() == [
        -1,
        -1,
        1,
        1,
        3,
        3,
        *[127, -128] * 2,
    ]


def test_a_zero_channel_with_a_zero_scale_gives_the_zero_point(kernel_set):
    assert ops.quantize(torch.zeros(2), torch.zeros(2), torch.tensor([3, -4])).tolist() == [3, -4]


@pytest.mark.parametrize("position", [0, 70, 99])
def test_nan_is_refused(kernel_set, position):
    values = torch.ones(100)
    values[position] = math.nan
    for x, scale in [(values, torch.tensor(1.0)), (torch.ones(100), values)]:
        with pytest.raises(RuntimeError, match="holds NaN"):
            ops.quantize(x, scale)


def test_any_strides():
    scale = (torch.rand(40) + 0.1)[::2]
    for x, q in zip(strided_views((2, 9, 20), torch.float32), strided_views((2, 9, 20), INT8), strict=True):
        assert torch.equal(ops.quantize(x, scale), (x / scale).round().to(INT8))
        assert torch.equal(ops.dequantize(q, scale), q * scale)
