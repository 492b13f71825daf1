"""llama.cpp as a peer, built for this CPU from the llama-cpp-python source package at first use.

Ready-made builds will not do: conda-forge's has no AVX2, and is several times slower.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ninja
import torch

_VERSION = "0.3.38"
_HOME = Path(os.environ.get("TORCH_RKNN_PEERS", "build/peers")).absolute()
_SOURCE = _HOME / f"llama_cpp_python-{_VERSION}" / "vendor" / "llama.cpp"
_BUILD = _HOME / "llama.cpp"
_UNNEEDED = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI"]
# Argument parsing, chat templates and HTTP would take longer to optimise than all that is timed.
_UNTIMED = """
cmake_language(DEFER CALL target_compile_options llama-common PRIVATE -O0)
cmake_language(DEFER CALL target_compile_options cpp-httplib PRIVATE -O0)
"""

FORMATS = {"w4a8": "Q4_0", "w8a8": "Q8_0"}


class Unavailable(Exception):
    pass


@dataclass(frozen=True)
class Times:
    """Seconds for the whole prompt, and for one later token."""

    prefill: float
    decode: float


def _call(*command: object) -> str:
    try:
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    except FileNotFoundError as error:
        raise Unavailable(f"{command[0]} is not installed") from error
    except subprocess.CalledProcessError as error:
        last_line = (error.stderr or error.stdout).strip().rpartition("\n")[2]
        raise Unavailable(f"{Path(str(command[0])).name} failed: {last_line}") from error


def _download() -> None:
    source_only = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={_VERSION}"]
    _call(sys.executable, "-m", "pip", "download", "--dest", _HOME, *source_only)
    _call("tar", "-xf", _HOME / f"llama_cpp_python-{_VERSION}.tar.gz", "-C", _HOME)


def _program(name: str) -> Path:
    if not (_BUILD / "bin" / name).exists():
        print(f"building {name} in {_HOME}, once; this takes minutes", file=sys.stderr)
        if not (_BUILD / "build.ninja").exists():
            _download()
        (_HOME / "untimed.cmake").write_text(_UNTIMED)
        settings = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", f"CMAKE_MAKE_PROGRAM={ninja.BIN_DIR}/ninja"]
        settings += [f"CMAKE_PROJECT_llama.cpp_INCLUDE={_HOME}/untimed.cmake"]
        settings += [f"LLAMA_{option}=OFF" for option in _UNNEEDED]
        _call("cmake", "-G", "Ninja", "-S", _SOURCE, "-B", _BUILD, *(f"-D{setting}" for setting in settings))
        _call("cmake", "--build", _BUILD, "-j", torch.get_num_threads(), "--target", name)
    return _BUILD / "bin" / name


def convert(checkpoint: Path, scheme: str) -> Path:
    """The GGUF file that stands beside `scheme`, for a transformers checkpoint folder. It is kept."""
    digest = hashlib.sha256((checkpoint / "config.json").read_bytes()).hexdigest()[:12]
    target = _HOME / f"{digest}-{FORMATS[scheme]}.gguf"  # speed depends on the shapes alone
    quantize = _program("llama-quantize")
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=_HOME) as folder:
            floats, packed = Path(folder, "f16.gguf"), Path(folder, "packed.gguf")
            converter = _SOURCE / "convert_hf_to_gguf.py"
            _call(sys.executable, converter, checkpoint, "--outfile", floats, "--outtype", "f16")
            _call(quantize, floats, packed, FORMATS[scheme])
            packed.rename(target)
    return target


def measure(model: Path, prompt_tokens: int, new_tokens: int) -> Times:
    """Decodes after a prompt, as we do. Each time is the better of flash attention on and off."""

    def seconds(prompt: int, new: int, depth: int) -> float:
        sizes = ["-p", prompt, "-n", new, "-d", depth, "-t", torch.get_num_threads()]
        command = [_program("llama-bench"), "-m", model, *sizes, "-fa", "on,off", "-r", 1, "-o", "json"]
        return min(result["avg_ns"] for result in json.loads(_call(*command))) / 1e9

    return Times(seconds(prompt_tokens, 0, 0), seconds(0, new_tokens, prompt_tokens) / new_tokens)
