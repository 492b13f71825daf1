"""The packed forms of float parameters: made at first use, shared by all graphs, redone when stale."""

import threading
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_rknn.packing import pack_weight
from torch_rknn.placement import place

_SAMPLES = 8
_BITS = {2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Packing:
    """Which [n, k] window of a parameter is packed, and how."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    scheme: str

    def of(self, parameter: Tensor) -> Tensor:
        entry = _entries.get(id(parameter))
        if entry and entry.is_current(parameter) and (blob := entry.blobs.get(self)) is not None:
            return blob
        with _lock:
            entry = _entries.get(id(parameter))
            if not entry or not entry.is_current(parameter):
                entry = _entries[id(parameter)] = _Entry(parameter)
            if self not in entry.blobs:
                start = parameter.storage_offset() + self.offset
                window = parameter.data.as_strided(self.sizes, self.strides, start)
                entry.blobs[self] = place(pack_weight(window, self.scheme))
            return entry.blobs[self]


class _Entry:
    """A write through `.data` leaves the version alone, so a few elements are compared as well."""

    def __init__(self, parameter: Tensor) -> None:
        entries, key = _entries, id(parameter)
        self.blobs: dict[Packing, Tensor] = {}
        self._owner = weakref.ref(parameter, lambda _: entries.pop(key, None))
        self._has_version = not parameter.is_inference()
        last = sum((size - 1) * step for size, step in zip(parameter.shape, parameter.stride(), strict=True))
        count = min(_SAMPLES, last + 1)
        # This view also keeps the storage alive, so that no other can take its address.
        samples = parameter.data.as_strided((count,), (last // max(count - 1, 1),))
        self._samples = samples.view(_BITS[parameter.element_size()])
        self._stamp = self._stamp_of(parameter)

    def _stamp_of(self, parameter: Tensor) -> tuple[int, int, list[int]]:
        return self._has_version and parameter._version, parameter.data_ptr(), self._samples.tolist()

    def is_current(self, parameter: Tensor) -> bool:
        return self._stamp == self._stamp_of(parameter)


_entries: dict[int, _Entry] = {}
_lock = threading.Lock()


def refresh() -> None:
    """Has every float weight packed again at its next use. Only a partial write through `.data` needs it."""
    with _lock:
        _entries.clear()
