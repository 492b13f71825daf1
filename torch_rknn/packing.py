"""Between a float weight, [n, k], and the flat int8 tensor that csrc/core/format.h describes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_rknn import balance
from torch_rknn._native import control
from torch_rknn.balance import Statistics
from torch_rknn.schemes import SCHEMES, Encoding, Scheme, find_scheme

_HEADER_BYTES = 64  # the input scales follow
_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SCHEME_OF = {(int(scheme.encoding), scheme.float_activations): scheme for scheme in SCHEMES.values()}


class Header(NamedTuple):
    n: int
    k: int
    scheme: Scheme


def packed_size(n: int, k: int, scheme: str | Scheme) -> int:
    """The length of what `pack_weight` returns. Raises if the scheme cannot hold the shape."""
    scheme = find_scheme(scheme)
    return control("packed_size", f"{n:d} {k:d} {scheme.encoding:d} {scheme.float_activations:d}")


def read_header(blob: Tensor) -> Header:
    """Raises unless `blob` is a whole packed weight of a format that this version reads."""
    _check_on_cpu(blob, "a packed weight")
    n, k, encoding, float_activations = torch.ops.rknn._read_header.default(blob)
    return Header(n, k, _SCHEME_OF[encoding, float_activations])


def pack_weight(
    weight: Tensor,
    scheme: str | Scheme,
    *,
    statistics: Statistics | None = None,
    seed: int = 0,
) -> Tensor:
    """Packs `weight`, of any strides, without copying it.

    `statistics` come from calibration, and `seed` picks the rotation's signs. The same arguments give the
    same bytes on every machine; error feedback is the exception, as it goes through LAPACK.
    """
    scheme = find_scheme(scheme)
    energies = _column_energies(weight, scheme)
    if scheme.encoding is Encoding.FLOAT16:
        return _pack(weight, scheme)
    k = weight.shape[1]
    if statistics is not None:
        statistics.check(k)
    factors = balance.choose_balance(energies, statistics, four_bits=scheme.encoding is Encoding.STEPPED4)
    input_scales = balance.with_signs(factors / math.sqrt(balance.rotation_block(k)), seed)
    if statistics is None or statistics.gram is None:
        return _pack(weight, scheme, input_scales)
    return _pack(
        weight, scheme, input_scales, balance.feedback_matrix(statistics.gram, statistics.rows, input_scales)
    )


def repack_weight(blob: Tensor, weight: Tensor, seed: int) -> Tensor:
    """Packs new values with the scheme and balance of `blob`, so that its calibration still serves."""
    n, k, scheme = read_header(blob)
    if weight.shape != (n, k):
        raise ValueError(f"expected a weight of shape {[n, k]}, got {list(weight.shape)}")
    _column_energies(weight, scheme)
    if scheme.encoding is Encoding.FLOAT16:
        return _pack(weight, scheme)
    input_scales = blob.numpy()[_HEADER_BYTES:][: 4 * balance.padded(k)].view(np.float32)
    return _pack(weight, scheme, balance.with_signs(np.abs(input_scales), seed))


def channel_scales(blob: Tensor) -> Tensor:
    """The factor of each row of the weight, as a view of `blob`."""
    n, k, scheme = read_header(blob)
    input_scales = 0 if scheme.encoding is Encoding.FLOAT16 else balance.padded(k)
    return blob[_HEADER_BYTES + 4 * input_scales :][: 4 * n].view(torch.float32)


def unpack_weight(blob: Tensor, dtype: torch.dtype = torch.float32, rows: Tensor | None = None) -> Tensor:
    """The [n, k] weight that `blob` stands for, or the rows of it that an integer tensor indexes."""
    n, k, _ = read_header(blob)
    indices = torch.arange(n, device="cpu") if rows is None else torch.as_tensor(rows, device="cpu")
    stored = dtype if dtype in _FLOAT_DTYPES else torch.float32
    return torch.ops.rknn.embedding.default(indices, blob, k, stored).to(dtype)


def _check_on_cpu(tensor: Tensor, name: str) -> None:
    if tensor.device.type != "cpu":
        raise ValueError(f"expected {name} on the CPU, got one on {tensor.device}")


def _pack(
    weight: Tensor, scheme: Scheme, input_scales: Tensor | None = None, feedback: Tensor | None = None
) -> Tensor:
    rotation = 0 if input_scales is None else balance.rotation_block(weight.shape[1])
    return torch.ops.rknn._pack_weight.default(
        weight.detach(), int(scheme.encoding), scheme.float_activations, input_scales, rotation, feedback
    )


def _column_energies(weight: Tensor, scheme: Scheme) -> Tensor:
    """Raises unless `scheme` can hold the weight."""
    _check_on_cpu(weight, "a weight")
    if weight.dim() != 2 or weight.dtype not in _FLOAT_DTYPES:
        raise ValueError(
            "expected a weight of shape [n, k] in float32, float16 or bfloat16, "
            f"got shape {list(weight.shape)} in {weight.dtype}"
        )
    weight = weight.detach()
    packed_size(weight.shape[0], weight.shape[1], scheme)
    energies = torch.empty(weight.shape[1], dtype=torch.float64, device="cpu")
    torch.ops.rknn._column_energies.default(weight, energies)
    if not energies.sum().isfinite():
        column = int(energies.isfinite().logical_not().nonzero()[0])
        row = int(weight[:, column].isfinite().logical_not().nonzero()[0])
        raise ValueError(f"expected finite weights, got {float(weight[row, column])} at [{row}, {column}]")
    return energies


@torch.library.register_fake("rknn::embedding")
def _embedding_fake(indices: Tensor, weight: Tensor, embedding_dim: int, dtype: torch.dtype) -> Tensor:
    return weight.new_empty((*indices.shape, embedding_dim), dtype=dtype)
