"""`torch-rknn bench`."""

import re
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from torch_rknn.bench import Options, Result, Skipped, report
from torch_rknn.bench.machine import describe_machine
from torch_rknn.bench.suites import engines_for, run_suite, select, suite_names
from torch_rknn.cli import models
from torch_rknn.cli.output import AsJson, print_json
from torch_rknn.schemes import find_scheme


class _Engine(Enum):
    CPU = "cpu"
    NPU = "npu"
    AUTO = "auto"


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
    engine: Annotated[
        list[_Engine] | None, Option(help="Repeatable. Default: each engine that works.")
    ] = None,
    threads: models.Threads = None,
    chart: Annotated[Path | None, Option(dir_okay=False, help="Draw a chart to this .svg or .png.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time operators and models beside the installed peers."""
    selection = select(suites or [])
    shapes = [_shape(each) for each in shape or ()]
    schemes = [find_scheme(name).name for name in scheme or ()]
    options = Options(quick, schemes=schemes, rows=rows or (), shapes=shapes, model=model, text=text)
    if chart:
        from torch_rknn.bench.chart import check_chart_path, save_chart

        check_chart_path(chart)
    runs = [
        (suite, each) for suite in selection for each in engines_for(suite, [e.value for e in engine or ()])
    ]
    models.set_up_cores(threads)

    console = Console(stderr=as_json, markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    machine = describe_machine()
    console.print(", ".join(f"{key} {value}" for key, value in machine.items()))
    results: dict[str, list[Result]] = {}
    failures = []
    for suite, each in runs:
        title = f"{suite} on {each}" if each else suite
        results[title] = []
        console.print(f"\n{title}", style="bold")
        try:
            for result in run_suite(suite, replace(options, parts=selection[suite]), each):
                console.print(report.as_line(result), soft_wrap=True)
                results[title].append(result)
        except Exception as error:  # one model that will not download must not cost an hour of results
            failures.append(error)
            results[title].append(Skipped(f"the rest of {title}", f"it failed: {error}"))
            console.print(report.as_line(results[title][-1]), soft_wrap=True)
        if (table := report.as_table(title, results[title])).rows:
            console.print(table)

    document = report.as_document(machine, results)
    if as_json:
        print_json(document)
    if chart and not save_chart(document, chart):
        console.print("No chart: nothing was compared with a peer.")
    if failures:
        raise failures[0]
