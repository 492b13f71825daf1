"""The float face of a packed parameter: what model code gets when it reads `layer.weight`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_rknn.layers import operators
from torch_rknn.layers.form import Form
from torch_rknn.packing import channel_scales

aten = torch.ops.aten
_COMPARED_ROWS = 1024


class PackedWeight(Tensor):
    """A strided view of a packed parameter's matrices, which exist as floats only while an op needs them.

    Metadata and further views cost nothing. Products and row lookups run on the packed kernels. Any
    other read unpacks the rows it covers, and a write repacks the parameter.
    """

    blob: Tensor
    form: Form
    _is_param = True  # makes isinstance(view, nn.Parameter) true
    _is_hf_initialized = True  # keeps transformers' initialisers away

    @staticmethod
    def __new__(
        cls, blob: Tensor, form: Form, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> "PackedWeight":
        # Inference tensors have no version counter, which autograd gives to each view it sees made.
        with torch.inference_mode(False):
            return Tensor._make_wrapper_subclass(
                cls, shape, strides, offset, dtype=form.dtype, device=blob.device
            )

    def __init__(
        self, blob: Tensor, form: Form, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> None:
        self.blob = blob
        self.form = form

    @staticmethod
    def of(blob: Tensor, form: Form) -> "PackedWeight":
        return PackedWeight(blob, form, form.shape, form.strides, 0)

    def unpack(self) -> Tensor:
        """An ordinary tensor with these values."""
        if self.numel() == 0 or self.is_meta:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        first, width = int(self.storage_offset()), self.form.shape[-1]
        last = first + sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True)
        )
        rows = self.form.unpack(self.blob, self.dtype, first // width, last // width + 1)
        return rows.as_strided(self.shape, self.stride(), rows.storage_offset() + first % width)

    def _is_channels(self) -> bool:
        """Whether each row is a whole output channel, and they follow one another."""
        n, k, offset = self.form.n, self.form.k, self.storage_offset()
        if self.dim() != 2 or self.numel() == 0 or self.shape[1] != k or self.is_meta:
            return False
        if self.form.transposed:
            return self.shape[0] == n and self.stride() == (1, n) and offset % (n * k) == 0
        return self.is_contiguous() and offset % k == 0

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blob"], (self.form, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> Tensor:
        form, offset = context
        return PackedWeight(inner["blob"], form, shape, strides, offset)

    # Having this method at all also turns off the fused paths of nn.MultiheadAttention and
    # nn.TransformerEncoder, which take a weight's raw pointer.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            # Dynamo fails to guard a subclass that has a base, and ours need none: they share the blob.
            if not torch.compiler.is_compiling() and isinstance(result, cls) and result._base is not None:
                return cls(
                    result.blob, result.form, result.shape, result.stride(), int(result.storage_offset())
                )
            return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Composite ops arrive whole in inference mode.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and func is not aten.view.dtype:
            return _view(func, args, kwargs)
        if func in _PACKED_OPS and (result := _PACKED_OPS[func](*args, **kwargs)) is not None:
            return result
        if written := _written_views(func, args, kwargs):
            return _write(func, args, kwargs, written)
        args, kwargs = pytree.tree_map_only(cls, cls.unpack, (args, kwargs))
        return func(*args, **kwargs)

    # What follows never reaches the dispatcher, and would meet a tensor that has no storage.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"{self.form.name} is packed, and cannot change shape from {list(self.shape)} to "
                f"{list(value.shape)}: resize the float model, then pack it"
            )
        # `weight.data += delta` assigns what it has just written.
        if not self.is_same(value):
            self.copy_(value.detach())

    def is_same(self, other: Tensor) -> bool:
        return (
            isinstance(other, PackedWeight)
            and other.blob is self.blob
            and (other.shape, other.stride()) == (self.shape, self.stride())
            and other.storage_offset() == self.storage_offset()
        )

    def numpy(self, *, force: bool = False) -> Any:
        array = self.unpack().numpy(force=force)
        array.flags.writeable = False  # a write to it could not reach the layer
        return array

    def data_ptr(self) -> int:
        """That of the packed bytes, so that code which finds tied weights by address still does."""
        return self.blob.data_ptr()

    def tolist(self) -> Any:
        return self.unpack().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.unpack()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unpack().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({self.form.name}, shape={list(self.shape)}, dtype={self.dtype})"


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Finds the geometry of a view by taking the same view of a tensor that has no data."""
    source, form = args[0], args[0].form
    with torch.utils._python_dispatch._disable_current_modes():
        whole = torch.empty(form.count * form.n * form.k, device="meta")
        result = func(
            whole.as_strided(source.shape, source.stride(), source.storage_offset()), *args[1:], **kwargs
        )
    return pytree.tree_map(
        lambda view: PackedWeight(source.blob, form, view.shape, view.stride(), view.storage_offset()), result
    )


def _written_views(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[PackedWeight]:
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.is_write
    ]
    return [value for value in pytree.tree_leaves(values) if isinstance(value, PackedWeight)]


def _write(func: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[PackedWeight]) -> Any:
    blob, form = written[0].blob, written[0].form
    if len(written) > 1 or torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{form.name} is packed, and does not support {func}")
    if func in (aten.mul_.Tensor, aten.div_.Tensor) and _rescale(func, *args):
        return written[0]
    whole = PackedWeight.of(blob, form).unpack()
    target = whole.as_strided(written[0].shape, written[0].stride(), written[0].storage_offset())
    args, kwargs = pytree.tree_map_only(
        PackedWeight, lambda view: target if view is written[0] else view.unpack(), (args, kwargs)
    )
    result = func(*args, **kwargs)
    if not blob.is_meta:
        form.store(blob, form.repack(blob, whole))
    return pytree.tree_map(lambda value: written[0] if value is target else value, result)


def _rescale(func: Any, view: PackedWeight, factor: Any) -> bool:
    """Scales a whole parameter with no second rounding. RWKV does so on each change of mode."""
    form = view.form
    if isinstance(factor, Tensor) or view.is_meta or not view.is_same(PackedWeight.of(view.blob, form)):
        return False
    blob = view.blob.detach().clone()
    scales = [func(channel_scales(form.matrix(blob, index)), factor) for index in range(form.count)]
    if not torch.cat(scales).isfinite().all():
        return False
    form.store(view.blob, blob)
    return True


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if isinstance(input, PackedWeight) or not (isinstance(weight, PackedWeight) and weight._is_channels()):
        return None
    form = weight.form
    start = int(weight.storage_offset()) // form.k
    stop = start + len(weight)
    first, last = start // form.n, (stop - 1) // form.n
    if stop - start == form.n and first == last:
        return operators.linear(input, form.matrix(weight.blob, first), bias, form.n)
    parts = [
        operators.linear(input, form.matrix(weight.blob, i), None, form.n) for i in range(first, last + 1)
    ]
    output = torch.cat(parts, -1).narrow(-1, start - first * form.n, stop - start)
    return output.contiguous() if bias is None else (output + bias).to(input.dtype)


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    if isinstance(right, PackedWeight):
        return _linear(left, right.t())
    output = _linear(right.t(), left)
    return None if output is None else output.t().contiguous()


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    if isinstance(bias, PackedWeight) or (beta, alpha) != (1, 1):
        return None
    if isinstance(right, PackedWeight) and bias.shape == right.shape[1:]:
        return _linear(left, right.t(), bias)
    output = _mm(left, right)
    return None if output is None else output + bias


def _bmm(left: Tensor, right: Tensor) -> Tensor | None:
    # matmul repeats one weight over the batch when the other side is not contiguous.
    if isinstance(right, PackedWeight) and right.stride(0) == 0 and len(right):
        return _linear(left, right[0].t())
    if isinstance(left, PackedWeight) and left.stride(0) == 0 and len(left):
        output = _linear(right.mT, left[0])
        return None if output is None else output.mT.contiguous()
    outputs = []
    for pair in zip(left.unbind(), right.unbind(), strict=True):
        if (output := _mm(*pair)) is None:
            return None
        outputs.append(output)
    return torch.stack(outputs) if outputs else None


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor | None:
    """A Linear's weight that slides along a sequence, as in a time-delay layer."""
    stride, padding, dilation, transposed, _, groups = options
    if not isinstance(weight, PackedWeight) or weight.dim() != 3 or transposed or groups != 1:
        return None
    if not weight.mT.is_contiguous():
        return None
    span = dilation[0] * (weight.shape[2] - 1) + 1
    windows = torch.constant_pad_nd(input, [padding[0]] * 2).unfold(2, span, stride[0])[..., :: dilation[0]]
    output = _linear(windows.permute(0, 2, 3, 1).flatten(2), weight.mT.flatten(1), bias)
    return None if output is None else output.mT.contiguous()


def _embedding(table: Tensor, indices: Tensor, *gradient_options: Any) -> Tensor | None:
    if not (isinstance(table, PackedWeight) and table._is_channels() and table.form.count == 1):
        return None
    if table.shape[0] != table.form.n:
        return None
    return torch.ops.rknn.embedding(indices, table.blob, table.form.k, table.dtype)


def _index_select(table: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    return _embedding(table, indices.reshape(-1)) if dim == 0 else None


def _equal(left: Tensor, right: Tensor) -> bool | None:
    """In pieces, because transformers compares a head with its embedding while it loads them."""
    if left.shape != right.shape or left.dim() != 2 or len(left) <= _COMPARED_ROWS:
        return None
    return all(map(torch.equal, left.split(_COMPARED_ROWS), right.split(_COMPARED_ROWS)))


# Each returns None where the packed kernels do not apply.
_PACKED_OPS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.convolution.default: _convolution,
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
    aten.equal.default: _equal,
}
