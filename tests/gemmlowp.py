"""gemmlowp_oracle.cpp, built on Debian's libgemmlowp-dev: the installed one, or one unpacked in build/."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

TESTS = Path(__file__).parent
HEADERS = Path("usr/include/gemmlowp")


def _headers():
    if ("/" / HEADERS).is_dir():
        return "/" / HEADERS
    root = TESTS.parent / "build" / "gemmlowp"
    if not (root / HEADERS).is_dir():
        # Private lists, so that this needs neither root nor an earlier `apt-get update`.
        (root / "lists" / "partial").mkdir(parents=True, exist_ok=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={root}/lists", f"-oDir::Cache={root}"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", "libgemmlowp-dev"], cwd=root, check=True)
        subprocess.run(["dpkg", "-x", next(root.glob("*.deb")), root], check=True)
    return root / HEADERS


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        source, target = TESTS / "gemmlowp_oracle.cpp", f"{folder}/oracle.so"
        subprocess.run(["c++", "-shared", "-fPIC", "-isystem", _headers(), source, "-o", target], check=True)
        return ctypes.CDLL(target)


def rescale(sums, multiplier, shift):
    arrays = [
        t.int().expand(sums.shape).clone(memory_format=torch.contiguous_format)
        for t in (sums, multiplier, shift)
    ]
    _library().rescale(*(ctypes.c_void_p(t.data_ptr()) for t in arrays), ctypes.c_int64(sums.numel()))
    return arrays[0].long()
