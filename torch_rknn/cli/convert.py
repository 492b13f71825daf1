"""`torch-rknn convert`."""

import shutil
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import torch_rknn
from torch_rknn.cli import models
from torch_rknn.cli.new_folder import new_folder
from torch_rknn.cli.output import AsJson, note, print_json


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
    """Pack and calibrate a model, and save it with its tokenizer."""
    if not calibrate and (text or error_feedback):
        raise ValueError("--text and --error-feedback are for calibration, which --no-calibrate turns off")
    models.set_up_cores(threads)
    source = models.Source(name)
    source.require_float()
    calibration = source.samples(text, tokens) if text else calibrate
    preprocessor = _preprocessor(source)
    with new_folder(out) as folder:
        model = source.load_packed(
            scheme, calibration=calibration, error_feedback=error_feedback, exclude=exclude
        )
        report = torch_rknn.report(model)
        if not report.packed:
            raise ValueError(f"nothing in {name} was packed, so {out} was not written")
        try:
            model.save_pretrained(folder)
            preprocessor.save_pretrained(folder)
        except Exception as error:  # safetensors and tokenizers raise types of their own
            raise OSError(f"could not write {out}, and left nothing of it: {error}") from error
        for file in folder.glob("*.safetensors"):  # written for their owner alone, whatever the umask
            shutil.copymode(folder / "config.json", file)
        size = sum(file.stat().st_size for file in folder.rglob("*"))

    if as_json:
        left = {entry.names[0]: entry.reason for entry in report.left}
        print_json({"folder": str(out), "bytes": size, "packed_weights": len(report.packed), "left": left})
    else:
        print(report)
        note(f"Saved {out} ({size / 1e6:.1f} MB)")
