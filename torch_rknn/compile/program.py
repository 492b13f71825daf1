"""Writes steps in the form that csrc/fused/replay.h describes, and runs them."""

import array
import ctypes
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_rknn._native import _LIBRARY
from torch_rknn.compile.lowering import concat_copies
from torch_rknn.compile.steps import ELEMENTS, Op, Step
from torch_rknn.compile.views import Buffer, Scalar, Size, View, product, simplified

_REPLAY = _LIBRARY["torch_rknn_replay"]
_REPLAY.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_REPLAY.restype = ctypes.c_char_p
_LINE_BYTES = 64


def _slot_bytes(view: View) -> Size:
    """A whole number of cache lines: the static sizes' share is rounded up."""
    static = product(view.dtype.itemsize, *(size for size in view.sizes if isinstance(size, int)))
    return product(
        static + -static % _LINE_BYTES, *(size for size in view.sizes if not isinstance(size, int))
    )


def plan_arena(steps: Sequence[Step], escaping: Collection[Buffer]) -> tuple[dict[Buffer, Size], Size]:
    """The byte offsets of the buffers that only these steps see, and the total. Equal sizes share slots."""
    last_use = {view.buffer: step for step in steps for view in (step.out, *step.reads())}
    offsets: dict[Buffer, Size] = {}
    held: dict[Buffer, Size] = {}
    free: dict[Size, list[Size]] = defaultdict(list)
    finished: list[Buffer] = []
    total: Size = 0
    for step in steps:
        if not step.in_place and step.out.buffer not in escaping:
            size = held[step.out.buffer] = _slot_bytes(step.whole or step.out)
            if not free[size]:
                free[size].append(total)
                total = simplified(total + size)
            offsets[step.out.buffer] = free[size].pop()
        finished += (view.buffer for view in (step.out, *step.reads()) if last_use[view.buffer] is step)
        if not step.joins_next:  # merged products run at once
            for buffer in filter(held.__contains__, finished):
                free[held.pop(buffer)].append(offsets[buffer])
            finished.clear()
    return offsets, total


class Encoder:
    """Collects a program's words, and what its table must hold: tensors, then integers, then floats."""

    def __init__(
        self, steps: Iterable[Step], offsets: dict[Buffer, Size], arena: Buffer, addresses: dict[Buffer, int]
    ) -> None:
        """`addresses` are those of the buffers that never move."""
        self.offsets, self.arena, self.addresses = offsets, arena, addresses
        self.buffers: dict[Buffer, int] = {}
        self.integers: dict[Size, int] = {}
        self.floats: dict[Any, int] = {}
        self._words: list[Any] = []
        for step in steps:
            for part in concat_copies(step) if step.op == Op.CONCAT else [step]:
                self._add(part)

    def _add(self, step: Step) -> None:
        self._words += [int(step.op), int(step.mode)]
        operands = [step.out, *step.inputs]
        if step.op == Op.MAP:  # the kernel's lines run along the last dimension
            order = sorted(range(step.out.rank), key=lambda d: step.out.strides[d] == 1)
            operands = [x.select(order) if isinstance(x, View) else x for x in operands]
        for operand in operands:
            if isinstance(operand, View):
                self._add_view(operand)
            elif isinstance(operand, Scalar):
                rank = max(step.out.rank, 1)
                is_float = operand.dtype == torch.float64
                # A float goes by its text, as 0.0 and -0.0 are equal.
                key = operand.value.hex() if isinstance(operand.value, float) else operand.value
                entry = _entry(self.floats if is_float else self.integers, key, as_offset=True)
                self._words += [rank, ELEMENTS.index(operand.dtype), 0, entry, *[1, 0] * rank]
            else:
                self._words.append(0)

    def _add_view(self, view: View) -> None:
        base = self.arena if view.buffer in self.offsets else view.buffer
        offset = simplified(self.offsets.get(view.buffer, 0) + view.offset * view.dtype.itemsize)
        shape = [number for pair in zip(view.sizes, view.strides, strict=True) for number in pair] or [1, 0]
        self._words += [len(shape) // 2, ELEMENTS.index(view.dtype)]
        self._words.append(self.addresses.get(base) or _entry(self.buffers, base))
        self._words += (
            x if isinstance(x, int) and x >= 0 else _entry(self.integers, x) for x in [offset, *shape]
        )

    def program(self) -> "Program":
        starts = {id(self.buffers): 0, id(self.integers): len(self.buffers)}
        starts[id(self.floats)] = len(self.buffers) + len(self.integers)

        def resolve(section: dict[Any, int], index: int, as_offset: bool) -> int:
            position = starts[id(section)] + index
            return 8 * position if as_offset else ~position

        words = [word if isinstance(word, int) else resolve(*word) for word in self._words]
        return Program(words, f"{len(self.buffers)}P{len(self.integers)}q{len(self.floats)}d")


def _entry(section: dict[Any, int], key: Any, as_offset: bool = False) -> tuple[dict[Any, int], int, bool]:
    """A word that stands for a table entry, or for its byte offset, once the sections' lengths are known."""
    return section, section.setdefault(key, len(section)), as_offset


class Program:
    """Keeps nothing between calls, so threads may share it."""

    def __init__(self, words: list[int], table_format: str) -> None:
        self._words = array.array("q", words)
        self._pack = struct.Struct(table_format).pack

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
        error = _REPLAY(*self._words.buffer_info(), self._pack(*map(Tensor.data_ptr, tensors), *numbers))
        if error:
            raise RuntimeError(error[1:].decode())
