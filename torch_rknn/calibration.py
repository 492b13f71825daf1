"""Runs samples through a model, and hands each layer the statistics of its inputs.

Error feedback needs a [k, k] matrix for each layer, and all of them together would outweigh the model. So
each sample runs as a coroutine that pauses between blocks. Once every sample has passed a block, its
layers are packed and their matrices freed. The model's own forward does all the rest, and runs once.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from torch_rknn.balance import Statistics
from torch_rknn.samples import Call, Sample, as_calls, default_samples, evaluating, first_input

__all__ = ["calibrate", "default_samples"]

_CHUNK_ROWS = 256


def calibrate(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    samples: Iterable[Sample],
    pack: Callable[[str, Statistics | None], object],
    *,
    error_feedback: bool = False,
) -> None:
    """Calls `pack(name, statistics)` once for each of `layers`, with None for one that never ran."""
    calls = as_calls(samples)
    recorder = _Recorder(error_feedback)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    with evaluating(model), contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            record = functools.partial(recorder.record, name)
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        if head is not None:
            stop = functools.partial(recorder.stop_if_all_ran, len(layers))
            hooks.enter_context(head.register_forward_pre_hook(stop))
        blocks = list(_blocks(model)) if error_feedback else []
        for _ in hooks.enter_context(contextlib.closing(_in_step(model, calls, blocks))):
            for name in list(recorder.open):
                pack(name, recorder.take(name))
    for name in layers:
        if name not in recorder.taken:
            pack(name, None)


class _EndOfSample(BaseException):
    pass


class _Sums:
    """The statistics of one input, which layers such as Q, K and V share."""

    def __init__(self, k: int, error_feedback: bool) -> None:
        energies = torch.zeros(k, dtype=torch.float64)
        self.statistics = Statistics(
            0, energies, torch.zeros(k, k, dtype=torch.float32) if error_feedback else None
        )
        self.latest: Callable[[], Tensor | None] = lambda: None

    def add(self, rows: Tensor) -> None:
        self.statistics.rows += len(rows)
        with torch.autocast("cpu", enabled=False):
            for chunk in rows.split(_CHUNK_ROWS):
                chunk = chunk.float()
                self.statistics.energies.add_(chunk.square().sum(0))
                if self.statistics.gram is not None:
                    self.statistics.gram.addmm_(chunk.T, chunk)


class _Recorder:
    def __init__(self, error_feedback: bool) -> None:
        self.error_feedback = error_feedback
        self.open: dict[str, _Sums] = {}
        self.taken: set[str] = set()
        self.previous: _Sums | None = None

    def record(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rows = first_input(args, kwargs)
        if name in self.taken or not rows.numel():
            return
        source = args[0] if args else rows
        if name not in self.open:
            shared = self.previous if self.previous and self.previous.latest() is source else None
            self.open[name] = shared or _Sums(rows.shape[1], self.error_feedback)
        sums = self.previous = self.open[name]
        # The layer itself reports an input of the wrong width.
        if sums.latest() is not source and rows.shape[1] == len(sums.statistics.energies):
            sums.latest = weakref.ref(source)
            sums.add(rows)

    def stop_if_all_ran(self, layers: int, head: nn.Module, args: tuple[Any, ...]) -> None:
        """Nothing needs the logits, and they can be larger than the packed model."""
        if len(self.open) + len(self.taken) == layers:
            raise _EndOfSample

    def take(self, name: str) -> Statistics:
        self.previous = None
        self.taken.add(name)
        return self.open.pop(name).statistics


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of each list of modules, such as a transformer's layers."""
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(
            child, nn.ModuleList | nn.Sequential
        ):
            yield child
        else:
            yield from _blocks(child)


def _in_step(model: nn.Module, calls: list[Call], blocks: list[nn.Module]) -> Generator[None, None, None]:
    """Yields each time that every call has reached the start of a block, or its own end."""
    scheduler, autocast = getcurrent(), torch.is_autocast_enabled("cpu")

    def run(call: Call) -> None:
        with contextlib.suppress(_EndOfSample):
            call.run(model)

    def pause(*_: object) -> None:
        if getcurrent() in running:
            # Coroutines share torch's thread-local modes, so each puts its own aside while it waits.
            with torch.no_grad(), torch.autocast("cpu", enabled=autocast):
                scheduler.switch()

    running = [greenlet(functools.partial(run, call)) for call in calls]
    with contextlib.ExitStack() as stack:
        for block in set(blocks):
            stack.enter_context(block.register_forward_pre_hook(pause, prepend=True))
        for coroutine in running:
            stack.callback(coroutine.throw)  # unwinds a paused call if another one fails
        while running:
            for coroutine in running:
                coroutine.switch()
            running = [coroutine for coroutine in running if not coroutine.dead]
            yield
