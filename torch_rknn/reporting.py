"""What a model has packed, what it has left in float, and why."""

import itertools
import math
import re
from dataclasses import dataclass

from torch import nn

from torch_rknn.layers.module import PackedModule
from torch_rknn.survey import Weight, survey


@dataclass(frozen=True)
class Entry:
    """One weight. A shared one appears once, under all its names."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    scheme: str | None  # None if it is not packed
    reason: str | None  # why it is not
    float_bytes: int
    bytes: int


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]
    bytes: int  # of all the model's parameters and buffers

    @property
    def packed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is None]

    @property
    def left(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is not None]

    @property
    def float_bytes(self) -> int:
        """The model's size with nothing packed."""
        return self.bytes + sum(entry.float_bytes - entry.bytes for entry in self.entries)

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[Entry]] = {}
        for entry in self.entries:
            name = " = ".join(re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight") for name in entry.names)
            groups.setdefault(
                (name, f"left: {entry.reason}" if entry.reason else str(entry.scheme)), []
            ).append(entry)
        rows = [("Weight", "Count", "Float", "Now", "Scheme")]
        for (name, state), entries in groups.items():
            before, after = sum(e.float_bytes for e in entries), sum(e.bytes for e in entries)
            rows.append((name, str(len(entries)), _size(before), _size(after), state))
        summary = f"{len(self.packed)} packed, {len(self.left)} left"
        rows.append(("Whole model", "", _size(self.float_bytes), _size(self.bytes), summary))
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{row[0]:{width}}  {row[1]:>5}  {row[2]:>9}  {row[3]:>9}  {row[4]}" for row in rows)


def _size(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 1000 or unit == "GB":
            break
    return f"{size:.1f} {unit}"


def note_reason(weight: Weight, reason: str) -> None:
    """The reason is kept on the module, so that any parent's report has it."""
    _, module, attribute = weight.holders[0]
    module.__dict__["_left_float"] = module.__dict__.get("_left_float", {}) | {attribute: reason}


def _entry(weight: Weight) -> Entry:
    _, module, attribute = weight.holders[0]
    names, shape = tuple(holder.key for holder in weight.holders), weight.form.shape
    size = math.prod(shape) * weight.form.dtype.itemsize
    if weight.is_packed and isinstance(module, PackedModule):
        return Entry(names, shape, module.scheme_of(attribute), None, size, weight.parameter.nbytes)
    reason = weight.obstacle or module.__dict__.get("_left_float", {}).get(attribute, "not swapped")
    return Entry(names, shape, None, reason, size, size)


def report(model: nn.Module) -> Report:
    """The state of every Linear-like, expert and embedding weight in `model`. Print it for a table."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    size = sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))
    return Report(tuple(_entry(weight) for weight in survey(model)), size)
