"""The benchmarks behind `make bench` and `torch-rknn bench`.

A suite is a module of `torch_rknn.bench.suites` whose `run(options)` yields results.
"""

from torch_rknn.bench.options import Options
from torch_rknn.bench.results import Comparison, Figure, Result, Skipped
from torch_rknn.bench.timing import race, seconds_taken

__all__ = ["Comparison", "Figure", "Options", "Result", "Skipped", "race", "seconds_taken"]
