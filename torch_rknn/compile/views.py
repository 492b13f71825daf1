"""Tensors as the backend sees them: strided windows on buffers, with sizes that may be symbolic.

Dynamo's fake tensors already hold every size, stride and offset. So no view operator is ever interpreted,
and a pattern matches however a model spells its slices and transposes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from torch_rknn.compile.weights import Packing

Size = Any  # an int, or a sympy expression in the graph's integer inputs
MAX_RANK = 6  # as in csrc/fused/operand.h


@functools.lru_cache(maxsize=4096)
def simplified(size: Size) -> Size:
    """The form in which equal sizes compare equal."""
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else sympy.expand(size)


def size_of(value: int | torch.SymInt) -> Size:
    return value if isinstance(value, int) else simplified(value.node.expr)


def product(*sizes: Size) -> Size:
    return simplified(functools.reduce(lambda a, b: a * b, sizes, 1))


@dataclass(eq=False)
class Buffer:
    """The memory behind `node`'s result, or else a temporary's."""

    node: Node | None = None
    packing: Packing | None = None  # if set, the memory is the packed form of the parameter `node`


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    def __post_init__(self) -> None:
        # A dimension of one element may have any stride; with zero, equal views compare equal.
        strides = tuple(0 if size == 1 else step for size, step in zip(self.sizes, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @classmethod
    def dense(cls, buffer: Buffer, dtype: torch.dtype, sizes: Sequence[Size]) -> "View":
        return cls(buffer, dtype, tuple(sizes), tuple(product(*sizes[d + 1 :]) for d in range(len(sizes))))

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def has_dense_rows(self) -> bool:
        return self.rank > 0 and (self.sizes[-1] == 1 or self.strides[-1] == 1)

    @functools.cached_property
    def runs(self) -> tuple[tuple[Size, Size], ...]:
        """The fewest (size, stride) pairs that visit the same elements in the same order."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(self.sizes, self.strides, strict=True):
            if size == 1:
                continue
            if runs and runs[-1][1] == product(size, stride):
                size = product(runs.pop()[0], size)
            runs.append((size, stride))
        return tuple(runs)

    @property
    def is_contiguous(self) -> bool:
        return [stride for _, stride in self.runs] in ([], [1])

    def is_reshape_of(self, other: "View") -> bool:
        return (self.buffer, self.offset, self.runs) == (other.buffer, other.offset, other.runs)

    def broadcast(self, sizes: Sequence[Size]) -> "View":
        return replace(self, sizes=tuple(sizes), strides=(0,) * (len(sizes) - self.rank) + self.strides)

    def narrow(self, dim: int, start: Size, length: Size) -> "View":
        sizes = list(self.sizes)
        sizes[dim] = length
        return replace(self, sizes=tuple(sizes), offset=simplified(self.offset + start * self.strides[dim]))

    def select(self, dims: Sequence[int]) -> "View":
        """Only these dimensions, in this order, at index zero of the others."""
        sizes, strides = (tuple(values[d] for d in dims) for values in (self.sizes, self.strides))
        return replace(self, sizes=sizes, strides=strides)

    def as_matrix(self, rows: Size, width: Size) -> "View | None":
        """Reshaped to dense rows, if that needs no copy."""
        if self.is_contiguous:
            return replace(self, sizes=(rows, width), strides=(width, 1))
        if self.runs[1:] == (() if width == 1 else ((width, 1),)):
            return replace(self, sizes=(rows, width), strides=(self.runs[0][1], 1))
        return None


@dataclass(frozen=True)
class Scalar:
    """A number, an integer expression, or the node that computes a float."""

    value: Any

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if isinstance(self.value, float | Node) else torch.int64

    def constant(self) -> int | float:
        """The value now. If it could change, Dynamo is made to guard it."""
        return float(self.value.meta["example_value"]) if isinstance(self.value, Node) else self.value
