"""PyTorch inference on Rockchip boards: the NPU and tuned CPU kernels."""

from typing import TYPE_CHECKING, Any

from torch_rknn import layout
from torch_rknn._native import kernel_set, kernel_sets
from torch_rknn.accuracy import compare
from torch_rknn.cores import use_big_cores
from torch_rknn.hf import register_plugins as _register_plugins
from torch_rknn.layers.linear import Embedding, Linear
from torch_rknn.operators import quantize_multiplier, validate
from torch_rknn.reporting import report
from torch_rknn.swap import swap_linear

if TYPE_CHECKING:
    from torch_rknn.hf.quantizer import RknnConfig as RknnConfig

__all__ = [
    "Embedding",
    "Linear",
    "compare",
    "kernel_set",
    "kernel_sets",
    "layout",
    "quantize_multiplier",
    "report",
    "swap_linear",
    "use_big_cores",
    "validate",
]

_register_plugins()


def __getattr__(name: str) -> Any:
    if name == "RknnConfig":  # imports transformers, which is optional and slow
        from torch_rknn.hf.quantizer import RknnConfig

        return RknnConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
