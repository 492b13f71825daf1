"""Results as text and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Table

from torch_rknn.bench.results import Comparison, Figure, Result, Skipped, summarize


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def as_line(result: Result) -> str:
    if isinstance(result, Skipped):
        return f"skipped {result.name}: {result.reason}"
    if isinstance(result, Figure):
        bounds = {"at least": result.at_least, "at most": result.at_most}
        target = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)
        verdict = f" ({target}: {_verdict(result.met)})" if target else ""
        return f"{result.name}: {result.value:.4g} {result.unit}".rstrip() + verdict
    rate = "" if result.work is None else f"{result.work / result.seconds:.4g} {result.unit}"
    return (
        f"{result.group:<22} {result.case:<18} {_duration(result.seconds):>9} {rate:>12} "
        f"{result.speedup:6.2f}x {result.peer} ({_duration(result.peer_seconds)})"
    )


def as_table(suite: str, results: Sequence[Result]) -> Table:
    title = f"{suite}: our speed over the peer's (geometric mean)"
    table = Table("Group", "Peer", "Cases", "Mean", "Worst", "Target", title=title, box=box.MARKDOWN)
    for row in summarize(results):
        worst = f"{row.worst:.2f}x at {row.worst_case}" if row.cases > 1 else ""
        target = (
            "" if row.target is None else f"{row.target:g}x{' each' * row.every_case}: {_verdict(row.met)}"
        )
        table.add_row(row.group, row.peer, str(row.cases), f"{row.mean:.2f}x", worst, target)
    return table


def as_document(machine: Mapping[str, str], suites: Mapping[str, Sequence[Result]]) -> dict[str, Any]:
    return {"machine": machine, "suites": {name: _section(results) for name, results in suites.items()}}


def _section(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "summaries": [asdict(summary) for summary in summarize(results)],
        "comparisons": [asdict(r) | {"speedup": r.speedup} for r in results if isinstance(r, Comparison)],
        "figures": [asdict(r) | {"met": r.met} for r in results if isinstance(r, Figure)],
        "skipped": [asdict(r) for r in results if isinstance(r, Skipped)],
    }
