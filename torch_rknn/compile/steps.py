"""The operators that a replay can run. The enums mirror csrc/fused."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_rknn.compile.views import View

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ELEMENTS = (*FLOATS, torch.int8, torch.bool, torch.int64, torch.float64)


class Op(enum.IntEnum):
    """The comments list a step's inputs."""

    MAP = 0  # a, b; its mode is a Function
    NORM = 1  # x, weight, bias, epsilon; its mode is a Norm
    ROTARY = 2  # x, cos, sin
    CACHE_WRITE = 3  # values, positions
    ATTENTION = 4  # query, key, value, mask, scale; its mode says whether it is causal
    PRODUCT = 5  # input, packed weight, bias, gate, residual; its mode is an ACTIVATIONS value and flags
    CONCAT = 6  # the parts; its mode is the dimension. It runs as one copy for each part


Function = enum.IntEnum(
    "Function",
    "COPY ADD SUB MUL IOTA DIV NEG SQUARE CUBE RSQRT RELU SIGMOID TANH SIN COS SILU GELU GELU_TANH",
    start=0,
)
Norm = enum.IntEnum("Norm", "MEAN RMS LAYER", start=0)

ACTIVATIONS: dict[int, int] = {Function.SILU: 1, Function.GELU: 2, Function.GELU_TANH: 3}
FOLLOWS_PREVIOUS, JOINS_NEXT, ENDS_IN_RELU = 16, 32, 64


@dataclass(eq=False)
class Step:
    """An input is a View, a Scalar or None. Those of a MAP or a ROTARY are broadcast to the output."""

    op: Op
    mode: int
    out: View
    inputs: tuple[Any, ...]
    in_place: bool = False  # otherwise `out` is the whole of a new buffer
    epoch: int = 0  # how many in-place steps came before; no rewrite reaches across one
    whole: View | None = None  # the new buffer, if `out` is only the part of it that is read
    fusions: list[str] = field(default_factory=list)

    def reads(self) -> Iterator[View]:
        return (view for view in self.inputs if isinstance(view, View))

    @property
    def joins_next(self) -> bool:
        return self.op == Op.PRODUCT and bool(self.mode & JOINS_NEXT)

    def is_map(self, function: int) -> bool:
        return self.op == Op.MAP and self.mode == function
