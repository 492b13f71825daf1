"""Fakes of the operator set, and its refusal to run backward.

A fake works out only the result's sizes. For its checks and its dtype it runs the kernel's own code on meta
tensors of the traced sizes (csrc/binding/operator.h), so the two raise the same errors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from torch_rknn import _native  # noqa: F401  (defines the operators)
from torch_rknn._autograd import refuse_backward

Sizes = Sequence[int]


def _example(value: Any) -> Any:
    """A plain stand-in for a traced argument. It adds no guard: the kernel checks again when it runs."""
    if isinstance(value, Tensor):
        return torch.empty([_example(size) for size in value.shape], dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt):
        known = value.node.hint if value.node.has_hint() else value.node.maybe_as_int()
        return 1 if known is None else known  # a size that depends on data
    return value


def _check_one_device(*arguments: Any) -> None:
    """One meta tensor sends a real call to the fake, and it must not get uninitialised memory back."""
    devices = sorted({str(argument.device) for argument in arguments if isinstance(argument, Tensor)})
    if len(devices) > 1:
        raise RuntimeError(f"expected every tensor on one device, got {' and '.join(devices)}")


def _fake(name: str) -> Callable[[Callable[..., Sizes]], Callable[..., Sizes]]:
    """Makes the fake of an operator from a function that gives the sizes of its result."""
    check = getattr(torch.ops.rknn, f"_check_{name}").default

    def register(sizes: Callable[..., Sizes]) -> Callable[..., Sizes]:
        def fake(*args: Any, **options: Any) -> Tensor:
            _check_one_device(*args, *options.values())
            if name.endswith("matmul"):
                _equate_unknown_depths(*args, **options)
            with _disable_current_modes():
                example_args, example_options = tree_map(_example, (args, options))
                dtype = check(*example_args, **example_options).dtype
            return args[0].new_empty(sizes(dtype, *args, **options), dtype=dtype)

        torch.library.register_fake(f"rknn::{name}", fake)
        refuse_backward(getattr(torch.ops.rknn, name).default)
        return sizes

    return register


def ceil_div(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


def _b_sizes(b: Tensor, b_shape: Sizes | None, trans_b: bool) -> list[int]:
    """As [K] or [..., K, N]."""
    sizes = list(b.shape if b_shape is None else b_shape)
    return [*sizes[:-2], *reversed(sizes[-2:])] if trans_b else sizes


def _equate_unknown_depths(
    a: Tensor, b: Tensor, b_shape: Sizes | None = None, trans_b: bool = False, ac_layout: int = 0, **_: Any
) -> None:
    """A K that depends on data takes the value of the other operand's."""
    depths = [*a.shape[-1:], *_b_sizes(b, b_shape, trans_b)[-2:][:1]]
    unknown = any(isinstance(k, torch.SymInt) and not k.node.has_hint() for k in depths)
    if unknown and len(depths) == 2 and not ac_layout:
        torch._check(depths[0] == depths[1])


@_fake("matmul")
@_fake("qmatmul")
def product_sizes(
    dtype: torch.dtype,
    a: Tensor,
    b: Tensor,
    b_shape: Sizes | None = None,
    trans_b: bool = False,
    ac_layout: int = 0,
    **_: Any,
) -> Sizes:
    right = _b_sizes(b, b_shape, trans_b)
    batch = torch.broadcast_shapes(a.shape[: -3 if ac_layout else -2], right[:-2])
    if ac_layout:
        cell = 16 // dtype.itemsize
        return [*batch, ceil_div(right[-1], cell), a.shape[-2], cell]
    return [*batch, *a.shape[-2:-1], *right[1:][-1:]]


@_fake("pack_b")
def _packed_sizes(dtype: torch.dtype, b: Tensor, trans_b: bool = False, b_bits: int | None = None) -> Sizes:
    """The header, the column sums of an integer matrix, and the padded payload (csrc/core/format.h)."""
    k, n = _b_sizes(b, None, trans_b)
    block = 64 if b_bits == 4 else 32
    column_bytes = ceil_div(k, 32) * 4 * (b_bits or 8 * b.itemsize) + (0 if b.is_floating_point() else 4)
    return [64 + ceil_div(n, block) * block * column_bytes]


@_fake("unpack_b")
def _unpacked_sizes(dtype: torch.dtype, /, packed: Tensor, b_shape: Sizes, *_: Any, **__: Any) -> Sizes:
    return b_shape


@_fake("quantize")
def _quantized_sizes(
    dtype: torch.dtype, /, input: Tensor, *_: Any, bits: int | None = None, **__: Any
) -> Sizes:
    return [*input.shape[:-1], ceil_div(input.shape[-1], 2)] if bits == 4 else input.shape


@_fake("dequantize")
def _dequantized_sizes(
    dtype: torch.dtype,
    /,
    input: Tensor,
    *_: Any,
    bits: int | None = None,
    length: int | None = None,
    **__: Any,
) -> Sizes:
    if bits != 4:
        return input.shape
    return [*input.shape[:-1], 2 * input.shape[-1] if length is None else length]


@torch.library.register_fake("rknn::_to_tiles")
def _to_tiles(
    plain: Tensor, tile_rows: int, tile_columns: int, column_unit: int, segment: int, nibbles: bool
) -> Tensor:
    *batch, rows, columns = plain.shape
    row_tiles = [ceil_div(rows, tile_rows)] if tile_rows else []
    column_tiles = ceil_div(columns, column_unit) * (column_unit // tile_columns)
    return plain.new_empty([*batch, *row_tiles, column_tiles, tile_rows or rows, tile_columns >> nibbles])


@torch.library.register_fake("rknn::_from_tiles")
def _from_tiles(tiled: Tensor, rows: int, columns: int, segment: int, nibbles: bool, is_b: bool) -> Tensor:
    return tiled.new_empty([*tiled.shape[:-4], columns, rows] if is_b else [*tiled.shape[:-3], rows, columns])


refuse_backward(torch.ops.rknn._to_tiles.default)
refuse_backward(torch.ops.rknn._from_tiles.default)
