"""Companions of the operators in torch.ops.rknn: fixed-point scales, and checking without running."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_rknn import npu
from torch_rknn._fakes import product_sizes
from torch_rknn.layout import find_chip

_ENCODINGS = ("int8", "float16", "int4")  # in the order of csrc/core/chips.h


def quantize_multiplier(scale: float | Tensor) -> tuple[Tensor, Tensor]:
    """The int32 `multiplier` and `shift` for `qmatmul`, with scale = multiplier * 2 ** (shift - 31).

    A scale below 2 ** -32 turns every int32 into 0, and gives zeros.
    """
    real = torch.as_tensor(scale, dtype=torch.float64)
    fraction, shift = torch.frexp(real)
    multiplier = torch.floor(fraction * 2**31 + 0.5)
    carried = multiplier == 2**31
    multiplier, shift = torch.where(carried, 2**30, multiplier), shift + carried
    valid = real.isfinite() & (real >= 0) & (shift <= 30)
    if not valid.all():
        raise ValueError(f"expected a scale from 0 to below 2 ** 30, got {real[~valid][0].item()}")
    visible = shift >= -31
    return (multiplier * visible).int(), (shift * visible).int()


@dataclass(frozen=True)
class Validation:
    """True if the call is valid. `reason` says why it is not, or else why the NPU would not run it."""

    valid: bool
    reason: str
    engine: str | None = None
    padded: tuple[int, int, int] | None = None  # M, K and N of one product
    out_shape: torch.Size | None = None
    out_dtype: torch.dtype | None = None

    def __bool__(self) -> bool:
        return self.valid


def _rows_per_product(a: Tensor, b: Tensor, is_native: bool) -> int:
    """Consecutive matrices of `a` that meet the same b run as one."""
    a_batch = a.shape[: -3 if is_native else -2]
    shared = next((back for back, size in enumerate(reversed(b.shape[:-2])) if size != 1), len(a_batch))
    return math.prod([*a_batch[max(len(a_batch) - shared, 0) :], *a.shape[-2:-1]])


def validate(operator: str, a: Tensor, b: Tensor, *, chip: str | None = None, **options: Any) -> Validation:
    """Checks a call of "matmul" or "qmatmul" for `chip` (by default this machine) without running it.

    The tensors may be on the meta device. Their values are not checked.
    """
    if operator not in ("matmul", "qmatmul"):
        raise ValueError(f'expected the operator "matmul" or "qmatmul", got {operator!r}')
    if chip is not None:
        find_chip(chip)
    try:
        findings = getattr(torch.ops.rknn, f"_check_{operator}").default(a.detach().to("meta"), b, **options)
    except RuntimeError as error:
        return Validation(False, str(error))

    _, k, n, encoding, is_packed = findings.shape
    m = _rows_per_product(a, b, bool(options.get("ac_layout")))
    if is_packed:
        options["b_shape"] = (n, k) if options.get("trans_b") else (k, n)
    result = torch.Size(product_sizes(findings.dtype, a, b, **options)), findings.dtype
    if a.dtype in (torch.float32, torch.bfloat16):
        return Validation(True, f"no NPU multiplies {a.dtype}", "cpu", (m, k, n), *result)
    is_grouped = options.get("group_size") is not None
    plan = npu.plan(
        m,
        k,
        n,
        activations="float" if a.is_floating_point() or is_grouped else "int8",
        weights=_ENCODINGS[encoding] if is_packed else "float16" if b.is_floating_point() else "int8",
        packed=bool(is_packed),
        grouped=is_grouped,
        chip=chip,
    )
    return Validation(True, plan.reason, plan.engine, plan.padded, *result)
