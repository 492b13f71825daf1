"""One module for each suite, found by name. A module whose name starts with `_` is not a suite.

A suite has `run(options) -> Iterator[Result]`, and may name its parts in `PARTS`. It imports a peer
only where it uses it, and yields `Skipped` for one that is not installed. One that sets
`ON_EACH_ENGINE = True` is run on the CPU and then on the NPU.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType

import torch

import torch_rknn.npu  # by its full name: importing the suite `npu` rebinds the short one here
from torch_rknn.bench import Options, Result, Skipped


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def _module(suite: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{suite}")


def select(requests: list[str]) -> dict[str, list[str]]:
    """The parts wanted of each suite, from requests such as "linear" and "linear.sweep"."""
    selection: dict[str, list[str]] = {}
    for request in requests or suite_names():
        suite, _, part = request.partition(".")
        if suite not in suite_names():
            raise ValueError(f"unknown suite {suite!r}: expected one of {', '.join(suite_names())}")
        selection.setdefault(suite, [])
        if part:
            parts = getattr(_module(suite), "PARTS", ())
            if part not in parts:
                raise ValueError(f"suite {suite} has no part {part!r}: it has {', '.join(parts) or 'none'}")
            if suite not in requests:
                selection[suite].append(part)
    return selection


def engines_for(name: str, requested: list[str]) -> list[str]:
    """The engines to run a suite on, or [""] if it chooses its own."""
    if not getattr(_module(name), "ON_EACH_ENGINE", False):
        return [""]
    if requested:
        return requested
    device = torch_rknn.npu.settings().device
    return [device] if device != "auto" else ["cpu", "npu"] if torch_rknn.npu.diagnose().cores else ["cpu"]


@torch.no_grad()
def run_suite(name: str, options: Options, engine: str) -> Iterator[Result]:
    torch.manual_seed(0)
    try:
        with torch_rknn.npu.using(device=engine or None):
            yield from _module(name).run(options)
    except ModuleNotFoundError as error:
        yield Skipped(f"the rest of {name}", f"{error.name} is not installed")
