"""Where a packed weight lives: in NPU memory if an NPU reads it in place, and otherwise on huge pages.

Decoding streams every weight for each token, which is a sixth slower from small pages on a Zen 4. Most
weights are smaller than a huge page, so they lie side by side in slabs.
"""

import ctypes
import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from torch_rknn import npu

_SLAB_BYTES = 256 << 20  # of address space: a page costs memory once it is written
_MIN_BYTES = 16 * mmap.PAGESIZE  # rounding up to a page then wastes under 7%


def place(blob: Tensor) -> Tensor:
    """A packed weight, or a stack of them, where the engines read it fastest. Do not write to the result."""
    if blob.is_meta:
        return blob
    if blob.dim() == 1:  # a stack is one tensor, so it stays in ordinary memory and in the neutral tiling
        blob = npu.place(blob)
        if not npu.is_neutral(blob):
            return blob
    if blob.numel() < _MIN_BYTES or blob.data_ptr() in _slabs.starts:
        return blob
    return _slabs.allocate(blob.numel()).view(blob.shape).copy_(blob)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """On huge pages, for other memory that each token streams."""
    return _slabs.allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


class _Slabs:
    """No address is used twice. A dead weight gives its pages back, and a slab goes with its last weight."""

    def __init__(self) -> None:
        self.starts: set[int] = set()
        self._lock = threading.Lock()
        self._newest: mmap.mmap | None = None
        self._used = 0

    def allocate(self, size: int) -> Tensor:
        length = size + -size % mmap.PAGESIZE
        with self._lock:
            if self._newest is None or self._used + length > len(self._newest):
                self._newest, self._used = mmap.mmap(-1, max(length, _SLAB_BYTES), mmap.MAP_PRIVATE), 0
                with suppress(OSError):  # a kernel without huge pages
                    self._newest.madvise(mmap.MADV_HUGEPAGE)
            slab, offset = self._newest, self._used
            self._used += length
        memory = (ctypes.c_int8 * size).from_buffer(slab, offset)
        start = ctypes.addressof(memory)
        self.starts.add(start)
        weakref.finalize(memory, self._release, start, slab, offset, length).atexit = False
        return torch.frombuffer(memory, dtype=torch.int8)

    def _release(self, start: int, slab: mmap.mmap, offset: int, length: int) -> None:
        self.starts.remove(start)
        with suppress(OSError):
            slab.madvise(mmap.MADV_NOHUGEPAGE, offset, length)  # or the kernel fills the hole again
        slab.madvise(mmap.MADV_DONTNEED, offset, length)


_slabs = _Slabs()
