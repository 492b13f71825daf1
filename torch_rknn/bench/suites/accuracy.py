"""KL divergence from fp32 beside llama.cpp's arithmetic, and the time that each setting takes to load.

It scores the first 4 x 512 tokens of `--text`. The models calibrate on text that they write themselves.
Times are processor seconds summed over all threads, so two cores wait about half as long.
"""

import copy
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_rknn
from torch_rknn.bench import Figure, Options, Result, Skipped
from torch_rknn.samples import text_samples

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
)
PEERS = {"w8a8": "Q8_0", "w4a8": "Q4_0"}


class Setting(NamedTuple):
    arguments: dict[str, Any]  # of RknnConfig
    most_seconds: float | None
    most_kl: dict[str, float]  # for each scheme, as a share of its peer's


SETTINGS = {
    "uncalibrated": Setting({"calibration": False}, None, {"w8a8": 1.1, "w4a8": 1.0}),
    "default": Setting({}, 60, {"w8a8": 0.5, "w4a8": 0.5}),
    "feedback": Setting({"error_feedback": True}, 600, {"w4a8": 0.3}),
}
PARTS = tuple(SETTINGS)


def settings_for(scheme: str, options: Options) -> list[str]:
    """Error feedback takes minutes, so it runs only where it has a target."""
    with_feedback = scheme in SETTINGS["feedback"].most_kl and not options.quick
    return [name for name in SETTINGS if options.wants(name) and (name != "feedback" or with_feedback)]


def run(options: Options) -> Iterator[Result]:
    if options.text is None:
        yield Skipped("accuracy", "needs --text FILE, such as WikiText-2's validation split")
        return
    for name in [options.model] if options.model else MODELS[: 1 if options.quick else None]:
        yield from _score_model(name, options.text.read_text(encoding="utf-8-sig"), options)


def _score_model(name: str, text: str, options: Options) -> Iterator[Result]:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    samples = text_samples(AutoTokenizer.from_pretrained(name), text, count=1 if options.quick else 4)
    reference = _Recorded(original, samples)
    for scheme, peer in PEERS.items():
        if options.schemes and scheme not in options.schemes:
            continue
        label = f"{name.rpartition('/')[2]} {scheme}"
        peer_model, peer_bits = _in_ggml_arithmetic(original, peer)
        peer_kl = torch_rknn.compare(reference, peer_model, samples).kl or 0.0
        del peer_model
        yield Figure(f"{label}: {peer} KL", peer_kl)
        yield Figure(f"{label}: {peer} size", peer_bits, "bits")
        for setting in settings_for(scheme, options):
            arguments, most_seconds, targets = SETTINGS[setting]
            start = time.process_time()
            config = torch_rknn.RknnConfig(scheme, **arguments)
            packed = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, quantization_config=config
            )
            yield Figure(
                f"{label} {setting}: load", time.process_time() - start, "CPU s", at_most=most_seconds
            )
            yield Figure(f"{label} {setting}: size", _bits_per_weight(packed), "bits", at_most=peer_bits)
            accuracy = torch_rknn.compare(reference, packed, samples)
            yield Figure(f"{label} {setting}: KL", accuracy.kl or 0.0)
            yield Figure(
                f"{label} {setting}: KL / {peer}'s",
                (accuracy.kl or 0.0) / peer_kl,
                "x",
                at_most=targets[scheme],
            )
            yield Figure(f"{label} {setting}: top-1 agreement", 100 * (accuracy.top1_agreement or 0.0), "%")


class _Recorded(nn.Module):
    """Gives a model's logits on the samples again, without running it for each comparison."""

    def __init__(self, model: nn.Module, samples: list[dict[str, Tensor]]) -> None:
        super().__init__()
        self.logits = {sample["input_ids"]: model(**sample).logits for sample in samples}

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.logits[input_ids]


def _bits_per_weight(model: nn.Module) -> float:
    layers = [module for module in model.modules() if isinstance(module, torch_rknn.Linear)]
    return 8 * sum(layer.packed.nbytes for layer in layers) / sum(layer.weight.numel() for layer in layers)


def _in_ggml_arithmetic(original: Any, type_name: str) -> tuple[nn.Module, float]:
    """A float copy that rounds as llama.cpp does, and its bits per weight.

    Inputs go to Q8_0, and so do the head and a table that is tied to it.
    """
    from gguf import GGMLQuantizationType, quants
    from transformers.pytorch_utils import Conv1D

    def rounded(values: Tensor, name: str) -> tuple[Tensor, int]:
        stored = quants.quantize(values.contiguous().numpy(), GGMLQuantizationType[name])
        return torch.from_numpy(quants.dequantize(stored, GGMLQuantizationType[name])), stored.nbytes

    model, total_bytes, weights = copy.deepcopy(original), 0, 0
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            values, size = rounded(weight, "Q8_0" if layer is model.get_output_embeddings() else type_name)
            weight.copy_(values)
            layer.register_forward_pre_hook(lambda _, args: rounded(args[0], "Q8_0")[0])
            total_bytes, weights = total_bytes + size, weights + weight.numel()
    return model, 8 * total_bytes / weights
