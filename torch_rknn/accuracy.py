"""Measures what packing cost a model, on the user's own inputs."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_rknn.layers.linear import Linear
from torch_rknn.samples import Call, Sample, as_calls, evaluating, first_input, is_causal_lm

_CHUNK_LOGITS = 1 << 20
_IGNORED_LABEL = -100
_LAYERS_SHOWN = 5


@dataclass(frozen=True)
class Accuracy:
    """A figure that does not apply is None: the first two need logits, and perplexity needs targets."""

    kl: float | None  # of the packed model's predictions from the original's, in nats per prediction
    top1_agreement: float | None
    perplexity: float | None
    original_perplexity: float | None
    output_error: float  # |packed - original| / |original|
    layers: dict[str, float]  # the same for each packed layer alone, on the original's inputs; worst first

    def __str__(self) -> str:
        lines = []
        if self.kl is not None:
            lines += [f"KL divergence    {self.kl:.3g}", f"top-1 agreement  {self.top1_agreement:.1%}"]
        if self.perplexity is not None:
            lines.append(f"perplexity       {self.perplexity:.2f} (original {self.original_perplexity:.2f})")
        lines.append(f"output error     {self.output_error:.2%}")
        if self.layers:
            lines.append("layers that lose most")
            lines += [f"  {error:6.2%}  {name}" for name, error in list(self.layers.items())[:_LAYERS_SHOWN]]
        return "\n".join(lines)


def compare(original: nn.Module, packed: nn.Module, samples: Iterable[Sample]) -> Accuracy:
    """Runs both models on `samples`, which take the same forms as `calibration=`.

    The logits are the output's `logits`, or else the output itself if it is a tensor, or a tuple's first
    item. Perplexity is that of the next token for a causal LM, and of a sample's `labels` for other models.
    """
    if original is packed:
        raise ValueError(
            "expected two models, got the same one twice: swap_linear works in place, so pack a copy"
        )
    calls = as_calls(samples)
    scores = _Scores()
    layers: dict[str, _Distance] = defaultdict(_Distance)
    originals = dict(original.named_modules(remove_duplicate=False))
    pairs = {
        name: (originals[name], layer)
        for name, layer in packed.named_modules()
        if isinstance(layer, Linear) and name in originals and originals[name] is not layer
    }

    def check_layer(
        name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Any
    ) -> None:
        rows = first_input(args, kwargs)
        if isinstance(expected, Tensor) and rows.numel():
            layers[name].add(first_input((expected,), {}), pairs[name][1](rows))

    with evaluating(original), evaluating(packed), contextlib.ExitStack() as hooks:
        for name, (layer, _) in pairs.items():
            hooks.enter_context(
                layer.register_forward_hook(functools.partial(check_layer, name), with_kwargs=True)
            )
        for call in calls:
            scores.add(original, call, call.run(original), call.run(packed))
    errors = {name: distance.relative() for name, distance in layers.items()}
    worst_first = sorted(
        errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name], reverse=True
    )
    return scores.accuracy({name: errors[name] for name in worst_first})


class _Distance:
    def __init__(self) -> None:
        self.error = self.size = 0.0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        rows = max(1, _CHUNK_LOGITS // max(1, expected.shape[1]))
        for want, got in zip(expected.split(rows), actual.split(rows), strict=True):
            kept = want.isfinite()  # a model may rule a class out with -inf
            self.error += float(torch.where(kept, got.float() - want.float(), 0).square().sum())
            self.size += float(torch.where(kept, want.float(), 0).square().sum())

    def relative(self) -> float:
        return math.sqrt(self.error / self.size) if self.size else math.inf if self.error else 0.0


class _Scores:
    """Running totals over the outputs of two models."""

    def __init__(self) -> None:
        self.distance = _Distance()
        self.predictions = self.agreed = self.targets = 0
        self.kl = self.loss = self.original_loss = 0.0

    def add(self, model: nn.Module, call: Call, original_output: Any, packed_output: Any) -> None:
        (expected, are_logits), (actual, _) = _main_tensor(original_output), _main_tensor(packed_output)
        if expected.shape != actual.shape:
            raise ValueError(
                f"expected outputs of one shape, got {list(expected.shape)} and {list(actual.shape)}"
            )
        kept, targets = _positions(model, call, expected.shape[:-1])
        expected, actual = first_input((expected,), {}), first_input((actual,), {})
        for rows in kept.flatten().nonzero()[:, 0].split(max(1, _CHUNK_LOGITS // expected.shape[1])):
            want, got = expected[rows], actual[rows]
            self.distance.add(want, got)
            if are_logits and want.shape[1] > 1:
                self._add_logits(want, got, targets.flatten()[rows])

    def _add_logits(self, expected: Tensor, actual: Tensor, targets: Tensor) -> None:
        self.predictions += len(expected)
        self.agreed += int((expected.argmax(1) == actual.argmax(1)).sum())
        # float64, as fp16 weights move a log-probability by less than float32 resolves.
        want, got = expected.log_softmax(1, dtype=torch.float64), actual.log_softmax(1, dtype=torch.float64)
        self.kl += float(torch.where(want.isneginf(), 0, want.exp() * (want - got)).sum())
        self.targets += int((targets != _IGNORED_LABEL).sum())
        self.loss += float(nn.functional.nll_loss(got, targets, reduction="sum"))
        self.original_loss += float(nn.functional.nll_loss(want, targets, reduction="sum"))

    def accuracy(self, layers: dict[str, float]) -> Accuracy:
        def perplexity(loss: float) -> float | None:
            return (
                float(torch.tensor(loss / self.targets, dtype=torch.float64).exp()) if self.targets else None
            )

        return Accuracy(
            kl=self.kl / self.predictions if self.predictions else None,
            top1_agreement=self.agreed / self.predictions if self.predictions else None,
            perplexity=perplexity(self.loss),
            original_perplexity=perplexity(self.original_loss),
            output_error=self.distance.relative(),
            layers=layers,
        )


def _main_tensor(output: Any) -> tuple[Tensor, bool]:
    """The part of a model's output to compare, and whether it counts as logits."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    values = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, tuple | list)
        else [output]
    )
    for value in values:
        if isinstance(value, Tensor) and value.is_floating_point() and value.dim():  # not a loss
            return value, not isinstance(output, Mapping)
    raise TypeError(f"expected an output that is or holds a float tensor, got {type(output).__name__}")


def _positions(model: nn.Module, call: Call, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Which outputs are not padding, and the class that each should predict."""

    def given(value: Any) -> Tensor | None:
        return value if isinstance(value, Tensor) and value.shape == shape else None

    config = getattr(model, "config", None)
    prefix = "decoder_" if getattr(config, "is_encoder_decoder", False) else ""
    causal = is_causal_lm(model)
    mask = given(call.kwargs.get(f"{prefix}attention_mask"))
    kept = torch.ones(shape, dtype=torch.bool) if mask is None else mask.bool()
    labels = given(call.kwargs.get("labels"))
    if causal and labels is None:
        labels = given(call.args[0] if call.args else call.kwargs.get("input_ids"))
    targets = torch.full(shape, _IGNORED_LABEL)
    if labels is not None and not labels.is_floating_point():
        if causal:
            targets[..., :-1] = torch.where(kept, labels, _IGNORED_LABEL)[..., 1:]
        else:
            targets[...] = labels
    return kept, targets
