"""Finds norms, rotary embeddings, GELU and repeated heads among a replay's steps, by data flow alone.

A rule rewrites only the pattern's last step. The others stay for as long as something else reads them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from torch_rknn.compile.steps import FLOATS, Function, Norm, Op, Step
from torch_rknn.compile.views import Buffer, Scalar, View, product


class Flow:
    """Who writes and who reads each buffer of a replay."""

    def __init__(self, steps: list[Step], escaping: Collection[Buffer]) -> None:
        """Drops the steps whose results nobody reads."""
        self.escaping = escaping
        self.steps: list[Step] = []
        self.readers: Counter[Buffer] = Counter()
        for step in reversed(steps):
            if step.in_place or step.out.buffer in escaping or self.readers[step.out.buffer]:
                self.steps.append(step)
                self.readers.update(view.buffer for view in step.reads())
                self.readers[step.out.buffer] += step.in_place
        self.steps.reverse()
        self.writers = {step.out.buffer: step for step in self.steps if not step.in_place}

    def writer(self, view: Any, reader: Step) -> Step | None:
        """The step whose result `view` shows, if running it in `reader`'s place would give the same."""
        step = self.writers.get(view.buffer) if isinstance(view, View) else None
        return step if step and step.epoch == reader.epoch else None

    def is_read_once(self, step: Step) -> bool:
        return self.readers[step.out.buffer] == 1 and step.out.buffer not in self.escaping


class _Match:
    """Looks back from `root`. Each method yields the ways in which its view fits, often none."""

    def __init__(self, flow: Flow, root: Step) -> None:
        self.flow, self.root = flow, root

    def step(self, view: Any, op: Op, mode: int) -> Iterator[Step]:
        step = self.flow.writer(view, self.root)
        if step and (step.op, step.mode, step.out) == (op, mode, view):
            yield step

    def map(self, view: Any, function: int) -> Iterator[tuple[Any, Any]]:
        for step in self.step(view, Op.MAP, function):
            a, b = step.inputs
            yield a, b
            if function in (Function.ADD, Function.MUL):
                yield b, a

    def with_constant(self, view: Any, function: int, constant: float) -> Iterator[Any]:
        for a, b in self.map(view, function):
            if _is_constant(b, constant):
                yield a

    def before_widening(self, view: Any) -> Any:
        for source, _ in self.map(view, Function.COPY):
            if isinstance(source, View) and source.dtype in FLOATS and view.dtype == torch.float32:
                return source
        return view

    def factors(self, view: Any, depth: int = 2) -> list[Any]:
        for a, b in self.map(view, Function.MUL) if depth else ():
            return self.factors(a, depth - 1) + self.factors(b, depth - 1)
        return [view]


def _is_constant(operand: Any, constant: float) -> bool:
    value = operand.constant() if isinstance(operand, Scalar) else None
    return isinstance(value, int | float) and math.isclose(value, constant, rel_tol=1e-7)


def _rewrite(step: Step, op: Op, mode: int, inputs: tuple[Any, ...], fusions: list[str]) -> bool:
    step.op, step.mode, step.inputs, step.fusions = op, mode, inputs, fusions
    return True


def _mean_of(match: _Match, view: Any) -> Iterator[View]:
    for mean in match.step(view, Op.NORM, Norm.MEAN):
        yield mean.inputs[0]


def _column(view: Any) -> View | None:
    """The one value of each row, if `view` repeats it along the row."""
    return view.narrow(-1, 0, 1) if isinstance(view, View) and view.rank and view.strides[-1] == 0 else None


def _norm(match: _Match, root: Step) -> bool:
    """x * rsqrt(mean(x ** 2) + epsilon), where x may be y - mean(y)."""
    found = (
        (match.before_widening(x), match.before_widening(squared), epsilon)
        for x, scale in match.map(root.out, Function.MUL)
        for total, _ in match.map(_column(scale), Function.RSQRT)
        for variance, epsilon in match.map(total, Function.ADD)
        for squares in _mean_of(match, variance)
        for squared in [a for a, _ in match.map(squares, Function.SQUARE)]
        + [a for a, b in match.map(squares, Function.MUL) if a == b]
    )
    for x, squared, epsilon in found:
        if x != squared or not isinstance(epsilon, Scalar) or x.dtype not in FLOATS:
            continue
        for y, mean in match.map(x, Function.SUB):
            if y in _mean_of(match, _column(mean)):
                inputs = (match.before_widening(y), None, None, epsilon)
                return _rewrite(root, Op.NORM, Norm.LAYER, inputs, ["layer norm"])
        return _rewrite(root, Op.NORM, Norm.RMS, (x, None, None, epsilon), ["rms norm"])
    return False


def _norm_tail(match: _Match, root: Step) -> bool:
    """A norm followed by a cast, its weight or its bias."""
    if root.op != Op.MAP or root.mode not in (Function.COPY, Function.MUL, Function.ADD):
        return False
    for normed, other in match.map(root.out, root.mode):
        for norm in (step for mode in (Norm.RMS, Norm.LAYER) for step in match.step(normed, Op.NORM, mode)):
            x, weight, bias, epsilon = norm.inputs
            is_row = isinstance(other, View) and other.has_dense_rows and not any(other.strides[:-1])
            if not match.flow.is_read_once(norm) or not root.out.has_dense_rows:
                continue
            if root.mode == Function.MUL and is_row and weight is None and bias is None:
                weight = other
            elif root.mode == Function.ADD and is_row and bias is None:
                bias = other
            elif root.mode != Function.COPY:
                continue
            return _rewrite(root, Op.NORM, norm.mode, (x, weight, bias, epsilon), norm.fusions)
    return False


def _rotary(match: _Match, root: Step) -> bool:
    """x * cos + cat(-x[..., half:], x[..., :half]) * sin"""
    found = (
        (x, cos, sin, concat.inputs)
        for straight, turned in match.map(root.out, Function.ADD)
        for x, cos in match.map(straight, Function.MUL)
        for swapped, sin in match.map(turned, Function.MUL)
        for concat in match.step(swapped, Op.CONCAT, root.out.rank - 1)
        if len(concat.inputs) == 2 and all(isinstance(view, View) for view in (x, cos, sin))
    )
    for x, cos, sin, (negated, low) in found:
        half = low.sizes[-1]
        if product(2, half) != x.sizes[-1] or low != x.narrow(-1, 0, half):
            continue
        if any(high == x.narrow(-1, half, half) for high, _ in match.map(negated, Function.NEG)):
            return _rewrite(root, Op.ROTARY, 0, (x, cos, sin), ["rotary"])
    return False


def _gelu_tanh(match: _Match, root: Step) -> bool:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"""
    factors = match.factors(root.out) if root.is_map(Function.MUL) else []
    if len(factors) != 3:
        return False
    found = (
        x
        for factor in factors
        for tanh, one in match.map(factor, Function.ADD)
        for scaled, _ in match.map(tanh, Function.TANH)
        if _is_constant(one, 1) and any(_is_constant(half, 0.5) for half in factors)
        for inner in match.with_constant(scaled, Function.MUL, math.sqrt(2 / math.pi))
        for x, term in match.map(inner, Function.ADD)
        for cube in match.with_constant(term, Function.MUL, 0.044715)
        if x in factors and (x, None) in match.map(cube, Function.CUBE)
    )
    return any(_rewrite(root, Op.MAP, Function.GELU_TANH, (x, None), ["gelu"]) for x in found)


def _unrepeated(match: _Match, view: View) -> View:
    """The heads of which `view` repeats each in turn, by a copy or by a stride of zero."""
    copy = match.flow.writer(view, match.root)
    if copy and copy.is_map(Function.COPY) and copy.out.rank == 5 and view.is_reshape_of(copy.out):
        source = copy.inputs[0]
        heads = source.select((0, 1, 3, 4))
        repeated = replace(heads, sizes=(heads.sizes[0], product(*source.sizes[1:3]), *heads.sizes[2:]))
        fits = repeated.sizes == view.sizes and heads.dtype == view.dtype and heads.has_dense_rows
        if source.strides[2] == 0 and fits:
            return heads
    return view.narrow(1, 0, 1) if view.strides[1] == 0 else view


def _grouped_attention(match: _Match, root: Step) -> bool:
    if root.op != Op.ATTENTION:
        return False
    query, *repeated, mask, scale = root.inputs
    key, value = (_unrepeated(match, view) for view in repeated)
    if key.sizes[1] != value.sizes[1] or key.sizes[1] == query.sizes[1]:
        return False
    inputs = (query, key, value, mask, scale)
    return _rewrite(root, Op.ATTENTION, root.mode, inputs, ["attention", "grouped heads"])


def _norm_of_copy(match: _Match, root: Step) -> bool:
    for source, _ in match.map(root.inputs[0], Function.COPY) if root.op == Op.NORM else ():
        if source.dtype == root.inputs[0].dtype and source.has_dense_rows:
            return _rewrite(root, Op.NORM, root.mode, (source, *root.inputs[1:]), root.fusions)
    return False


def _straighten(flow: Flow) -> None:
    """A sum inherits the layout of a transposed term, and hands it on down a whole residual stream. Where
    only elementwise steps see it, it is stored by rows instead."""
    users: dict[Buffer, list[Step]] = defaultdict(list)
    for step in flow.steps:
        for buffer in {view.buffer for view in (step.out, *step.reads())}:
            users[buffer].append(step)
    for buffer, writer in flow.writers.items():
        old = writer.out
        if old.has_dense_rows or buffer in flow.escaping:
            continue
        views = (view for step in users[buffer] for view in (step.out, *step.reads()))
        if all(step.op == Op.MAP for step in users[buffer]) and all(
            v == old for v in views if v.buffer is buffer
        ):
            new = View.dense(buffer, old.dtype, old.sizes)
            for step in users[buffer]:
                step.out, *inputs = (new if view == old else view for view in (step.out, *step.inputs))
                step.inputs = tuple(inputs)


_RULES = (_norm, _norm_of_copy, _norm_tail, _rotary, _gelu_tanh, _grouped_attention)


def fuse_patterns(flow: Flow) -> Flow:
    _straighten(flow)
    for step in flow.steps:
        if not step.in_place and step.out.dtype in FLOATS and step.out.rank:
            match = _Match(flow, step)
            any(rule(match, step) for rule in _RULES)
    return Flow(flow.steps, flow.escaping)
