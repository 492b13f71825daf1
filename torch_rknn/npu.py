"""The NPU engine: where weights live, its settings, and what ran where and why."""

import torch
from torch import Tensor

from torch_rknn._native import control


def _span(blob: Tensor) -> str:
    if blob.dtype != torch.int8 or blob.dim() != 1 or not blob.is_contiguous() or not blob.is_cpu:
        raise ValueError(
            "expected a packed tensor, which is flat, contiguous int8 on the CPU, "
            f"got {blob.dtype} of shape {list(blob.shape)} on {blob.device}"
        )
    return f"{blob.data_ptr()} {blob.numel()}"


def place(blob: Tensor) -> Tensor:
    """`blob` tiled for this chip and in NPU memory, or itself where no NPU would read it in place."""
    return blob


def neutral(blob: Tensor) -> Tensor:
    """`blob` in ordinary memory and in the tiling of checkpoints; itself if it already is."""
    if blob.is_meta or control("npu_is_neutral", _span(blob)):
        return blob
    copy = torch.empty_like(blob)
    control("npu_copy_neutral", f"{_span(blob)} {copy.data_ptr()}")
    return copy
