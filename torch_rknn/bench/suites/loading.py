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
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import torch_rknn
from torch_rknn.bench import Figure, Options, Result, Skipped
from torch_rknn.bench.suites.accuracy import SETTINGS, settings_for

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SLACK = 1.15  # peak memory may be this many packed models, plus the largest float layer
PARTS = (*SETTINGS, "reopen")
_SPAWN = multiprocessing.get_context("spawn")


def run(options: Options) -> Iterator[Result]:
    if not importlib.util.find_spec("transformers"):
        yield Skipped("loading", "transformers is not installed")
        return
    name = options.model or MODEL
    with tempfile.TemporaryDirectory() as folder:
        source = _write_random_3b(Path(folder, "float")) if name == "random-3b" else name
        for scheme in options.schemes or (("w4a8",) if options.quick else ("w8a8", "w4a8")):
            label = f"{name.rpartition('/')[2]} {scheme}"
            for setting in settings_for(scheme, options):
                arguments = {"scheme": scheme, **SETTINGS[setting].arguments}
                yield from _peak_memory(f"{label} {setting}", source, arguments)
            if options.wants("reopen"):
                packed = str(Path(folder, scheme))
                _convert(source, scheme, packed)
                with ProcessPoolExecutor(1, _SPAWN) as fresh:
                    seconds = fresh.submit(_reopen, packed).result()
                yield Figure(
                    f"{label}: reopen and run a token", seconds, "s", at_most=2 if name == MODEL else None
                )


def _peak_memory(case: str, source: str, arguments: dict[str, Any]) -> Iterator[Result]:
    """In a new process, watched from this one, so that no earlier allocation hides a peak."""
    ours, theirs = _SPAWN.Pipe()
    child = _SPAWN.Process(target=_load, args=(theirs, source, arguments))
    child.start()
    theirs.close()
    base = peak = ours.recv()
    while not ours.poll(0.002):
        peak = max(peak, _anonymous_bytes(child.pid))
    seconds, packed_bytes, allowance_bytes = ours.recv()
    child.join()
    bound = SLACK * packed_bytes + allowance_bytes
    yield Figure(f"{case}: packed size", packed_bytes / 1e6, "MB")
    yield Figure(f"{case}: peak anonymous memory", (peak - base) / 1e6, "MB", at_most=round(bound / 1e6))
    yield Figure(f"{case}: load", seconds, "CPU s")


def _anonymous_bytes(pid: int | str | None) -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _model_class(source: str) -> Any:
    """Does all the imports that loading needs."""
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(source))]


def _load(parent: Connection, source: str, arguments: dict[str, Any]) -> None:
    model_class, config = _model_class(source), torch_rknn.RknnConfig(**arguments)
    parent.send(_anonymous_bytes("self"))
    start = time.process_time()
    model = model_class.from_pretrained(source, quantization_config=config)
    seconds = time.process_time() - start
    report = torch_rknn.report(model)
    allowance = max(entry.float_bytes for entry in report.entries)
    if config.error_feedback:  # one block's statistics: a float32 [k, k] for each of its layers
        allowance += sum(4 * entry.shape[-1] ** 2 for entry in report.packed if ".0." in entry.names[0])
    parent.send((seconds, report.bytes, allowance))


def _convert(source: str, scheme: str, folder: str) -> None:
    config = torch_rknn.RknnConfig(scheme, calibration=False)
    _model_class(source).from_pretrained(source, quantization_config=config).save_pretrained(folder)


def _reopen(folder: str) -> float:
    """The file is mapped, so only a token shows that all of it has been read."""
    model_class, start = _model_class(folder), time.perf_counter()
    with torch.no_grad():
        model_class.from_pretrained(folder)(torch.zeros(1, 1, dtype=torch.long))
    return time.perf_counter() - start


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
