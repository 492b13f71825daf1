"""The NPU engine: where weights live, its settings, and what ran where and why."""

import atexit
import ctypes
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_rknn._native import control
from torch_rknn.schemes import SCHEMES, Encoding, find_scheme

_ENCODINGS = [encoding.name.lower() for encoding in Encoding]
_DRIVER_VERSION_FILES = (
    "/sys/module/rknpu/version",
    "/proc/rknpu/version",
    "/sys/kernel/debug/rknpu/version",
)
_OLDEST_DRIVER = (0, 9, 6)


class NpuWarning(RuntimeWarning):
    """`auto` could not use the NPU, or all of it. Results are still right."""


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _warn(text: bytes) -> None:
    warnings.warn(text.decode(errors="replace"), NpuWarning, stacklevel=2)


control("npu_warning_handler", str(ctypes.cast(_warn, ctypes.c_void_p).value))
atexit.register(control, "npu_warning_handler", "0")


def _span(blob: Tensor) -> str:
    if blob.dtype != torch.int8 or blob.dim() != 1 or not blob.is_contiguous() or not blob.is_cpu:
        raise ValueError(
            "expected a packed tensor, which is flat, contiguous int8 on the CPU, "
            f"got {blob.dtype} of shape {list(blob.shape)} on {blob.device}"
        )
    return f"{blob.data_ptr()} {blob.numel()}"


def place(blob: Tensor) -> Tensor:
    """`blob` tiled for this chip and in NPU memory, or itself where no NPU would read it in place.

    The result must not be written to: place a new tensor instead.
    """
    address = 0 if blob.is_meta else control("npu_place", _span(blob))
    if not address:
        return blob
    memory = (ctypes.c_int8 * blob.numel()).from_address(address)
    weakref.finalize(memory, control, "npu_release", str(address)).atexit = False
    return torch.frombuffer(memory, dtype=torch.int8)


def is_neutral(blob: Tensor) -> bool:
    return blob.is_meta or control("npu_is_neutral", _span(blob))


def neutral(blob: Tensor) -> Tensor:
    """`blob` in ordinary memory and in the tiling of checkpoints; itself if it already is."""
    if is_neutral(blob):
        return blob
    copy = torch.empty_like(blob)
    control("npu_copy_neutral", f"{_span(blob)} {copy.data_ptr()}")
    return copy


@dataclass(frozen=True)
class Settings:
    """Each starts from the variable TORCH_RKNN_ and its name in capitals."""

    device: str  # "auto", "cpu", or "npu", which raises rather than falls back
    cores: tuple[int, ...]  # empty for all
    first_domain: int
    min_rows: int  # `auto` takes the NPU from this many rows; 0 leaves it to the cost model


def configure(
    *,
    device: str | None = None,
    cores: Iterable[int] | None = None,
    first_domain: int | None = None,
    min_rows: int | None = None,
) -> Settings:
    """Changes the settings that are given, for the whole process, and returns the previous ones."""
    given = {
        "device": device,
        "cores": None if cores is None else ",".join(map(str, cores)),
        "first_domain": first_domain,
        "min_rows": min_rows,
    }
    lines = "".join(f"{name}={value}\n" for name, value in given.items() if value is not None)
    name, mask, *numbers = control("npu_configure", lines)
    return Settings(name, tuple(core for core in range(mask.bit_length()) if mask >> core & 1), *numbers)


def settings() -> Settings:
    return configure()


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Applies `configure(**changes)` within a `with` block."""
    before = configure(**changes)
    try:
        yield
    finally:
        configure(**asdict(before))


def reset() -> None:
    """Frees contexts and work buffers, and forgets failures, checks and measurements."""
    control("npu_reset")


class Terms(NamedTuple):
    """The cost model's seconds for the NPU engine, uncorrected. The last three overlap in part."""

    runs: float  # the fixed cost of each
    arithmetic: float  # with the streaming of weights
    caches: float  # syncs and bindings
    stages: float  # prologue and epilogue
    staging: float  # weights into the ring


@dataclass(frozen=True)
class Plan:
    engine: str
    reason: str
    route: str  # empty if the NPU has none
    padded: tuple[int, int, int]  # m, k, n
    cpu_seconds: float
    npu_seconds: float
    terms: Terms


def plan(
    m: int,
    k: int,
    n: int,
    *,
    activations: Literal["int8", "float"] = "int8",
    weights: str = "int8",
    packed: bool = True,
    grouped: bool = False,
    rotated: bool = False,
    chip: str | None = None,
) -> Plan:
    """Which engine would run a product on `chip`, or on this machine as it is set up. Nothing runs."""
    if not all(0 <= size <= 2**30 for size in (m, k, n)):
        raise ValueError(f"expected m, k and n from 0 to 2**30, got {m}, {k} and {n}")
    if activations not in ("int8", "float") or weights not in _ENCODINGS:
        raise ValueError(
            f"expected int8 or float activations and weights among {', '.join(_ENCODINGS)}, "
            f"got {activations!r} and {weights!r}"
        )
    if (activations, weights) == ("int8", "float16"):
        raise ValueError("expected float activations with float16 weights, got int8")
    numbers = (m, k, n, activations == "int8", _ENCODINGS.index(weights), packed, grouped, rotated)
    words = " ".join(f"{number:d}" for number in numbers)
    on_npu, reason, route, padded, cpu, npu, terms = control("npu_plan", f"{words} {chip or ''}")
    return Plan("npu" if on_npu else "cpu", reason, route, tuple(padded), cpu, npu, Terms(*terms))


def plan_linear(m: int, k: int, n: int, scheme: str, chip: str | None = None) -> Plan:
    """`plan` for a packed Linear."""
    found = find_scheme(scheme)
    activations: Literal["int8", "float"] = "float" if found.float_activations else "int8"
    return plan(
        m,
        k,
        n,
        activations=activations,
        weights=_ENCODINGS[found.encoding],
        rotated=found.encoding != Encoding.FLOAT16,
        chip=chip,
    )


def routes(chip: str) -> dict[str, str]:
    """The route of each scheme on `chip`, where its mixed types pass their checks."""
    return {scheme: plan_linear(1, 1, 1, scheme, chip).route for scheme in SCHEMES}


def _table(rows: list[tuple[Any, ...]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


class Entry(NamedTuple):
    """The products of one shape that ran on one engine for one reason."""

    engine: str
    route: str
    reason: str
    k: int
    n: int
    min_rows: int
    max_rows: int
    calls: int


@dataclass(frozen=True)
class Report:
    entries: list[Entry]  # kept only while there is a choice of engine
    domains: list[int]
    chip: str
    cores: int  # 0 until the NPU is first wanted
    unavailable: str  # why nothing runs on the NPU, or empty
    npu_calls: int
    cpu_calls: int
    contexts: int
    buffers: int
    resident_bytes: int

    def __str__(self) -> str:
        summary = f"{self.npu_calls} calls on the NPU, {self.cpu_calls} on the CPU"
        if self.unavailable:
            summary += f" ({self.unavailable})"
        rows: list[tuple[Any, ...]] = [("K", "N", "rows", "calls", "engine", "route", "reason")]
        for entry in self.entries:
            span = "-".join(map(str, sorted({entry.min_rows, entry.max_rows})))
            rows.append((entry.k, entry.n, span, entry.calls, entry.engine, entry.route, entry.reason))
        return f"{summary}\n{_table(rows)}" if self.entries else summary


def report() -> Report:
    """What ran where and why since `clear_report`, and what the engine holds."""
    entries, *rest = control("npu_report")
    return Report([Entry(*entry) for entry in entries], *rest)


def clear_report() -> None:
    control("npu_clear_report")


def describe() -> str:
    """The engines in use, in one line."""
    state = report()
    if state.unavailable or not state.cores:
        return f"CPU ({state.unavailable or 'the NPU has not been needed'})"
    name = f"{state.chip} NPU ({state.cores} core{'s' * (state.cores > 1)})"
    return name if settings().device == "npu" else f"{name} and CPU"


class Problem(NamedTuple):
    cause: str
    remedy: str


@dataclass(frozen=True)
class Diagnosis:
    """Text that is not known is empty."""

    chip: str | None
    cores: int
    runtime_path: str
    runtime_version: str
    driver_version: str
    device: str
    device_accessible: bool
    checks: dict[str, str]  # for each type, "ok" or why it is not used
    problems: list[Problem]

    def __str__(self) -> str:
        if self.chip is None and not self.problems:
            return "No Rockchip NPU on this machine"
        access = "accessible" if self.device_accessible else "not accessible"
        runtime = f"{self.runtime_path}, version {self.runtime_version or 'unknown'}"
        rows: list[tuple[Any, ...]] = [
            ("Chip", self.chip or "unknown"),
            ("Working cores", self.cores),
            ("Runtime", runtime if self.runtime_path else "not loaded"),
            ("Driver version", self.driver_version or "unknown"),
            ("Device", f"{self.device}, {access}" if self.device else "not found"),
            *self.checks.items(),
        ]
        for cause, remedy in self.problems:
            rows += [("Problem", cause), ("  Remedy", remedy)]
        return _table(rows)


def _search(path: str, pattern: bytes) -> str:
    with suppress(OSError):
        if match := re.search(pattern, Path(path).read_bytes()):
            return match[1].decode()
    return ""


def diagnose() -> Diagnosis:
    """Opens the NPU, runs each type's known-answer check, and lists each problem with its remedy."""
    chip, cores, path, device, accessible, checks, faults = control("npu_diagnose")
    runtime = _search(path, rb"librknnrt version: (\d[\w.]*)")
    driver = max(_search(file, rb"(\d+\.\d+\.\d+)") for file in _DRIVER_VERSION_FILES)
    if cores and not (runtime and driver):  # the runtime is not documented to answer, so it is asked last
        asked_runtime, asked_driver = control("npu_versions")
        runtime, driver = runtime or asked_runtime.partition(" ")[0], driver or asked_driver

    problems = [Problem(*fault) for fault in faults]
    if driver and tuple(map(int, re.findall(r"\d+", driver))) < _OLDEST_DRIVER:
        cause = f"rknpu driver {driver} is too old for several IOMMU domains, and may fail every run"
        problems.append(Problem(cause, "install a kernel with rknpu driver 0.9.8 or newer"))
    return Diagnosis(chip or None, cores, path, runtime, driver, device, accessible, dict(checks), problems)
