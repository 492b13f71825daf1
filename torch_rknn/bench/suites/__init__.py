"""One module for each suite, found by name. A module whose name starts with `_` is not a suite.

A suite has `run(options) -> Iterator[Result]`, and may name its parts in `PARTS`. It imports a peer
only where it uses it, and yields `Skipped` for one that is not installed.
"""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import replace

import torch

from torch_rknn.bench import Options, Result, Skipped


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def select(requests: list[str]) -> dict[str, list[str]]:
    """The parts wanted of each suite, from requests such as "linear" and "linear.sweep"."""
    selection: dict[str, list[str]] = {}
    for request in requests or suite_names():
        suite, _, part = request.partition(".")
        if suite not in suite_names():
            raise ValueError(f"unknown suite {suite!r}: expected one of {', '.join(suite_names())}")
        selection.setdefault(suite, [])
        if part:
            parts = getattr(importlib.import_module(f"{__name__}.{suite}"), "PARTS", ())
            if part not in parts:
                raise ValueError(f"suite {suite} has no part {part!r}: it has {', '.join(parts) or 'none'}")
            if suite not in requests:
                selection[suite].append(part)
    return selection


@torch.no_grad()
def run_suite(name: str, parts: list[str], options: Options) -> Iterator[Result]:
    torch.manual_seed(0)
    try:
        yield from importlib.import_module(f"{__name__}.{name}").run(replace(options, parts=parts))
    except ModuleNotFoundError as error:
        yield Skipped(f"the rest of {name}", f"{error.name} is not installed")
