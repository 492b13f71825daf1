"""Turns one call of Dynamo's graph into steps.

Each rule has the signature of the call that it serves, after its output. It raises `Unsupported` for
whatever the kernels cannot do exactly, and the call is then left to ATen.
"""

import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node

from torch_rknn.compile.steps import ELEMENTS, FLOATS, Function, Norm, Op, Step
from torch_rknn.compile.views import Buffer, Scalar, View, product, simplified
from torch_rknn.compile.weights import Packing
from torch_rknn.packing import packed_size

# These return a view when they can, and otherwise a copy of the same values in the same order.
COPIES = {"to", "type", "type_as", "float", "half", "bfloat16", "long", "contiguous", "clone"}
COPIES |= {"reshape", "reshape_as", "flatten"}
VIEWS = COPIES | {"view", "view_as", "expand", "expand_as", "transpose", "permute", "t", "swapaxes"}
VIEWS |= {"getitem", "getattr", "select", "narrow", "squeeze", "unsqueeze", "unflatten", "detach"}
VIEWS |= {"split", "chunk", "unbind", "dropout"}
FACTORIES = {"tensor", "zeros", "ones", "full", "empty"}
_CHANGES_METADATA = {"set_", "resize_", "resize_as_", "as_strided_", "t_", "transpose_", "swapaxes_"}
_CHANGES_METADATA |= {"swapdims_", "squeeze_", "unsqueeze_", "requires_grad_", "detach_", "_make_dual"}

_UNARY = {
    name: Function[name.upper()] for name in ["neg", "square", "rsqrt", "sigmoid", "tanh", "sin", "cos"]
}
_UNARY |= {"relu": Function.RELU, "silu": Function.SILU}
_BINARY = {"add": Function.ADD, "sub": Function.SUB, "mul": Function.MUL, "div": Function.DIV}
_POWERS = {2: Function.SQUARE, 3: Function.CUBE, -0.5: Function.RSQRT}
_PRODUCTS = {"linear", "addmm", "matmul", "mm"}
_METHODS = {"pow", "gelu", "mean", "layer_norm", "rms_norm", "cat", "arange", "scaled_dot_product_attention"}
_METHODS |= _PRODUCTS | {"packed_linear", "repeat_interleave", "index_copy_", "copy_"}

_NAMES: dict[Any, str] = {
    function: name
    for name in (*VIEWS, *FACTORIES, *_UNARY, *_BINARY, *_METHODS, "embedding")
    for space in (torch, torch.nn.functional, operator)
    if inspect.isroutine(function := getattr(space, name, None))
}
_NAMES |= {getattr: "getattr", operator.truediv: "div", torch.concat: "cat"}
_NAMES |= {operator.iadd: "add_", operator.isub: "sub_", operator.imul: "mul_", operator.itruediv: "div_"}
_LINEAR = torch.ops.rknn.linear
_NAMES |= dict.fromkeys([_LINEAR, _LINEAR.default, _LINEAR.no_grad], "packed_linear")


def changes_metadata(name: object, kwargs: Mapping[str, Any]) -> bool:
    """After such a call, the example value of an earlier node no longer describes it."""
    return name in _CHANGES_METADATA or kwargs.get("out") is not None


def name_of(node: Node) -> str | None:
    """The name of the torch function or tensor method that `node` calls, if it is one that we may know."""
    return str(node.target) if node.op == "call_method" else _NAMES.get(node.target)


class Unsupported(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _floats(*views: Any) -> None:
    _require(all(isinstance(view, View) and view.dtype in FLOATS for view in views))


def _scalar(value: Any) -> Scalar:
    if isinstance(value, Scalar):
        return value
    _require(isinstance(value, float | sympy.Expr) or (isinstance(value, int) and abs(value) < 2**63))
    return Scalar(value)


def _constant(value: Any) -> Any:
    return value.constant() if isinstance(value, Scalar) else value


@dataclass
class Lowering:
    scheme: str
    parameters: Collection[Buffer]
    table_shapes: Collection[tuple[int, ...]]  # of the graph's embeddings
    _packed: dict[tuple[Buffer, Packing], Buffer] = field(default_factory=dict)

    def lower(self, name: str, out: View, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Step]:
        """The last step writes `out`, or else the call's first argument in place."""
        _require(0 not in out.sizes)
        if name in COPIES:
            return self._copy(out, args[0] if args else None)
        rule: Callable[..., list[Step]]
        if name in _METHODS:
            rule = getattr(self, name)
        elif name in _UNARY:
            rule, args = self._unary, (_UNARY[name], *args)
        else:
            _require(name.removesuffix("_") in _BINARY)
            rule, args = self._binary, (name, *args)
        try:
            inspect.signature(rule).bind(out, *args, **kwargs)
        except TypeError:
            raise Unsupported from None
        return rule(out, *args, **kwargs)

    def parameters_multiplied(self, name: str | None, args: Sequence[Any]) -> list[Buffer]:
        views = [arg for arg in args if isinstance(arg, View)] if name in _PRODUCTS else []
        return [view.buffer for view in views if view.rank == 2 and view.buffer in self.parameters]

    def _map(self, function: int, out: View, *arguments: Any, in_place: bool = False) -> list[Step]:
        inputs = [a.broadcast(out.sizes) if isinstance(a, View) else _scalar(a) for a in arguments]
        if out.dtype == torch.int64:
            _require(function <= Function.IOTA and all(x.dtype == torch.int64 for x in inputs))
        else:
            _require(out.dtype in FLOATS and all(x.dtype in ELEMENTS for x in inputs))
        return self._checked(Step(Op.MAP, function, out, (*inputs, None)[:2], in_place))

    def _checked(self, step: Step) -> list[Step]:
        if step.in_place:
            out = step.out
            _require(out.buffer not in self.parameters)  # their packed forms are fetched before the replay
            _require(all(stride != 0 for _, stride in out.runs))
            _require(all(view.buffer is not out.buffer or view == out for view in step.reads()))
        return [step]

    def _copy(self, out: View, source: Any) -> list[Step]:
        _require(isinstance(source, View))
        if out.sizes != source.sizes:
            _require(out.is_contiguous)
            out = View.dense(out.buffer, out.dtype, source.sizes)
        return self._map(Function.COPY, out, source)

    def _dense_copy(self, x: View) -> Step:
        return Step(Op.MAP, Function.COPY, View.dense(Buffer(), x.dtype, x.sizes), (x, None))

    def copy_(self, out: View, target: Any, source: Any, /) -> list[Step]:
        _require(isinstance(target, View) and isinstance(source, View) and source.rank <= target.rank)
        return self._map(Function.COPY, target, source, in_place=True)

    def _unary(self, out: View, function: int, x: Any, inplace: bool = False) -> list[Step]:
        _floats(x)
        return self._map(function, x if inplace else out, x, in_place=inplace)

    def _binary(self, out: View, name: str, a: Any, b: Any, /) -> list[Step]:
        in_place = name.endswith("_") and isinstance(a, View)
        return self._map(_BINARY[name.removesuffix("_")], a if in_place else out, a, b, in_place=in_place)

    def pow(self, out: View, x: Any, exponent: Any) -> list[Step]:
        _require(isinstance(exponent, int | float) and exponent in _POWERS)
        return self._unary(out, _POWERS[exponent], x)

    def gelu(self, out: View, x: Any, approximate: str = "none") -> list[Step]:
        return self._unary(out, Function.GELU_TANH if approximate == "tanh" else Function.GELU, x)

    def arange(self, out: View, *bounds: Any, dtype: Any = None, device: Any = None) -> list[Step]:
        _require(out.dtype == torch.int64 and len(bounds) in (1, 2))
        _require(not any(isinstance(bound, View) for bound in bounds))
        return self._map(Function.IOTA, out, bounds[0] if len(bounds) == 2 else 0)

    def repeat_interleave(self, out: View, x: Any, repeats: Any, dim: Any) -> list[Step]:
        _require(isinstance(x, View) and isinstance(repeats, int) and isinstance(dim, int))
        _require(out.is_contiguous and 0 < x.rank <= 4)
        split = dim % x.rank + 1
        sizes = (*x.sizes[:split], repeats, *x.sizes[split:])
        spread = View(x.buffer, x.dtype, sizes, (*x.strides[:split], 0, *x.strides[split:]), x.offset)
        return self._map(Function.COPY, View.dense(out.buffer, out.dtype, sizes), spread)

    def cat(self, out: View, tensors: Any, dim: Any = 0) -> list[Step]:
        _require(isinstance(dim, int) and all(isinstance(part, View) for part in tensors))
        parts = tuple(part for part in tensors if 0 not in part.sizes)
        _floats(out, *parts)
        return [Step(Op.CONCAT, dim % out.rank, out, parts)]

    def index_copy_(self, out: View, cache: Any, dim: Any, index: Any, source: Any) -> list[Step]:
        _floats(cache, source)
        _require(cache.rank == source.rank == 4 and dim in (2, -2) and source.buffer is not cache.buffer)
        _require(isinstance(index, View) and index.dtype == torch.int64 and cache.dtype == source.dtype)
        _require(
            index.sizes == source.sizes[2:3] and all(cache.sizes[d] == source.sizes[d] for d in (0, 1, 3))
        )
        return self._checked(Step(Op.CACHE_WRITE, 0, cache, (source, index), True, fusions=["cache write"]))

    def mean(self, out: View, x: Any, dim: Any, keepdim: bool = False) -> list[Step]:
        _floats(out, x)
        _require(keepdim is True and x.has_dense_rows and dim in (-1, x.rank - 1, [-1], (-1,)))
        return [Step(Op.NORM, Norm.MEAN, out, (x, None, None, Scalar(0)))]

    def layer_norm(
        self, out: View, x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> list[Step]:
        return self._norm(Norm.LAYER, out, x, normalized_shape, (weight, bias), eps)

    def rms_norm(
        self, out: View, x: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> list[Step]:
        epsilon = torch.finfo(torch.float32).eps if eps is None else eps
        return self._norm(Norm.RMS, out, x, normalized_shape, (weight, None), epsilon)

    def _norm(self, norm: Norm, out: View, x: Any, shape: Any, affine: Sequence[Any], eps: Any) -> list[Step]:
        _floats(out, x, *filter(None, affine))
        _require(isinstance(shape, Sequence) and len(shape) == 1)
        steps = [] if x.has_dense_rows else [self._dense_copy(x)]
        x = steps[0].out if steps else x
        inputs = (x, *(view and view.broadcast(x.sizes) for view in affine), _scalar(eps))
        return [*steps, Step(Op.NORM, norm, out, inputs, fusions=[f"{norm.name.lower()} norm"])]

    def scaled_dot_product_attention(
        self,
        out: View,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: Any = 0.0,
        is_causal: Any = False,
        scale: Any = None,
        enable_gqa: Any = False,
    ) -> list[Step]:
        operands = (out, query, key, value)
        _floats(*operands)
        _require(all(x.rank == 4 and x.has_dense_rows and x.dtype == out.dtype for x in operands))
        _require(_constant(dropout_p) == 0 and isinstance(is_causal, bool))
        _require(query.sizes[:3] == out.sizes[:3] and key.sizes[1] == value.sizes[1])
        if attn_mask is not None:
            _require(
                isinstance(attn_mask, View) and attn_mask.dtype in (torch.bool, *FLOATS) and not is_causal
            )
            attn_mask = attn_mask.broadcast((*out.sizes[:3], key.sizes[2]))
        if scale is None:
            _require(isinstance(query.sizes[3], int))
            scale = query.sizes[3] ** -0.5
        key, value = (x.broadcast((out.sizes[0], *x.sizes[1:])) for x in (key, value))
        inputs = (query, key, value, attn_mask, _scalar(scale))
        return [Step(Op.ATTENTION, is_causal, out, inputs, fusions=["attention"])]

    def packed_linear(self, out: View, x: Any, weight: Any, bias: Any, out_features: Any) -> list[Step]:
        _floats(out, x, *filter(None, [bias]))
        _require(isinstance(weight, View) and weight.dtype == torch.int8 and weight.rank == 1)
        _require(weight.is_contiguous and out.is_contiguous and x.rank > 0)
        _require(bias is None or (bias.sizes == out.sizes[-1:] and bias.has_dense_rows))
        rows, k = product(*x.sizes[:-1]), x.sizes[-1]
        steps = [] if x.as_matrix(rows, k) else [self._dense_copy(x)]
        x = steps[0].out if steps else x
        inputs = (x.as_matrix(rows, k), weight, bias, None, None)
        return [*steps, Step(Op.PRODUCT, 0, View.dense(out.buffer, out.dtype, (rows, out.sizes[-1])), inputs)]

    def linear(self, out: View, x: Any, weight: Any, bias: Any = None) -> list[Step]:
        _floats(x, weight)
        _require(
            weight.buffer in self.parameters and weight.rank == 2 and x.dtype == weight.dtype == out.dtype
        )
        layout = (*weight.sizes, *weight.strides, weight.offset)
        _require(all(isinstance(number, int) for number in layout) and 0 not in weight.sizes)
        # As in swap_linear, a language model's head keeps 8 bits.
        is_head = self.scheme == "w4a8" and weight.sizes in self.table_shapes
        packing = Packing(weight.sizes, weight.strides, weight.offset, "w8a8" if is_head else self.scheme)
        try:
            length = packed_size(weight.sizes[0], weight.sizes[1], packing.scheme)
        except RuntimeError:  # too long a K for the scheme
            raise Unsupported from None
        blob = self._packed.setdefault((weight.buffer, packing), Buffer(weight.buffer.node, packing))
        return self.packed_linear(out, x, View.dense(blob, torch.int8, (length,)), bias, weight.sizes[0])

    def matmul(self, out: View, x: Any, weight: Any, /) -> list[Step]:
        return self.addmm(out, None, x, weight)

    mm = matmul

    def addmm(self, out: View, bias: Any, x: Any, weight: Any, /) -> list[Step]:
        _require(isinstance(weight, View) and weight.rank == 2)
        if bias is None or (isinstance(bias, View) and bias.sizes == out.sizes[-1:]):
            return self.linear(out, x, weight.select((1, 0)), bias)
        unbiased = View.dense(Buffer(), out.dtype, out.sizes)
        return self.addmm(unbiased, None, x, weight) + self._map(Function.ADD, out, unbiased, bias)


def concat_copies(step: Step) -> list[Step]:
    copies, start = [], 0
    for part in step.inputs:
        target = step.out.narrow(step.mode, start, part.sizes[step.mode])
        copies.append(Step(Op.MAP, Function.COPY, target, (part, None)))
        start = simplified(start + part.sizes[step.mode])
    return copies
