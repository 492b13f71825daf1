"""The `torch-rknn` command: one module for each subcommand. Results go to stdout, all else to stderr."""

import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any

import typer

from torch_rknn.cli.bench import bench
from torch_rknn.cli.convert import convert
from torch_rknn.cli.doctor import doctor
from torch_rknn.cli.evaluate import evaluate
from torch_rknn.cli.generate import generate
from torch_rknn.cli.output import note

_app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_app.command()(generate)
_app.command()(convert)
_app.command("eval")(evaluate)
_app.command()(bench)
_app.command()(doctor)

_EXTRAS = {"transformers": "transformers", "accelerate": "transformers", "matplotlib": "bench"}


def _print_version(wanted: bool) -> None:
    if wanted:
        print("torch-rknn", metadata.version("torch_rknn"))
        raise typer.Exit


@_app.callback()
def _start(
    context: typer.Context,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show where an error came from.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """PyTorch inference on Rockchip boards."""
    context.obj["traceback"] = traceback


def _one_line(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (extra := _EXTRAS.get(str(error.name))):
        return f'{error.name} is not installed: run pip install ".[{extra}]" in the torch_rknn folder'
    text = " ".join(str(error).split())
    speaks_for_itself = text and isinstance(error, ValueError | OSError | RuntimeError)
    return text if speaks_for_itself else f"{type(error).__name__}: {text}".removesuffix(": ")


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    note(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command, and exits with its status."""
    state = {"traceback": False}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _app(arguments, prog_name="torch-rknn", obj=state)
    except Exception as error:
        if state["traceback"]:
            raise
        note(f"error: {_one_line(error)}")
        sys.exit(1)
