"""The token loop's cache: a static one that grows, and that the model sees only through tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from torch_rknn import placement

_SPARE_POSITIONS = 256


class _Layer(StaticLayer):
    """Keeps every position, even under a sliding window: there the mask hides the old ones."""

    is_initialized = True
    keys: Tensor
    values: Tensor

    def __init__(self, filled: Tensor, keys: Tensor, values: Tensor) -> None:
        self._filled, self.keys, self.values = filled, keys, values

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        positions = torch.arange(key_states.shape[2]) + self._filled
        keys = self.keys.index_copy_(2, positions, key_states)
        return keys, self.values.index_copy_(2, positions, value_states)

    def get_seq_length(self) -> Any:
        return self._filled

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0


def cache_over(filled: Tensor, tensors: Sequence[Tensor]) -> Cache:
    """A cache on a `Memory`'s tensors, which the model writes from position `filled` on."""
    return Cache(layers=[_Layer(filled, *pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)])


class Memory:
    """Each layer's keys and values for one sequence, as [1, heads, capacity, width]."""

    def __init__(self, like: Any) -> None:
        """`like` is a cache that the model has filled, and that `can_replace` accepts."""
        self.tensors = [tensor[:, :, :0] for layer in like.layers for tensor in (layer.keys, layer.values)]
        self.capacity = 0

    @staticmethod
    def can_replace(cache: Any) -> bool:
        layers = getattr(cache, "layers", [])
        plain = (type(x) in (DynamicLayer, DynamicSlidingWindowLayer) and x.is_initialized for x in layers)
        return bool(layers) and all(plain)

    def reserve(self, length: int) -> None:
        if length <= self.capacity:
            return
        capacity = max(length + _SPARE_POSITIONS, self.capacity * 3 // 2)
        for index, old in enumerate(self.tensors):  # one at a time, so that growing needs little more memory
            self.tensors[index] = placement.zeros((*old.shape[:2], capacity, old.shape[3]), old.dtype)
            self.tensors[index][:, :, : self.capacity] = old
        self.capacity = capacity
