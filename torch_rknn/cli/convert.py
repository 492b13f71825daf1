"""`torch-rknn convert`."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import torch_rknn
from torch_rknn.cli import models
from torch_rknn.cli.output import AsJson, note, print_json


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Lets `kill` and a closed terminal run clean-ups, as Ctrl-C does. nohup still ignores a hang-up."""
    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `path` once it is whole and on the disk."""
    target = path.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{path} already exists: name a new folder, or remove that one")
    if target == Path.cwd() or target.is_mount():
        raise ValueError(f"{path} cannot be replaced in one step: name a new folder inside it")
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        _unwinding_on_signals(),
        tempfile.TemporaryDirectory(".partial", ".torch-rknn-", target.parent) as work,
    ):
        folder = Path(work, "model")
        folder.mkdir()
        yield folder
        for written in [*folder.rglob("*"), folder]:
            _flush(written)
        folder.rename(target)  # fails if something has filled `target` meanwhile
        _flush(target.parent)


def _preprocessor(source: models.Source) -> Any:
    """The tokenizer, or for a model of images or sound, the processor that includes any."""
    from transformers import AutoProcessor, PreTrainedTokenizerBase

    processor = AutoProcessor.from_pretrained(source.name, trust_remote_code=False)
    return source.tokenizer() if isinstance(processor, PreTrainedTokenizerBase) else processor


def convert(
    name: models.ModelName,
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to create.")],
    scheme: models.SchemeName = None,
    calibrate: models.Calibrate = True,
    text: Annotated[
        Path | None, Option(help="Calibrate on this file. Default: on text that the model writes.")
    ] = None,
    tokens: Annotated[int, Option(min=2, help="How much of --text to use.")] = 4096,
    error_feedback: Annotated[
        bool, Option("--error-feedback", help="Correct rounding errors (GPTQ): slowest, and most exact.")
    ] = False,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave these layers in float. Repeatable.")
    ] = None,
    threads: models.Threads = None,
    as_json: AsJson = False,
) -> None:
    """Pack and calibrate a float model, and save it with its tokenizer."""
    if not calibrate and (text or error_feedback):
        raise ValueError("--text and --error-feedback are for calibration, which --no-calibrate turns off")
    models.set_up_cores(threads)
    with _new_folder(out) as folder:
        source = models.Source(name)
        source.require_float()
        preprocessor = _preprocessor(source)
        calibration = source.samples(text, tokens) if text else calibrate
        model = source.load_packed(
            scheme, calibration=calibration, error_feedback=error_feedback, exclude=exclude
        )
        try:
            model.save_pretrained(folder)
            preprocessor.save_pretrained(folder)
        except Exception as error:  # safetensors and tokenizers raise types of their own
            raise OSError(f"could not write {out}, and left nothing of it: {error}") from error
        size = sum(file.stat().st_size for file in folder.rglob("*"))

    report = torch_rknn.report(model)
    if as_json:
        left = {entry.names[0]: entry.reason for entry in report.left}
        print_json({"folder": str(out), "bytes": size, "packed_weights": len(report.packed), "left": left})
    else:
        print(report)
        note(f"Saved {out} ({size / 1e6:.1f} MB)")
