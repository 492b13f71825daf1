"""Converts a matmul's A, B and C between row-major order and the native layouts of each NPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_rknn import _fakes  # noqa: F401  (the operators below must trace)
from torch_rknn._native import control

NATIVE = 1  # for `ac_layout`, as in librknnrt


class Tile(NamedTuple):
    """For one input type: the values in a cell of A, and the sides of a tile of B."""

    a_cell: int
    n: int
    k: int


class Chip(NamedTuple):
    """`segment` is the K at which native B is cut, or 0. `tiles` has the input types that the chip has."""

    segment: int
    tiles: dict[str, Tile]


CHIPS = {
    name: Chip(
        segment,
        {kind: Tile(*tile) for kind, tile in zip(("float16", "int8", "int4"), tiles, strict=True) if tile},
    )
    for name, (segment, *tiles) in control("chips").items()
}

_INPUT_KINDS = {
    (torch.float16, None): "float16",
    (torch.int8, None): "int8",
    (torch.uint8, None): "int8",
    (torch.int8, 8): "int8",
    (torch.int8, 4): "int4",
}
_RESULT_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
)


def find_chip(name: str) -> Chip:
    if name not in CHIPS:
        raise ValueError(f"expected one of the chips {', '.join(CHIPS)}; got {name!r}")
    return CHIPS[name]


def _geometry(dtype: torch.dtype, role: str, chip: str, bits: int | None) -> tuple[int, int, int, int]:
    """A tile's rows (0 for all) and columns, the unit of padding, and the segment. B counts as [N, K]."""
    segment, tiles = find_chip(chip)
    if role not in ("A", "B", "C"):
        raise ValueError(f'expected the role "A", "B" or "C", got {role!r}')
    if role == "C" and dtype in _RESULT_DTYPES and bits is None:
        cell = 16 // dtype.itemsize
        return 0, cell, cell, 0
    kind = _INPUT_KINDS.get((dtype, bits))
    if role == "C" or kind not in tiles:
        raise ValueError(f"{chip} has no native {role} of {dtype}" + (f" with {bits} bits" if bits else ""))
    tile = tiles[kind]
    return (0, tile.a_cell, tile.k, 0) if role == "A" else (tile.n, tile.k, tile.k, segment)


def to_native(t: Tensor, role: str, chip: str = "rk3588", *, bits: int | None = None) -> Tensor:
    """Lays out A [..., M, K], B [..., K, N] or C [..., M, N] as `chip` does, padded with zeros.

    With `bits=4`, `t` is int8 from -8 to 7, and the result holds two values in a byte.
    """
    geometry = _geometry(t.dtype, role, chip, bits)
    if t.dim() < 2:
        raise ValueError(f"expected a matrix or a batch of them, got shape {list(t.shape)}")
    return torch.ops.rknn._to_tiles.default(t.mT if role == "B" else t, *geometry, bits == 4)


def from_native(
    t: Tensor, role: str, chip: str = "rk3588", *, bits: int | None = None, shape: Sequence[int] | None = None
) -> Tensor:
    """The inverse of `to_native`. The padding stays unless `shape` ends with the matrix's own two sizes."""
    tile_rows, tile_columns, _, segment = _geometry(t.dtype, role, chip, bits)
    is_b, width = role == "B", tile_columns // 2 if bits == 4 else tile_columns
    if t.dim() < 3 + is_b or t.shape[-1] != width or (is_b and t.shape[-2] != tile_rows):
        expected = f"[..., N tiles, K tiles, {tile_rows}, {width}]" if is_b else f"[..., cells, M, {width}]"
        raise ValueError(f"expected {chip}'s native {role} of shape {expected}, got {list(t.shape)}")
    columns = t.shape[-3] * tile_columns
    stored = (columns, t.shape[-4] * tile_rows) if is_b else (t.shape[-2], columns)
    wanted = stored if shape is None else tuple(shape[-2:])
    if len(wanted) != 2 or not (0 <= wanted[0] <= stored[0] and 0 <= wanted[1] <= stored[1]):
        raise ValueError(f"expected a shape within the {list(stored)} that is stored, got {list(wanted)}")
    rows, columns = wanted[::-1] if is_b else wanted
    return torch.ops.rknn._from_tiles.default(t, rows, columns, segment, bits == 4, is_b)
