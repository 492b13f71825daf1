"""`torch-rknn eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from tqdm import tqdm
from typer import Option

import torch_rknn
from torch_rknn.cli import models
from torch_rknn.cli.output import AsJson, print_json


def evaluate(
    name: models.ModelName,
    text: Annotated[Path, Option(help="The UTF-8 text to score.")],
    original: Annotated[
        str | None, Option(metavar="MODEL", help="The float model, if MODEL is a packed folder.")
    ] = None,
    scheme: models.SchemeName = None,
    calibrate: models.Calibrate = True,
    tokens: Annotated[int, Option(min=2, help="How much of the text to score.")] = 2048,
    threads: models.Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure what packing costs, against the float model."""
    models.set_up_cores(threads)
    source = models.Source(name)
    source.require_causal()
    if source.scheme and not original:
        raise ValueError(f"{name} is packed: name the float model that it came from with --original")
    reference = models.Source(original) if original else source
    reference.require_float()
    if _outline(reference) != _outline(source):
        raise ValueError(
            f"{name} was not made from {original}: {_outline(source)} against {_outline(reference)}"
        )
    samples = source.samples(text, tokens)
    packed = source.load_packed(scheme, calibration=calibrate)
    floats = reference.load()
    with tqdm(desc="Scoring", total=len(samples), unit="run", disable=None, leave=False) as bar:

        def count_run(*_: object) -> None:
            bar.update()

        packed.register_forward_hook(count_run)
        accuracy = torch_rknn.compare(floats, packed, samples)
    scored = sum(sample["input_ids"].numel() for sample in samples)
    if as_json:
        print_json({"tokens": scored, **asdict(accuracy)})
    else:
        print(f"tokens           {scored}", accuracy, sep="\n")


def _outline(source: models.Source) -> str:
    config = source.config.get_text_config(decoder=True)
    sizes = (getattr(config, name, "?") for name in ("num_hidden_layers", "hidden_size", "vocab_size"))
    return "{} with {} layers of width {} and {} tokens".format(config.model_type, *sizes)
