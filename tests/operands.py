"""Random operands for the operator tests, and the check of a product against torch.matmul."""

import torch


def operand(shape, kind):
    """`kind` is a dtype, or "int4". Integers cover their whole range."""
    if kind == "int4":
        return torch.randint(-8, 8, shape, dtype=torch.int8)
    if kind.is_floating_point:
        return torch.randn(shape).to(kind)
    return torch.randint(torch.iinfo(kind).min, torch.iinfo(kind).max + 1, shape, dtype=kind)


def strided_views(shape, kind):
    """Tensors of one shape, at least 2-D: dense, transposed, cropped, sparse, permuted and expanded."""
    *batch, rows, columns = shape
    yield operand(shape, kind)
    yield operand((*batch, columns, rows), kind).mT
    yield operand((*batch, rows + 2, columns + 3), kind)[..., 1:-1, 1:-2]
    yield operand((*batch, columns + 1, rows + 1), kind).mT[..., 1:, 1:]
    yield operand((*batch, rows, 2 * columns), kind)[..., ::2]
    yield operand((rows, *batch, columns), kind).movedim(0, -2)
    yield operand((rows, columns), kind).expand(shape)
    yield operand((columns,), kind).expand(shape)
    yield operand((rows, 1), kind).expand(shape)


def assert_product(result, a, b, dtype):
    """Integers are exact. Floats are within fp32 summation's error and one rounding to `dtype`."""
    assert result.dtype == dtype
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        expected = (a.long() @ b.long()).clamp(limits.min, limits.max)
        torch.testing.assert_close(result.long(), expected, rtol=0, atol=0)
        return
    expected = a.double() @ b.double()
    assert result.shape == expected.shape
    limits = torch.finfo(dtype)
    rounding = (expected.abs() + limits.smallest_normal) * limits.eps / 2
    summation = (a.double().abs() @ b.double().abs()) * 1e-6
    error = (result.double() - expected).abs()
    assert (error <= rounding + summation).all(), f"off by up to {error.max()}"


def onnx_runtime(operator, *inputs, **attributes):
    """The result of one ONNX operator."""
    from onnx import helper

    from torch_rknn.bench.onnx_runtime import Graph

    arrays = {f"x{index}": tensor.contiguous().numpy() for index, tensor in enumerate(inputs)}
    node = helper.make_node(operator, list(arrays), ["y"], **attributes)
    first = arrays.pop("x0")
    return torch.from_numpy(Graph([node], {"x0": first.dtype}, arrays).bind(x0=first)())
