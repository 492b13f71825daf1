"""How a layer's weight is recast before rounding: its balance, signs, rotation and error feedback.

Balance and signs use only operations that IEEE 754 rounds exactly, so every machine packs the same bytes.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

GROUP = 32  # kGroupK and kMaxRotation of csrc/core/format.h
MAX_ROTATION = 512

# Every channel gets this share of the median energy on top of its own. So one that was silent during
# calibration keeps accurate weights, and a column of zeros a finite balance.
_ENERGY_FLOOR = 1 / 32
_ENERGY_RANGE = 2.0**40  # the largest counts as at most this many medians, so that scales fit float32
# Error feedback fits the noise of a Gram matrix from few rows, so damping grows with k / rows.
_DAMPING, _DAMPING_PER_DIMENSION = 0.02, 3


@dataclass
class Statistics:
    """What calibration saw of a layer's inputs."""

    rows: int
    energies: Tensor  # [k], each channel's sum of squares
    gram: Tensor | None = None  # [k, k], the sum of outer products; given, it turns error feedback on

    def check(self, k: int) -> None:
        for values, shape in ((self.energies, [k]), (self.gram, [k, k])):
            if values is not None and list(values.shape) != shape:
                raise ValueError(f"expected statistics of shape {shape}, got {list(values.shape)}")
        if not (self.energies.isfinite() & (self.energies >= 0)).all():
            raise ValueError("expected finite calibration inputs, but this layer met an infinity or NaN")


def padded(k: int) -> int:
    return -(-k // GROUP) * GROUP


def rotation_block(k: int) -> int:
    return math.gcd(padded(k), MAX_ROTATION)


def _relative(energies: np.ndarray) -> np.ndarray:
    """In medians: a few massive activations can be all of the mean."""
    live = np.sort(energies[energies > 0])
    if not len(live):
        return np.ones_like(energies)
    return energies / max(live[len(live) // 2], live[-1] / _ENERGY_RANGE) + _ENERGY_FLOOR


def choose_balance(weight_energies: Tensor, statistics: Statistics | None, four_bits: bool) -> np.ndarray:
    """The factor for each input channel, padding included. Its weights are divided by the same.

    After the rotation, rounding noise grows with the inputs' energy times the weights'. That product is
    least when each channel has the same share of both.
    """
    ratio = _relative(weight_energies.numpy())
    if statistics is not None:
        inputs = _relative(statistics.energies.double().numpy())
        # Error feedback already spares the strong inputs. Half the balance is then best for 4-bit weights,
        # whose noise drowns that of the activations.
        ratio = ratio / (np.sqrt(inputs) if four_bits and statistics.gram is not None else inputs)
    return np.pad(np.sqrt(np.sqrt(ratio)), (0, padded(len(ratio)) - len(ratio)), constant_values=1)


def with_signs(magnitudes: np.ndarray, seed: int) -> Tensor:
    stream = hashlib.shake_128(str(seed).encode()).digest(len(magnitudes) // 8)
    negative = np.unpackbits(np.frombuffer(stream, np.uint8))
    return torch.from_numpy(np.where(negative, -magnitudes, magnitudes).astype(np.float32))


def feedback_matrix(gram: Tensor, rows: int, input_scales: Tensor) -> Tensor | None:
    """The factors that csrc/quantize/weights.h describes, in one new matrix; None if every input was zero."""
    k, size = len(gram), len(input_scales)
    if not gram.diagonal().any():
        return None
    hessian = input_scales.new_zeros(size, size)
    hessian[:k, :k] = gram
    hessian.div_(hessian.diagonal().max()).mul_(input_scales).mul_(input_scales[:, None])
    block = rotation_block(k)
    hadamard = hessian.new_ones(1, 1)
    while len(hadamard) < block:
        hadamard = torch.kron(hessian.new_tensor([[1, 1], [1, -1]]), hadamard)
    for band in hessian.split(block):
        band.copy_(hadamard @ (band.view(-1, block) @ hadamard).view_as(band))
    hessian.div_(hessian.diagonal().mean()).diagonal().add_(_DAMPING + _DAMPING_PER_DIMENSION * k / rows)
    torch.linalg.cholesky(hessian.mT, out=hessian.mT)  # column-major, so LAPACK works in place
    pivots = hessian.diagonal().clone()
    hessian.div_(pivots[:, None]).diagonal().copy_(pivots.square())
    return hessian
