"""Static estimates of the Arm kernels: llvm-mca on their compiled inner loops. It knows no caches."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch_rknn.bench import Figure, Options, Result, Skipped
from torch_rknn.bench.static_loops import MCA, OBJDUMP, Loop, inner_loops

_BUILD = Path(__file__).parents[3] / "csrc" / "build.py"
_MULTIPLY = r"sdot|fmla|smlal|smull"
_ROWS = 128  # that share the cost of building a panel
# 128-bit multiplies that each model starts in a cycle. The Neoverse N1 is the Cortex-A76's sibling.
_PEAKS = {"neoverse-n1": 2, "cortex-a55": 1}


@dataclass(frozen=True)
class _Kernel:
    name: str
    function: str  # a pattern; of several row counts, the most is taken
    weight_bytes: float = 0  # for each multiply instruction, where one row streams them
    builder: str = ""  # of its panel, where there are many rows
    targets: tuple[float | None, float | None] = (None, None)


_DOT_PANEL, _FLOAT_PANEL = "lane_tile<PanelSource<SdotMath>", "lane_tile<PanelSource<FloatMath>"
_KERNELS = {
    "kNeonDot": [
        _Kernel("w8a8", _DOT_PANEL, builder="panel_from_channels<SdotMath", targets=(90, 70)),
        _Kernel("w4a8", _DOT_PANEL, builder="panel_from_stepped<SdotMath", targets=(80, None)),
        _Kernel("fp16", _FLOAT_PANEL, builder="panel_from_channels<FloatMath, Half", targets=(85, None)),
        _Kernel("w8a8", "dot_tile<SdotMath, signed char, 1,", 16, targets=(6, None)),
        _Kernel("w4a8", "lane_tile<SdotStepped, 1,", 8.5, targets=(6, None)),
        _Kernel("fp16", "dot_tile<FloatMath, Half, 1,", 8, targets=(3.2, None)),
        _Kernel("w8a16", "dot_tile<SdotMath, signed char, 2,", 8),  # a row is two int8 digits
        _Kernel("w4a16", "lane_tile<SdotStepped, 2,", 4.25),
    ],
    "kNeon": [
        _Kernel("w8a8 without SDOT", "dot_tile<LongMath, signed char, 1,", 8),
        _Kernel("w4a8 without SDOT", "lane_tile<LongStepped, 1,", 4.25),
    ],
}


def run(options: Options) -> Iterator[Result]:
    if not (_BUILD.exists() and shutil.which(MCA) and shutil.which(OBJDUMP)):
        yield Skipped("Arm estimates", "they need the sources, llvm-19 and g++-aarch64-linux-gnu")
        return
    for isa, kernels in _KERNELS.items():
        build = [sys.executable, str(_BUILD), f"csrc/cpu/kernels.isa.cpp.{isa}.o", "--arch", "aarch64"]
        loops = inner_loops(Path(subprocess.check_output(build, text=True).strip()))
        for kernel in kernels:
            yield from _estimates(kernel, loops)


def _busiest(loops: dict[str, list[Loop]], function: str, work: str) -> Loop:
    found = [loop for name, inner in loops.items() if re.match(function, name) for loop in inner]
    # Of equals, the shortest is the one for the usual tiles.
    return max(found, key=lambda loop: (loop.count(work), -len(loop.instructions)))


def _estimates(kernel: _Kernel, loops: dict[str, list[Loop]]) -> Iterator[Figure]:
    loop = _busiest(loops, kernel.function, _MULTIPLY)
    for (cpu, peak), target in zip(_PEAKS.items(), kernel.targets, strict=True):
        cycles = loop.cycles(cpu) / loop.count(_MULTIPLY)
        label = f"static estimate, {cpu}, {kernel.name}"
        if not kernel.builder:
            yield Figure(f"{label}, 1 row", kernel.weight_bytes / cycles, "weight bytes a cycle", target)
            continue
        # Each vector that the builder stores is multiplied once for each row.
        builder = _busiest(loops, kernel.builder, r"st\w+\s+q")
        vectors = builder.count(r"stu?r\s+q") + 2 * builder.count(r"stp\s+q")
        cycles += builder.cycles(cpu) / vectors / _ROWS
        yield Figure(f"{label}, {_ROWS} rows", 100 / (cycles * peak), "% of peak", target)
    yield Figure(f"spills, {kernel.name}, {_ROWS if kernel.builder else 1} rows", loop.spills, at_most=0)
