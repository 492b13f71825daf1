"""Builds the graph that runs: a replay for each run of steps, and ATen's calls between them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_rknn.compile.partition import Kind, Partition, Run, example_of
from torch_rknn.compile.patterns import Flow, fuse_patterns
from torch_rknn.compile.products import fold_epilogues, merge_products, narrow_rows
from torch_rknn.compile.program import Encoder, plan_arena
from torch_rknn.compile.steps import Op, Step
from torch_rknn.compile.views import Buffer, Size, View, size_of


@dataclass
class Summary:
    """What became of one graph."""

    replays: int = 0
    steps: int = 0
    products: int = 0
    fusions: Counter[str] = field(default_factory=Counter)
    left_to_aten: Counter[str] = field(default_factory=Counter)


def _conform(tensor: Tensor, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A replay is planned on the layout that tracing foretold, and a few ATen kernels choose another."""
    if tensor.dtype == dtype and tensor.stride() == strides:
        return tensor
    dimensions = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if tensor.dtype == dtype and all(size <= 1 or got == wanted for size, got, wanted in dimensions):
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=dtype, device="cpu").copy_(tensor)


class Assembly:
    def __init__(
        self, source: torch.nn.Module, partition: Partition, fuse: bool, fixed: Mapping[Node, Tensor]
    ) -> None:
        """The graph takes no argument for a `fixed` placeholder. The caller keeps its memory in place."""
        self.source, self.partition, self._fixed = source, partition, fixed
        self._addresses = {
            partition.views[node].buffer: x.data_ptr() for node, x in fixed.items() if partition.views[node]
        }
        self.summary = Summary()
        self.graph = Graph()
        self._emitted: dict[Node, Any] = {
            node: self.graph.node_copy(node) for node in partition.placeholders if node not in fixed
        }
        tracer = GraphAppendingTracer(self.graph)
        self._symbols = {name: Proxy(self._emitted[node], tracer) for name, node in partition.symbols.items()}
        self._sizes: dict[Size, Any] = {}
        self._needed = self._nodes_that_aten_needs()
        self._escaping = {view.buffer for node in self._needed for view in self._views_of(node)}
        self._replayed: set[Buffer] = set()
        for run in partition.runs:
            made = {step.out.buffer for step in run.steps if not step.in_place}
            self._replayed |= {view.buffer for s in run.steps for view in (s.out, *s.reads())} - made
        self._escaping |= self._replayed
        for run in partition.runs:
            self._emit_run(run, fuse)

    def module(self) -> GraphModule:
        return GraphModule(self.source, self.graph)

    def _views_of(self, node: Node) -> Sequence[View]:
        views = self.partition.views.get(node) or ()
        return [views] if isinstance(views, View) else views

    def _is_in_place(self, node: Node) -> bool:
        return (
            self.partition.kinds[node] == Kind.NATIVE and self.partition.views[node].buffer.node is not node
        )

    def _nodes_that_aten_needs(self) -> set[Node]:
        needed: set[Node] = set()
        for node, kind in reversed(self.partition.kinds.items()):
            if kind == Kind.ATEN or (node in needed and kind == Kind.ALIAS):
                needed.update(node.all_input_nodes)
            elif node in needed and self._is_in_place(node):
                needed.add(node.all_input_nodes[0])
        return needed

    def _size(self, size: Size) -> Any:
        if not isinstance(size, int) and size not in self._sizes:
            self._sizes[size] = sympy_interp(PythonReferenceAnalysis, self._symbols, size).node
        return size if isinstance(size, int) else self._sizes[size]

    def _sizes_of(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self._size(size_of(value)) for value in values)

    def _value(self, node: Node) -> Any:
        """Numbers are made on demand, and sizes from their formulas, which needs no tensor to exist."""
        if node in self._fixed and node not in self._emitted:
            self._emitted[node] = self._attribute(self._fixed[node])
        if node not in self._emitted:
            example = example_of(node)
            sizes = example if isinstance(example, torch.Size) else [example]
            if not all(type(s) in (int, torch.SymInt) and self.partition.is_known(size_of(s)) for s in sizes):
                self._copy(node)
            elif isinstance(example, torch.Size):
                self._emitted[node] = self.graph.call_function(torch.Size, (self._sizes_of(example),))
            else:
                self._emitted[node] = self._size(size_of(example))
        return self._emitted[node]

    def _copy(self, node: Node) -> None:
        self._emitted[node] = self.graph.node_copy(node, self._value)

    def _attribute(self, value: Any) -> Node:
        name = f"_rknn_{len(self.graph.nodes)}"
        setattr(self.source, name, value)
        return self.graph.create_node("get_attr", name)

    def _call(self, function: Any, *args: Any) -> Node:
        """Through an attribute: generated code looks for any function from a `torch*` module in torch."""
        return self.graph.call_method("__call__", (self._attribute(function), *args))

    def _empty(self, sizes: tuple[Any, ...], strides: tuple[Any, ...], dtype: torch.dtype) -> Node:
        return self.graph.call_function(
            torch.empty_strided, (sizes, strides), {"dtype": dtype, "device": "cpu"}
        )

    def _emit_run(self, run: Run, fuse: bool) -> None:
        kinds = self.partition.kinds
        for node in run.nodes:
            if kinds[node] == Kind.FACTORY:
                self._copy(node)
        flow = Flow(run.steps, self._escaping)
        steps = merge_products(narrow_rows(fold_epilogues(fuse_patterns(flow)))) if fuse else flow.steps
        if steps:
            self._emit_replay(steps)
        for node in filter(self._needed.__contains__, run.nodes):
            if kinds[node] == Kind.ALIAS:
                self._copy(node)
            elif self._is_in_place(node):
                self._emitted[node] = self._value(node.all_input_nodes[0])
        if run.end:
            self._emit_aten(run.end)

    def _emit_aten(self, node: Node) -> None:
        self._copy(node)
        if node.op.startswith("call"):
            self.summary.left_to_aten[getattr(node.target, "__name__", str(node.target))] += 1
        for view in self._views_of(node):
            if view.buffer in self._replayed:
                strides = self._sizes_of(example_of(node).stride())
                self._emitted[node] = self._call(_conform, self._emitted[node], strides, view.dtype)

    def _emit_replay(self, steps: list[Step]) -> None:
        offsets, total = plan_arena(steps, self._escaping)
        arena = Buffer()
        encoder = Encoder(steps, offsets, arena, self._addresses)
        tensors = {buffer: self._tensor(buffer, total) for buffer in encoder.buffers}
        self._call(encoder.program(), tuple(tensors.values()), tuple(self._numbers(encoder)))
        if written := [tensors[s.out.buffer] for s in steps if s.in_place and s.out.buffer in tensors]:
            self._call(torch.autograd.graph.increment_version, written)
        self.summary.replays += 1
        self.summary.steps += len(steps)
        self.summary.products += sum(step.op == Op.PRODUCT for step in steps)
        self.summary.fusions.update(fusion for step in steps for fusion in step.fusions)

    def _tensor(self, buffer: Buffer, arena_bytes: Size) -> Node:
        node = buffer.node
        if node is None:
            return self._empty((self._size(arena_bytes),), (1,), torch.int8)
        if buffer.packing:
            return self._call(buffer.packing.of, self._value(node))
        if node not in self._emitted and node not in self._fixed:  # a result, new on every call
            fake = example_of(node)
            self._emitted[node] = self._empty(
                self._sizes_of(fake.shape), self._sizes_of(fake.stride()), fake.dtype
            )
        return self._value(node)

    def _numbers(self, encoder: Encoder) -> Iterator[Any]:
        yield from map(self._size, encoder.integers)
        for key in encoder.floats:
            yield float.fromhex(key) if isinstance(key, str) else self._value(key)
