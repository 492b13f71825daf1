"""Loads the extension, and reaches its settings and reports (csrc/binding/control.h)."""

import ctypes
import json
from pathlib import Path
from typing import Any

import torch

_PATH = str(Path(__file__).with_name("_C.abi3.so"))
torch.ops.load_library(_PATH)
_LIBRARY = ctypes.CDLL(_PATH)


def control(name: str, argument: str = "") -> Any:
    function = _LIBRARY[f"torch_rknn_{name}"]
    function.restype = ctypes.c_char_p
    answer = function(argument.encode()).decode()
    if answer.startswith("!"):
        raise RuntimeError(answer[1:])
    return json.loads(answer)


def kernel_sets() -> list[str]:
    """The CPU kernel sets that this machine can run, slowest first."""
    return control("kernel_sets")


def kernel_set() -> str:
    """The CPU kernel set in use: the one that `TORCH_RKNN_ISA` names, or else the fastest."""
    return control("kernel_set")
