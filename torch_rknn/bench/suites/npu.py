"""The NPU engine: its host costs against the stand-in, a projection for RK3588, and a real board if any."""

import importlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from torch_rknn import npu
from torch_rknn.bench import Comparison, Figure, Options, Result, Skipped, race
from torch_rknn.bench.suites._projection import project
from torch_rknn.packing import pack_weight

PARTS = ("host", "projection", "board")

_TESTS = Path(__file__).parents[3] / "tests"
_LLM_SHAPES = ((2048, 2048), (2048, 5632), (5632, 2048), (1536, 8960), (8960, 1536))
_BEYOND_CACHE_BYTES = 128 << 20


def run(options: Options) -> Iterator[Result]:
    if options.wants("board"):
        yield from _board(options)
    if not (options.wants("host") or options.wants("projection")):
        return
    if not (_TESTS / "standin").is_dir():
        yield Skipped("npu against the stand-in", "it is built from tests/, which only a checkout has")
        return
    # A process loads one runtime for good, so the stand-in gets its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield from process.submit(_with_stand_in, options, torch.get_num_threads()).result()


def _linear(x: Tensor, blobs: list[Tensor], n: int) -> Callable[[], Tensor]:
    turns, op = cycle(blobs), torch.ops.rknn.linear.no_grad
    return lambda: op(x, next(turns), None, n)


def _board(options: Options) -> Iterator[Result]:
    diagnosis = npu.diagnose()
    if not diagnosis.cores:
        yield Skipped("npu on a board", "; ".join(cause for cause, _ in diagnosis.problems) or "no NPU here")
        return

    def on(device: str, call: Callable[[], Tensor]) -> None:
        with npu.using(device=device):
            for _ in range(8):  # so that switching is a small part of the time
                call()

    for scheme in options.schemes or ("w8a8", "w4a8", "fp16"):
        for k, n in options.shapes or _LLM_SHAPES[: 2 if options.quick else None]:
            blob = pack_weight(torch.randn(n, k), scheme)
            blobs = [npu.place(blob.clone()) for _ in range(4)]
            for m in options.rows or (1, 8, 128):
                call = _linear(torch.randn(m, k), blobs, n)
                t = race({device: partial(on, device, call) for device in ("npu", "cpu")})
                group, work = f"{scheme} on {diagnosis.chip}, {m} rows", 8 * 2e-9 * m * k * n
                yield Comparison(group, f"{k}x{n}", "CPU engine", t["npu"], t["cpu"], work=work, unit="GOPS")


def _with_stand_in(options: Options, threads: int) -> list[Result]:
    sys.path.append(str(_TESTS))
    standin = importlib.import_module("standin")
    torch.set_num_threads(threads)
    Path("/proc/self/timerslack_ns").write_text("1")  # or each paced run would oversleep by 50 us
    with tempfile.NamedTemporaryFile() as lock, torch.no_grad():
        os.environ.update(standin.environment("rk3588"), TORCH_RKNN_LOCK=lock.name)
        npu.configure(device="npu", cores=())
        npu.diagnose()  # the known-answer checks need real sums
        # From here runs are free and give zeros, which the engine accepts only because our inputs are zero.
        standin.configure(free_above=0)
        results: list[Result] = []
        if options.wants("host"):
            results += [*_steady_state(standin), *_host_time(options), *_expansion(options)]
        if options.wants("projection"):
            results += project(standin, options)
        return results


def _zero_weights(k: int, n: int, scheme: str) -> Tensor:
    return pack_weight(torch.zeros(1, 1).expand(n, k), scheme)


def _steady_state(standin: ModuleType) -> Iterator[Result]:
    shapes = ((2048, 256), (2048, 2048), (8960, 512))

    def growth(*schemes: str) -> dict[str, int]:
        layers = [
            (k, n, npu.place(_zero_weights(k, n, s))) for s in schemes for k, n in shapes for _ in range(2)
        ]
        for _ in range(2):
            before = standin.counters()
            for m in (1, 7, 128, 200, 600):
                for k, n, blob in layers:
                    _linear(torch.zeros(m, k), [blob], n)()
        return {name: count - before[name] for name, count in standin.counters().items()}

    resident, ring = growth("w8a8", "fp16"), growth("w4a8")
    for name, count in {
        "contexts created": resident["contexts"] + ring["contexts"],
        "NPU allocations and views": sum(c["allocations"] + c["imports"] for c in (resident, ring)),
        "bytes of resident B bound": resident["bound_b_bytes"],
    }.items():
        yield Figure(f"stand-in, steady state: {name}", count, at_most=0)


def _host_time(options: Options) -> Iterator[Result]:
    for k, n in options.shapes or _LLM_SHAPES[: 2 if options.quick else None]:
        blobs = [npu.place(_zero_weights(k, n, "w8a8"))]
        rows = options.rows or (1, 16, 128, 512)
        times = race({str(m): _linear(torch.zeros(m, k), blobs, n) for m in rows}, rounds=9)
        for m in rows:
            name, bound = f"stand-in, w8a8 host time at {m}x{k}x{n}", (k, n) == (2048, 2048)
            if m == 1:
                yield Figure(name, times["1"] * 1e6, "us", at_most=30 if bound else None)
            else:
                each = times[str(m)] * 1e9 / (m * (k + n))
                yield Figure(name, each, "ns/element", at_most=0.4 if bound and m == 128 else None)


def _expansion(options: Options) -> Iterator[Result]:
    """A whole one-row call, which is nearly all expansion, beside a copy of as many bytes as it writes."""
    for k, n in options.shapes or _LLM_SHAPES[: 2 if options.quick else None]:
        blob = _zero_weights(k, n, "w4a8")
        blobs = [blob.clone() for _ in range(_BEYOND_CACHE_BYTES // blob.numel() + 1)]
        sources = cycle(torch.ones(len(blobs), k * n, dtype=torch.int8))
        target = torch.empty(k * n, dtype=torch.int8)

        def copy(sources: Iterator[Tensor] = sources, target: Tensor = target) -> None:
            target.copy_(next(sources))

        t = race({"ours": _linear(torch.zeros(1, k), blobs, n), "copy": copy})
        yield Comparison(
            "stand-in, int4 expansion",
            f"{k}x{n}",
            "memcpy",
            t["ours"],
            t["copy"],
            0.5,
            True,
            k * n / 1e9,
            "GB/s",
        )
