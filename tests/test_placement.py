import copy
import ctypes
import mmap

import pytest
import torch

from torch_rknn import Linear
from torch_rknn.packing import pack_weight
from torch_rknn.placement import place

pytestmark = pytest.mark.cpu_only


def test_a_placed_weight_keeps_its_bytes_and_is_not_copied_again():
    blob = pack_weight(torch.randn(300, 500), "w8a8")
    for source in (blob, torch.stack([blob, blob])):
        placed = place(source)
        assert torch.equal(placed, source) and placed.data_ptr() % mmap.PAGESIZE == 0
        assert place(placed) is placed


def test_a_dead_weight_gives_back_its_pages_and_no_others():
    layer, x = Linear(500, 300), torch.randn(2, 500)
    before, dead, after = (copy.deepcopy(layer) for _ in range(3))
    view, start, size = dead.packed[64:], dead.packed.data_ptr(), dead.packed.numel()
    del dead
    assert torch.equal(view, layer.packed[64:])
    del view
    assert ctypes.string_at(start, size) == bytes(size)  # a neighbour keeps the slab mapped
    assert torch.equal(before(x), layer(x)) and torch.equal(after(x), layer(x))
