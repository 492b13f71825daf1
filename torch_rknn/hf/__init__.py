"""The plug-ins for transformers, each registered once transformers has loaded the registry it joins.

Importing transformers takes seconds, and has no entry point for quantizers. Waiting for it keeps
`import torch_rknn` quick, and still lets a packed checkpoint load whichever of the two came first.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLUGINS = {
    "transformers.quantizers.auto": "torch_rknn.hf.quantizer",
    "transformers.integrations.moe": "torch_rknn.hf.experts",
}


class _ImportWatcher:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PLUGINS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(_PLUGINS[name])

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_plugins() -> None:
    sys.meta_path.insert(0, _ImportWatcher())
    for registry, plugin in _PLUGINS.items():
        if registry in sys.modules:
            importlib.import_module(plugin)
