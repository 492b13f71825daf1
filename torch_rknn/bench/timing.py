"""Times contenders in turns, so that a noisy machine slows them all alike."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Call = Callable[[], object]
Name = TypeVar("Name")

_WAKE_SECONDS = 0.001  # untimed calls at the start of a turn, while a pool's threads wake
_LONG_CALL_SECONDS = 0.02  # beyond this, waking and cold caches are lost in the call itself
_SPIN_LIMIT_SECONDS = 0.3  # a pool told to spin for ever must not hang the run


def seconds_taken(call: Call, repeats: int = 1) -> float:
    """The mean time of a call."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def race(
    contenders: Mapping[Name, Call], *, rounds: int = 5, turn_seconds: float = 0.01
) -> dict[Name, float]:
    """Each contender's seconds per call: the median of `rounds` turns, after a first call that is not timed.

    A turn lasts about `turn_seconds`, or one call if that is longer.
    """
    latest = {name: seconds_taken(call) for name, call in contenders.items()}
    turns: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _await_idle_threads()
            if latest[name] < _LONG_CALL_SECONDS:
                latest[name] = _warm_up(call)
            latest[name] = seconds_taken(call, max(1, round(turn_seconds / latest[name])))
            turns[name].append(latest[name])
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def _warm_up(call: Call) -> float:
    deadline = time.perf_counter() + _WAKE_SECONDS
    seconds = seconds_taken(call)
    while time.perf_counter() < deadline:
        seconds = min(seconds, seconds_taken(call))
    return seconds


def _await_idle_threads() -> None:
    """Thread pools spin for milliseconds after their last task, on cores that the next contender needs."""
    deadline = time.perf_counter() + _SPIN_LIMIT_SECONDS
    while _other_thread_runs() and time.perf_counter() < deadline:
        time.sleep(0.0005)


def _other_thread_runs() -> bool:
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and int(task.name) != threading.get_native_id():
                return True
    return False
