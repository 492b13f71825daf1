"""The machine that the figures come from."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

import torch_rknn

_PACKAGES = {"torch", "transformers", "onnxruntime", "llama_cpp_python"}


def cpu_name() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()


def describe_machine() -> dict[str, str]:
    return {
        "cpu": cpu_name(),
        "kernel set": torch_rknn.kernel_set(),
        "threads": str(torch.get_num_threads()),
        **{d.name: d.version for name in sorted(_PACKAGES) for d in metadata.distributions(name=name)},
    }


def largest_cache_bytes() -> int:
    """At least 4 MB, as boards' kernels often omit the sizes; RK3588's L3 holds 3 MB."""
    sizes = Path("/sys/devices/system/cpu").glob("cpu*/cache/index*/size")
    return max([4 << 20, *(int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes)])
