"""Reads single weights of a float checkpoint again, for packing them a second time with calibration."""

import copy
from collections import defaultdict
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict


class CheckpointReader:
    """Applies the loader's own renamings and conversions. Files are mapped, so reading allocates nothing."""

    def __init__(self, model: Any, files: list[str], conversions: list[Any]) -> None:
        self._model = model
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._converters = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        self._sources: dict[str, list[tuple[str, str | None, Tensor]]] = defaultdict(list)
        self._first_target: dict[str, str] = {}

        tensors = {key: tensor for file in files for key, tensor in _map_file(file).items()}
        known, prefix = dict(model.named_parameters(remove_duplicate=False)), model.base_model_prefix
        for key in sorted(tensors, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, prefix, known)
            if target not in known and key in known:
                target, pattern = key, None
            self._sources[target].append((key, pattern, tensors[key]))
            self._first_target[target] = target
            # A converter that splits a tensor is filed under the first of its results.
            siblings = self._converters[pattern].target_patterns if pattern else []
            for sibling in siblings[1:]:
                self._first_target[target.replace(siblings[0], sibling)] = target

    def __contains__(self, key: str) -> bool:
        return key in self._first_target

    def __getitem__(self, key: str) -> Tensor:
        target = self._first_target[key]
        sources = self._sources[target]
        _, pattern, tensor = sources[0]
        if pattern is None:
            return tensor
        converter: Any = copy.deepcopy(self._converters[pattern])
        for source, pattern, tensor in sources:
            converter.add_tensor(target, source, pattern, tensor)
        value = converter.convert(target, model=self._model, config=self._model.config)[key]
        return value[0] if isinstance(value, list) else value


def _map_file(file: str) -> dict[str, Tensor]:
    if not file.endswith(".safetensors"):
        return load_state_dict(file)
    with safe_open(file, "pt") as handle:
        return {key: handle.get_slice(key)[...] for key in handle.keys()}  # noqa: SIM118  (not a dict)
