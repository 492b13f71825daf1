"""The `torch-rknn` command: one module for each subcommand."""

import typer

from torch_rknn.cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)


@app.callback()
def main() -> None:
    """PyTorch inference on Rockchip boards."""
