"""`torch-rknn bench`."""

import json
import re
from pathlib import Path
from typing import Annotated

import torch
from rich.console import Console
from typer import Argument, Option

from torch_rknn.bench import Options, Result, report
from torch_rknn.bench.machine import describe_machine
from torch_rknn.bench.suites import run_suite, select, suite_names


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match:
        raise ValueError(f"expected a shape as KxN, such as 2048x5632, got {text!r}")
    return int(match[1]), int(match[2])


def bench(
    suites: Annotated[
        list[str] | None, Argument(help=f"Any of {', '.join(suite_names())}, or SUITE.PART. Default: all.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Fewer cases: about 30 s a suite.")] = False,
    scheme: Annotated[list[str] | None, Option(help="Only this scheme. Repeatable.")] = None,
    rows: Annotated[list[int] | None, Option(min=1, help="Only this row count. Repeatable.")] = None,
    shape: Annotated[list[str] | None, Option(metavar="KxN", help="Only this weight. Repeatable.")] = None,
    model: Annotated[str | None, Option(help="A hub name or folder, for the whole-model suites.")] = None,
    text: Annotated[Path | None, Option(exists=True, help="The text that the accuracy suite scores.")] = None,
    threads: Annotated[int | None, Option(min=1)] = None,
    chart: Annotated[Path | None, Option(dir_okay=False, help="Draw a chart to this .svg or .png.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and the text on stderr.")] = False,
) -> None:
    """Time operators and whole models beside the peers that are installed."""
    selection = select(suites or [])
    shapes = [_shape(each) for each in shape or ()]
    options = Options(quick, schemes=scheme or (), rows=rows or (), shapes=shapes, model=model, text=text)
    if chart:
        from torch_rknn.bench.chart import save_chart
    if threads:
        torch.set_num_threads(threads)

    console = Console(stderr=as_json, markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    machine = describe_machine()
    console.print(", ".join(f"{key} {value}" for key, value in machine.items()))
    results: dict[str, list[Result]] = {suite: [] for suite in selection}
    for suite, parts in selection.items():
        for result in run_suite(suite, parts, options):
            console.print(report.as_line(result), soft_wrap=True)
            results[suite].append(result)
        if (table := report.as_table(suite, results[suite])).rows:
            console.print(table)

    document = report.as_document(machine, results)
    if as_json:
        print(json.dumps(document, indent=1))
    if chart:
        save_chart(document, chart)
