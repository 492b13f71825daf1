"""Packing inside from_pretrained, and reopening a packed checkpoint: peak memory and time.

`--model random-3b` writes a randomly initialised Llama of that size, 6.4 GB, to a temporary folder.
"""

import importlib.util
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import torch_rknn
from torch_rknn.bench import Figure, Options, Result, Skipped

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SLACK = 1.15  # peak memory may be this many packed models, plus the largest float layer


def run(options: Options) -> Iterator[Result]:
    if not importlib.util.find_spec("transformers"):
        yield Skipped("loading", "transformers is not installed")
        return
    name = options.model or MODEL
    with tempfile.TemporaryDirectory() as folder:
        source = _write_random_3b(Path(folder, "float")) if name == "random-3b" else name
        for scheme in options.schemes or (("w4a8",) if options.quick else ("w8a8", "w4a8")):
            packed = str(Path(folder, scheme))
            for calibration in (False,) if options.quick else (False, True):
                case = f"loading {name} as {scheme}{', calibrated' * calibration}"
                yield from _measure(case, source, {"scheme": scheme, "calibration": calibration}, packed)
            yield from _measure(f"reopening {name} as {scheme}", packed, None, None, name == MODEL)


def _measure(
    case: str, source: str, config: dict[str, Any] | None, save_to: str | None, has_deadline: bool = False
) -> Iterator[Result]:
    """In a new process, watched from this one, so that no earlier allocation hides a peak."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_load, args=(theirs, source, config, save_to))
    child.start()
    theirs.close()
    base = peak = ours.recv()
    while not ours.poll(0.002):
        peak = max(peak, _anonymous_bytes(child.pid))
    seconds, packed_bytes, largest_bytes = ours.recv()
    child.join()
    bound = SLACK * packed_bytes + largest_bytes
    yield Figure(f"{case}: packed size", packed_bytes / 1e6, "MB")
    yield Figure(f"{case}: peak anonymous memory", (peak - base) / 1e6, "MB", at_most=round(bound / 1e6))
    yield Figure(f"{case}: time", seconds, "s", at_most=2 if has_deadline else None)


def _anonymous_bytes(pid: int | str | None) -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _load(parent: Connection, source: str, config: dict[str, Any] | None, save_to: str | None) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    architecture = type(transformers.AutoConfig.from_pretrained(source))
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[architecture]
    options = {"quantization_config": torch_rknn.RknnConfig(**config)} if config else {}
    parent.send(_anonymous_bytes("self"))
    start = time.perf_counter()
    model = model_class.from_pretrained(source, **options)
    seconds = time.perf_counter() - start
    report = torch_rknn.report(model)
    parent.send((seconds, report.bytes, max(entry.float_bytes for entry in report.entries)))
    if save_to:
        model.save_pretrained(save_to)


def _write_random_3b(folder: Path) -> str:
    """The shapes of Llama 3.2 3B, one tensor a shard, so that this process never holds the model either."""
    import transformers
    from safetensors.torch import save_file

    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 128256}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8}
    config = transformers.AutoConfig.for_model(
        "llama", tie_word_embeddings=True, dtype="bfloat16", **sizes, **heads
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    noise = torch.randn(1_000_003).mul_(0.02).bfloat16()  # drawing all 3 billion would take minutes
    shards: dict[str, str] = {}
    for key, parameter in model.named_parameters():
        values = noise.roll(len(shards)).repeat(-(-parameter.numel() // len(noise)))[: parameter.numel()]
        values = values.view(parameter.shape) if parameter.dim() == 2 else torch.ones_like(values)
        shards[key] = f"{key}.safetensors"
        save_file({key: values}, folder / shards[key], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return str(folder)
