"""Makes the graph that Dynamo would, many times sooner, for a caller that knows its Python side to be fixed.

The function runs once on stand-ins, and each call of torch on them becomes a node. Nearly all of Dynamo's
time goes on working out symbolic shapes. Here a call like an earlier one reuses its answer, so a model's
second layer costs almost nothing.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from torch_rknn.compile.assembly import Assembly
from torch_rknn.compile.lowering import VIEWS, changes_metadata
from torch_rknn.compile.partition import Partition

_OPERATORS: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


class Untraceable(Exception):
    """The function reads a tensor's values, or does something else that a graph cannot repeat."""


class _Recorder(TorchFunctionMode):
    """Each tensor has a node, whose example is a fake tensor that it shares with others of its layout."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.captured: list[Tensor] = []
        self._mode = FakeTensorMode(shape_env=self.shapes, static_shapes=True)
        self._first_call = self.graph.call_function(torch._C._log_api_usage_once)  # the backend skips it
        self._nodes: dict[int, tuple[Node, Any]] = {}  # by the id of a value, which this keeps alive
        self._examples: dict[Hashable, Tensor] = {}
        self._answers: dict[Hashable, Any] = {}
        self._formulas: dict[sympy.Expr, int] = {}
        self._nothing = torch.empty(0, device="meta")

    def symbol(self, name: str, hint: int) -> SymInt:
        symbol = self.shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        size: Any = self.shapes.create_symintnode(symbol, hint=hint)
        self._bind(size, self._placeholder(), size)
        return size

    def argument(self, sizes: Sequence[Any], dtype: torch.dtype) -> Tensor:
        with self._mode:
            return self._stand_in(self._placeholder(), self._shared(torch.empty(sizes, dtype=dtype)))

    def node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor | SymInt):
            return value
        if id(value) not in self._nodes:
            if isinstance(value, SymInt):  # the backend computes a size from its formula
                self._bind(value, self.graph.call_function(torch.sym_int), value)
            else:
                self._capture(value)
        return self._nodes[id(value)][0]

    def _capture(self, tensor: Tensor) -> None:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            raise Untraceable(f"it computes with a {type(tensor).__name__}")
        layout = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if layout not in self._examples:
            with self._mode:
                example = torch.empty_strided(*layout[:2], dtype=tensor.dtype, device=tensor.device)
            self._examples[layout] = example
        self.captured.append(tensor)
        self._bind(tensor, self._placeholder(), self._examples[layout])

    def _placeholder(self) -> Node:
        with self.graph.inserting_before(self._first_call):
            return self.graph.placeholder(f"input_{len(self._nodes)}")

    def _bind(self, value: Any, node: Node, example: Any) -> Any:
        node.meta["example_value"] = example
        self._nodes[id(value)] = node, value
        return value

    def _stand_in(self, node: Node, example: Any) -> Any:
        if isinstance(example, Tensor):
            return self._bind(FakeTensor(self._mode, self._nothing, example.device), node, example)
        node.meta["example_value"] = example
        if example is None:
            return None
        parts = (
            self._stand_in(self.graph.call_function(operator.getitem, (node, index)), part)
            for index, part in enumerate(example)
        )
        return type(example)(list(parts))

    def _example_of(self, value: Any) -> Any:
        return self.node_of(value).meta["example_value"] if isinstance(value, Tensor) else value

    def _key(self, examples: Any) -> str:
        def token(value: Any) -> Any:
            if isinstance(value, SymInt):
                return {self._formulas.setdefault(value.node.expr, len(self._formulas))}
            if isinstance(value, torch.SymFloat | torch.SymBool):
                raise Untraceable("it computes a float or a truth value from a size")
            return {-id(value)} if isinstance(value, Tensor) else value

        return repr(map_aggregate(examples, token))

    def _shared(self, example: Any) -> Tensor:
        layout = example.shape, example.stride(), example.storage_offset(), example.dtype, example.device
        return self._examples.setdefault(self._key(layout), example)

    def _answer(self, func: Any, name: str, examples: Any) -> Any:
        key = func, self._key(examples)
        if key not in self._answers:
            with self._mode, enable_python_dispatcher():
                answer = func(*examples[0], **examples[1])
            if isinstance(answer, FakeTensor):
                answer.constant = None  # the others of its layout have other values
                # The backend tells a view from a copy by its example's storage.
                answer = answer if name.strip("_") in VIEWS | {"get"} else self._shared(answer)
            self._answers[key] = answer
        return self._answers[key]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if changes_metadata(name, kwargs) or name == "__set__":
            raise Untraceable(f"it calls {name}, which changes a tensor's layout")
        if func is torch._C._set_grad_enabled:
            return func(*args)
        if name == "__get__" and not isinstance(args[0], FakeTensor):
            attribute = func(*args)
            if not isinstance(attribute, Tensor):
                return attribute
        answer = self._answer(func, name, map_aggregate((args, kwargs), self._example_of))
        is_tensors = isinstance(answer, tuple | list) and any(isinstance(part, Tensor) for part in answer)
        if not (isinstance(answer, Tensor) or is_tensors or (answer is None and name != "__get__")):
            return answer
        args, kwargs = map_aggregate((args, kwargs), self.node_of)
        if name == "__get__":
            node = self.graph.call_function(getattr, (*args, func.__self__.__name__))
        elif name not in _OPERATORS and getattr(func, "__qualname__", "").startswith("Tensor"):
            node = self.graph.call_method(name, args, kwargs)
        else:
            node = self.graph.call_function(_OPERATORS.get(name, func), args, kwargs)
        return self._stand_in(node, answer)


@contextmanager
def _unchanged(model: torch.nn.Module) -> Iterator[None]:
    """A module that stores a tensor as it runs has state, and must not be left holding a stand-in."""
    tables: list[Any] = [table for m in model.modules() for table in (vars(m), m._parameters, m._buffers)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        changed = [
            (table, old)
            for table, old in zip(tables, before, strict=True)
            if len(table) != len(old) or not all(map(operator.is_, table.values(), old.values()))
        ]
        for table, old in changed:
            table.clear()
            table.update(old)
    if changed:
        raise Untraceable("it changes its modules' attributes")


class Trace:
    """`function(*tensors)` compiled for dense tensors like these. It calls `model`, and returns a tensor.

    `shapes` gives each tensor's sizes, as numbers or as names in `sizes`. The named ones may change later,
    as far as `fits` allows. Any other tensor that the function meets is read at the address it has now.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        function: Callable[..., Tensor],
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[int | str]],
        sizes: Mapping[str, int],
    ) -> None:
        recorder = _Recorder()
        # Otherwise a reshape asks needless questions, such as whether the length divides a head's width.
        with _config.patch(backed_size_oblivious=True), torch.no_grad():  # type: ignore[attr-defined]
            symbols: dict[Any, Any] = {name: recorder.symbol(name, size) for name, size in sizes.items()}
            self._symbols = {name: symbol.node.expr for name, symbol in symbols.items()}
            stand_ins = [
                recorder.argument([symbols.get(size, size) for size in shape], tensor.dtype)
                for tensor, shape in zip(tensors, shapes, strict=True)
            ]
            try:
                with _unchanged(model), recorder:
                    result = function(*stand_ins)
            except Exception as error:  # if it is the function's own fault, running it will say so
                raise Untraceable(str(error).partition("\n")[0] or type(error).__name__) from error
        recorder.graph.output(recorder.node_of(result))
        partition = Partition(recorder.graph, [*sizes.values(), *tensors, *recorder.captured], "fp16")
        fixed = {recorder.node_of(tensor): tensor for tensor in recorder.captured}
        assembly = Assembly(torch.nn.Module(), partition, True, fixed)
        self.summary, self._run = assembly.summary, assembly.module().forward
        self._memory = [tensor.untyped_storage() for tensor in recorder.captured]
        self._guards = [guard.expr for guard in recorder.shapes.guards]

    def fits(self, sizes: Mapping[str, int]) -> bool:
        """Whether the function would take the same path. Tracing takes a named size to be at least 2."""
        values = {
            self._symbols[name]: sympy.Integer(size) for name, size in sizes.items() if name in self._symbols
        }
        is_named = len(values) == len(sizes) == len(self._symbols)
        return is_named and all(guard.xreplace(values) for guard in self._guards)

    def __call__(self, sizes: Mapping[str, int], *tensors: Tensor) -> Tensor:
        return self._run(*sizes.values(), *tensors)
