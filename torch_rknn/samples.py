"""Sample inputs, for calibration and comparison: how they are given, run and made."""

import contextlib
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

# One call of the model: its only argument, its positional arguments, or its keyword arguments.
Sample = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module) -> Any:
        """With no key-value cache, which would only take memory."""
        defaults = {"use_cache": False} if _takes_use_cache(model, len(self.args)) else {}
        return model(*self.args, **(defaults | self.kwargs))


def _takes_use_cache(model: nn.Module, positional: int) -> bool:
    return "use_cache" in list(inspect.signature(model.forward).parameters)[positional:]


def as_calls(samples: Iterable[Sample] | Tensor | Mapping[str, Any]) -> list[Call]:
    """A bare tensor or mapping is one sample: iterating over it would give rows or keys."""
    calls = []
    for sample in [samples] if isinstance(samples, Tensor | Mapping | str) else samples:
        if isinstance(sample, Mapping):
            calls.append(Call((), dict(sample)))
        elif isinstance(sample, Tensor | tuple | list):
            calls.append(Call((sample,) if isinstance(sample, Tensor) else tuple(sample), {}))
        else:
            raise TypeError(
                "expected each sample to be a tensor, a tuple of arguments or a dict of keyword arguments, "
                f"got {type(sample).__name__}" + (": tokenize it first" if isinstance(sample, str) else "")
            )
    if not calls:
        raise ValueError("expected at least one sample, got none")
    return calls


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, with no gradients and no compilation. Every module gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes:
            module.training = training


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """What a hooked layer was called on, as [rows, k]."""
    tensor = args[0] if args else next(iter(kwargs.values()))
    if tensor.is_nested:
        return torch.cat([part.flatten(0, -2) for part in tensor.unbind()])
    return torch.atleast_2d(tensor).flatten(0, -2)


def is_causal_lm(model: Any) -> bool:
    """Whether it is a transformers model that continues token ids."""
    return (
        hasattr(model, "can_generate")
        and model.can_generate()
        and model.main_input_name == "input_ids"
        and not getattr(model.config, "is_encoder_decoder", False)
    )


def text_samples(tokenizer: Any, text: str, count: int = 4, length: int = 512) -> list[dict[str, Tensor]]:
    """The first `count` runs of `length` tokens of `text`, or as many as it has."""
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][: count * length]
    if len(tokens) < 2:
        raise ValueError(f"expected a text of at least 2 tokens, got {len(tokens)}")
    return [{"input_ids": run[None]} for run in torch.tensor(tokens).split(length)]


_PASSAGE_TOKENS = 128
_PASSAGES_PER_BATCH = 8  # bounds the key-value cache at 1024 tokens
_SAMPLE_TOKENS = 512
_POSITION_OFFSET = 2
_ERROR_FEEDBACK_BATCHES = 8


def default_samples(model: Any, *, error_feedback: bool = False) -> list[Sample]:
    """Text that a causal LM writes itself, from random first tokens; nothing for any other model.

    This needs no tokenizer and no corpus, and is in the languages that the model knows.
    """
    if not is_causal_lm(model):
        return []
    config = model.config.get_text_config(decoder=True)
    positions = getattr(config, "max_position_embeddings", None) or 0
    # Some models count positions from after their padding token, and some have no limit.
    length = min(positions - _POSITION_OFFSET, _SAMPLE_TOKENS) if positions > 0 else _SAMPLE_TOKENS
    batches = _ERROR_FEEDBACK_BATCHES if error_feedback else 1
    try:
        tokens = _write_passages(model, config.vocab_size, min(length, _PASSAGE_TOKENS), batches)
    except Exception as error:  # any model's own code runs here, and the model is usable uncalibrated
        warnings.warn(
            f"not calibrated, as the model could not write text ({error!r}): pass calibration=[...]",
            stacklevel=2,
        )
        return []
    return [{"input_ids": run[None]} for run in tokens.flatten().split(length)]


def _write_passages(model: Any, vocabulary: int, length: int, batches: int) -> Tensor:
    from transformers import GenerationConfig

    # Replaced, not overridden: generate() fills whatever a call leaves unset from the model's own.
    own_settings = model.generation_config
    # No top-k, as varied text calibrates better than likely text.
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length - 1)
    bar = tqdm(desc="Writing calibration text", total=batches * length, disable=None, leave=False, delay=0.5)
    steps = SimpleNamespace(put=lambda _: bar.update(), end=lambda: None)
    try:
        with bar, evaluating(model), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            starts = torch.randint(vocabulary, (batches, _PASSAGES_PER_BATCH, 1))
            return torch.cat(
                [
                    model.generate(first, attention_mask=torch.ones_like(first), streamer=steps)
                    for first in starts
                ]
            )
    finally:
        model.generation_config = own_settings
