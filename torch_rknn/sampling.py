"""Picks the next token from a row of logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sampling:
    """A temperature of zero is greedy. `top_k` (0 for all) narrows the choice first, and then `top_p`.

    Before either, `repetition_penalty` lowers the logit of each token that the text already holds.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise ValueError(f"expected a temperature of at least 0, got {self.temperature}")
        if self.top_k < 0:
            raise ValueError(f"expected a top_k of at least 0, got {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"expected a top_p above 0 and at most 1, got {self.top_p}")
        if not self.repetition_penalty > 0:
            raise ValueError(f"expected a repetition_penalty above 0, got {self.repetition_penalty}")

    def pick(self, logits: np.ndarray, random: np.random.Generator, text: Sequence[int] = ()) -> int:
        if self.repetition_penalty != 1:
            held, logits = np.array(text, np.int64), logits.copy()
            logits[held] *= np.where(logits[held] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        # NumPy, as torch's argmax, topk and sort each cost a good share of a small model's token.
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise RuntimeError(f"expected finite logits, but the model gave {logits[best]}")
        if self.temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        weights = np.exp((logits[tokens] - logits[best]).astype(np.float64) / self.temperature)
        if self.top_p < 1:
            total = weights.sum()
            # Those below this bound weigh less than 1 - top_p together, and need no sorting.
            likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        bounds = weights.cumsum()
        return int(tokens[np.searchsorted(bounds, random.random() * bounds[-1], side="right")])
