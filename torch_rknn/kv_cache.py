"""The token loop's cache: one tensor for all layers, so that a graph has one dynamic size and can grow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer


class _Block(NamedTuple):
    """Keys or values of one layer. Their [1, heads, capacity, width] lie in these rows of the memory."""

    first_row: int
    heads: int
    width: int

    def of(self, memory: Tensor) -> Tensor:
        rows = memory[self.first_row : self.first_row + self.heads * self.width]
        return rows.view(1, self.heads, memory.shape[1], self.width)


class _Layer(StaticLayer):
    """Keeps every position, even under a sliding window: there the mask hides the old ones."""

    is_initialized = True

    def __init__(self, cache: "GrowingCache", keys: _Block, values: _Block) -> None:
        self._cache, self._keys, self._values = cache, keys, values

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        positions = torch.arange(key_states.shape[2]) + self._cache.filled
        keys, values = self._keys.of(self._cache.memory), self._values.of(self._cache.memory)
        return keys.index_copy_(2, positions, key_states), values.index_copy_(2, positions, value_states)

    def get_seq_length(self) -> Any:
        return self._cache.filled

    def get_max_length(self) -> int:
        return self._cache.memory.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0


class GrowingCache(Cache):
    """For one sequence. The model writes from position `filled` on, which the caller sets."""

    def __init__(self, like: Cache) -> None:
        """`like` is a cache that the model has filled, and that `can_replace` accepts."""
        self._blocks: list[_Block] = []
        rows = 0
        for tensor in _tensors_of(like):
            self._blocks.append(_Block(rows, tensor.shape[1], tensor.shape[3]))
            rows += tensor.shape[1] * tensor.shape[3]
        self.memory = torch.zeros(rows, 0, dtype=tensor.dtype)
        self.filled = torch.tensor(0)
        pairs = zip(self._blocks[::2], self._blocks[1::2], strict=True)
        super().__init__(layers=[_Layer(self, keys, values) for keys, values in pairs])

    @staticmethod
    def can_replace(cache: Any) -> bool:
        layers = getattr(cache, "layers", [])
        plain = (type(x) in (DynamicLayer, DynamicSlidingWindowLayer) and x.is_initialized for x in layers)
        return all(plain) and len({tensor.dtype for tensor in _tensors_of(cache)} if layers else ()) == 1

    def reserve(self, length: int) -> bool:
        """Makes room for `length` positions. Returns whether the memory moved."""
        old, capacity = self.memory, self.memory.shape[1]
        if length <= capacity:
            return False
        self.memory = old.new_zeros(old.shape[0], max(length + 256, capacity * 3 // 2))
        for block in self._blocks:
            block.of(self.memory)[:, :, :capacity] = block.of(old)
        torch._dynamo.maybe_mark_dynamic(self.memory, 1)
        return True


def _tensors_of(cache: Any) -> Sequence[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
