"""PyTorch inference on Rockchip boards: the NPU and tuned CPU kernels."""

from torch_rknn._native import kernel_set, kernel_sets

__all__ = ["kernel_set", "kernel_sets"]
