"""What a suite yields, and how its comparisons are summed up."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """Our time beside a peer's, or beside the time that a hardware limit allows."""

    group: str  # the cases of one group and peer share a geometric mean
    case: str
    peer: str
    seconds: float
    peer_seconds: float
    target: float | None = None  # the least speedup that the mean should reach
    every_case: bool = False  # the target binds the worst case, not only the mean
    work: float | None = None  # shown as a rate: work / seconds, in `unit`
    unit: str = ""

    @property
    def speedup(self) -> float:
        return self.peer_seconds / self.seconds


@dataclass(frozen=True)
class Figure:
    """A measurement that has no peer."""

    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


Result = Comparison | Figure | Skipped


@dataclass(frozen=True)
class Summary:
    group: str
    peer: str
    cases: int
    mean: float
    worst: float
    worst_case: str
    target: float | None
    every_case: bool
    met: bool


def summarize(results: Iterable[Result]) -> list[Summary]:
    """The geometric mean and the worst speedup of each group over each peer."""
    groups = defaultdict(list)
    for result in results:
        if isinstance(result, Comparison):
            groups[result.group, result.peer].append(result)
    summaries = []
    for (group, peer), cases in groups.items():
        mean = statistics.geometric_mean(case.speedup for case in cases)
        worst = min(cases, key=lambda case: case.speedup)
        met = worst.target is None or (worst.speedup if worst.every_case else mean) >= worst.target
        summaries.append(
            Summary(
                group, peer, len(cases), mean, worst.speedup, worst.case, worst.target, worst.every_case, met
            )
        )
    return summaries
