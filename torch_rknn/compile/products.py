"""Folds what follows a product into its epilogue, and drops unread rows, and merges shared inputs."""

from collections import defaultdict
from dataclasses import replace

from torch_rknn.compile.patterns import Flow
from torch_rknn.compile.steps import (
    ACTIVATIONS,
    ENDS_IN_RELU,
    FLOATS,
    FOLLOWS_PREVIOUS,
    JOINS_NEXT,
    Function,
    Norm,
    Op,
    Step,
)
from torch_rknn.compile.views import Buffer, View, simplified


def _with_epilogue(product: Step, root: Step, other: object) -> Step | None:
    """`product`, followed by `root`'s function with `other`. The epilogue's stages have a fixed order."""
    x, weight, bias, gate, residual = product.inputs
    mode = product.mode
    is_float = isinstance(other, View) and other.dtype in FLOATS
    matrix = other.as_matrix(*product.out.sizes) if isinstance(other, View) and is_float else None
    if root.mode == Function.RELU:
        mode, fusion = mode | ENDS_IN_RELU, "activation"
    elif residual or mode & ENDS_IN_RELU:
        return None
    elif root.mode in ACTIVATIONS and not (mode or gate):
        mode, fusion = ACTIVATIONS[root.mode], "activation"
    elif root.mode == Function.MUL and matrix and not gate:
        gate, fusion = matrix, "gate"
    elif root.mode == Function.ADD and matrix and not (bias or mode or gate) and _is_bias(matrix):
        bias, fusion = matrix.select([1]), "bias"
    elif root.mode == Function.ADD and matrix:
        residual, fusion = matrix, "residual"
    else:
        return None
    out = replace(product.out, buffer=root.out.buffer, dtype=root.out.dtype)
    fusions = [*product.fusions, *root.fusions, fusion]
    return replace(product, mode=mode, out=out, inputs=(x, weight, bias, gate, residual), fusions=fusions)


def _is_bias(matrix: View) -> bool:
    """With one row, a residual looks like a bias too; only the bias had fewer dimensions in the graph."""
    node = matrix.buffer.node
    return matrix.strides[0] == 0 and node is not None and node.meta["example_value"].dim() == 1


def fold_epilogues(flow: Flow) -> Flow:
    steps = list(flow.steps)
    for index, root in enumerate(steps):
        if root.op != Op.MAP or root.in_place or not root.out.is_contiguous:
            continue
        for view, other in (root.inputs, root.inputs[::-1]):
            product = flow.writer(view, root)
            if not product or product.op != Op.PRODUCT or not flow.is_read_once(product):
                continue
            if view.is_reshape_of(product.out) and (folded := _with_epilogue(product, root, other)):
                steps[index] = flow.writers[root.out.buffer] = folded
                break
    return Flow(steps, flow.escaping)


def narrow_rows(flow: Flow) -> Flow:
    """Computes only the row that is read, of the products and norms that end a prompt's last layer."""
    reads: dict[Buffer, list[View]] = defaultdict(list)
    for step in reversed(flow.steps):
        out, views = step.out, reads[step.out.buffer]
        is_local = not step.in_place and out.buffer not in flow.escaping and out.is_contiguous
        if is_local and (step.op == Op.PRODUCT or (step.op == Op.NORM and step.mode != Norm.MEAN)):
            _narrow_to_last_row(step, views)
        for view in (*step.reads(), *([out] if step.in_place else [])):
            reads[view.buffer].append(view)
    return flow


def _last_row(view: View) -> View:
    """With the rank that it had."""
    for dim in range(view.rank - 1):
        view = view.narrow(dim, simplified(view.sizes[dim] - 1), 1)
    return view


def _narrow_to_last_row(step: Step, reads: list[View]) -> None:
    row = _last_row(step.out)
    if row == step.out or not all(view.is_reshape_of(row) for view in reads):
        return
    step.whole, step.out = step.out, row
    step.inputs = tuple(_last_row(x) if isinstance(x, View) else x for x in step.inputs)
    step.fusions.append("last row only")


def merge_products(flow: Flow) -> list[Step]:
    """Moves each product up to the first one with the same input, if all that it reads is ready there."""
    groups: list[list[Step]] = []
    group_of_input: dict[tuple[View, int], int] = {}
    written_in: dict[Buffer, int] = {}
    for step in flow.steps:
        index = len(groups)
        if step.op == Op.PRODUCT:
            key = (step.inputs[0], step.epoch)
            first = group_of_input.get(key, index)
            late = [view for view in step.reads() if written_in.get(view.buffer, -1) >= first]
            if first < index and all(_lines_up(view, groups[first][-1], step) for view in late):
                index = first
                groups[index][-1].mode |= JOINS_NEXT
                step.mode |= FOLLOWS_PREVIOUS if late else 0
                step.fusions.append("merged product")
            group_of_input[key] = index
        if index == len(groups):
            groups.append([])
        groups[index].append(step)
        written_in[step.out.buffer] = index
    return [step for group in groups for step in group]


def _lines_up(view: View, previous: Step, step: Step) -> bool:
    return view == previous.out and view.sizes == step.out.sizes
