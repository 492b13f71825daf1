"""Cuts Dynamo's graph into runs of calls that a replay can serve, and the calls between them.

A call that is not recognised may read or write anything, so nothing moves across it.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_rknn.compile.lowering import FACTORIES, VIEWS, Lowering, Unsupported, name_of
from torch_rknn.compile.steps import Step
from torch_rknn.compile.views import MAX_RANK, Buffer, Scalar, View, simplified, size_of

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_SHAPE_QUERIES = {"size", "numel", "dim", "stride", "sym_size.int", "sym_stride.int", "getattr", "getitem"}


class Kind(enum.Enum):
    NUMBER = enum.auto()  # pure, and computed where it is first needed
    FACTORY = enum.auto()  # pure, and run ahead of the replay
    ALIAS = enum.auto()  # a view, made after the replay if ATen needs it
    NATIVE = enum.auto()
    ATEN = enum.auto()


@dataclass
class Run:
    """Recognised nodes, and the one that ends them."""

    nodes: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    end: Node | None = None


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_plain(value: Any) -> bool:
    return (
        type(value) is FakeTensor
        and value.device.type == "cpu"
        and value.layout == torch.strided
        and value.dim() <= MAX_RANK
        and not (value.is_neg() or value.is_conj() or value.is_nested or value.is_quantized)
    )


class Partition:
    def __init__(self, graph: Graph, inputs: Sequence[Any], scheme: str) -> None:
        self.placeholders = list(graph.find_nodes(op="placeholder", sort=True))
        self.symbols = {
            symbol: node
            for node in self.placeholders
            if isinstance(example_of(node), torch.SymInt)
            and isinstance(symbol := size_of(example_of(node)), sympy.Symbol)
        }
        self.kinds: dict[Node, Kind] = {}
        self.views: dict[Node, Any] = {node: self._root(node) for node in self.placeholders}
        self.parameters = {
            self.views[node].buffer: value
            for node, value in zip(self.placeholders, inputs, strict=True)
            if isinstance(value, torch.nn.Parameter) and self.views[node]
        }
        self.left_for_gradients: list[Buffer] = []
        embeddings = (node for node in graph.nodes if name_of(node) == "embedding" and len(node.args) > 1)
        tables = [self.views.get(node.args[1]) for node in embeddings]
        self._lowering = Lowering(scheme, self.parameters, [table.sizes for table in tables if table])
        self.runs = [Run()]
        for node in graph.nodes:
            if node.op == "placeholder" or node.target is torch._C._log_api_usage_once:
                continue
            kind = self.kinds[node] = self._classify(node)
            if kind in (Kind.ATEN, Kind.FACTORY):
                self.views[node] = self._root(node)
            if kind == Kind.ATEN:
                self.runs[-1].end = node
                self.runs.append(Run())
            else:
                self.runs[-1].nodes.append(node)

    def is_known(self, *sizes: Any) -> bool:
        """Whether the graph's inputs settle these; the length of a `nonzero`, say, is found out later."""
        return all(isinstance(size, int) or size.free_symbols <= self.symbols.keys() for size in sizes)

    def _view(self, fake: Any, buffer: Buffer, offset: Any = 0) -> View | None:
        if not _is_plain(fake):
            return None
        sizes, strides = tuple(map(size_of, fake.shape)), tuple(map(size_of, fake.stride()))
        is_known = self.is_known(*sizes, *strides, offset)
        return View(buffer, fake.dtype, sizes, strides, offset) if is_known else None

    def _root(self, node: Node) -> View | None:
        return self._view(example_of(node), Buffer(node))

    def _window(self, fake: Any, base: Node) -> View | None:
        """`fake` as a view of `base`'s buffer, if it is one."""
        view, source = self.views[base], example_of(base)
        if (
            not _is_plain(fake)
            or fake.dtype != view.dtype
            or fake.untyped_storage() is not source.untyped_storage()
        ):
            return None
        shift = size_of(fake.storage_offset()) - size_of(source.storage_offset())
        return self._view(fake, view.buffer, simplified(view.offset + shift))

    def _alias(self, node: Node, name: str) -> Any:
        base = node.args[0] if node.args else None
        source = self.views.get(base) if isinstance(base, Node) else None
        if not isinstance(base, Node) or not source:
            return None
        if isinstance(source, tuple):
            return source[node.args[1]] if name == "getitem" and isinstance(node.args[1], int) else None
        # A tensor as an index is read, though the result may be a view.
        if name == "getitem" and any(self.views.get(index) for index in node.all_input_nodes[1:]):
            return None
        if name == "dropout":  # when it is off, it returns its input, though tracing shows a copy
            is_off = _is_inactive_dropout(*node.args, **node.kwargs)
            return (
                source
                if is_off and self._view(example_of(node), source.buffer, source.offset) == source
                else None
            )
        if isinstance(example := example_of(node), tuple | list):
            parts = tuple(self._window(part, base) for part in example)
            return parts if all(parts) else None
        return self._window(example, base)

    def _is_number(self, node: Node) -> bool:
        example = example_of(node)
        if node.op not in ("call_function", "call_method") or not isinstance(example, _NUMBERS):
            return False
        if node.target == "item":  # under dynamic=True, Dynamo passes Python floats as tensors
            argument = node.all_input_nodes[0].meta.get("grapharg")
            return bool(argument and argument.pass_arg_as_tensor)
        if all(self._is_computed_number(source) for source in node.all_input_nodes):
            return node.op == "call_function" and _is_arithmetic(node.target)
        sizes: Any = example if isinstance(example, torch.Size) else [example]
        return (
            getattr(node.target, "__name__", node.target) in _SHAPE_QUERIES
            and all(isinstance(size, int | torch.SymInt) for size in sizes)
            and self.is_known(*map(size_of, sizes))
        )

    def _is_computed_number(self, node: Node) -> bool:
        is_input = node.op == "placeholder" and isinstance(example_of(node), _NUMBERS)
        return is_input or self.kinds.get(node) == Kind.NUMBER

    def _argument(self, node: Node) -> Any:
        """What a rule sees of `node`. It refuses a bare Node."""
        example = example_of(node)
        if self._is_computed_number(node):
            if isinstance(example, float | torch.SymFloat):
                return Scalar(node)
            if isinstance(example, int | torch.SymInt) and self.is_known(size_of(example)):
                return size_of(example)
            if isinstance(example, torch.Size):
                return tuple(map(size_of, example))
        return self.views.get(node) or node

    def _classify(self, node: Node) -> Kind:
        if self._is_number(node):
            return Kind.NUMBER
        name = name_of(node)
        if name is None:
            return Kind.ATEN
        if name in FACTORIES and all(map(self._is_computed_number, node.all_input_nodes)):
            return Kind.FACTORY
        if name in VIEWS and (alias := self._alias(node, name)):
            self.views[node] = alias
            return Kind.ALIAS
        out = self._root(node)
        args: Any = map_arg(node.args, self._argument)
        kwargs: Any = map_arg(node.kwargs, self._argument)
        if out is None or example_of(node).requires_grad:
            self.left_for_gradients += self._lowering.parameters_multiplied(name, args) if out else []
            return Kind.ATEN
        try:
            steps = self._lowering.lower(name, out, args, kwargs)
        except Unsupported:
            return Kind.ATEN
        run = self.runs[-1]
        for step in steps:
            step.epoch = run.steps[-1].epoch + run.steps[-1].in_place + step.in_place if run.steps else 0
            run.steps.append(step)
        self.views[node] = args[0] if steps[-1].in_place else out
        return Kind.NATIVE


def _is_inactive_dropout(input: Any, p: Any = 0.5, training: Any = True, *_: Any, **named: Any) -> bool:
    return named.get("train", training) is False or p == 0


def _is_arithmetic(function: Any) -> bool:
    is_symbolic = getattr(function, "__name__", "").startswith(("sym_", "_sym_"))
    return (
        is_symbolic or function is torch.Size or getattr(function, "__module__", "") in ("_operator", "math")
    )
