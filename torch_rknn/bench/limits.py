"""The hardware's limits, as contenders: bare loops of the active kernel set (csrc/probe)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy
import torch

from torch_rknn.bench.machine import largest_cache_bytes


@dataclass(frozen=True)
class Limit:
    name: str
    call: Callable[[], object]
    amount: int  # bytes or operations in a call
    unit: str


def uncached_bytes() -> int:
    """Data this large, read in a cycle, comes from DRAM whatever the cache's replacement policy."""
    return max(64 << 20, 4 * largest_cache_bytes())


@cache
def dram_limit() -> Limit:
    buffer = torch.from_numpy(numpy.ones(uncached_bytes(), numpy.int8))  # numpy asks for huge pages
    return Limit("DRAM limit", lambda: torch.ops.rknn_probe.read(buffer), buffer.numel(), "GB/s")


@cache
def arithmetic_limit(floats: bool) -> Limit:
    count = 1 << 28
    name = "fp32 limit" if floats else "int8 limit"
    return Limit(name, lambda: torch.ops.rknn_probe.multiply(count, floats), 2 * count, "GOPS")
