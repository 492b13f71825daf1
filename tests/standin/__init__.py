"""A strict librknnrt of our own. controls.h lists its settings and counters.

It needs neither torch nor the package, and is built on first use.
"""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import platform
import subprocess
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
HOST = platform.machine()
CHIPS = {"rk3588": 3, "rk3576": 2, "rv1126b": 1, "rk3562": 1, "rk3566": 1, "rk3568": 1}  # and their cores
SDKS = ["2.0", "2.3"]  # "1.6" builds too, to be refused


@functools.cache
def build(sdk="2.3", arch=HOST, sanitizer=""):
    """The path of the library for one SDK generation."""
    out = SOURCES.parents[1] / "build" / "-".join(filter(None, ["standin", arch, sanitizer]))
    out.mkdir(parents=True, exist_ok=True)
    library = out / f"librknnrt-{sdk}.so"
    command = ["make", "-s", "-j2", "-C", SOURCES, f"OUT={os.path.relpath(out, SOURCES)}"]
    if arch != HOST:
        command += [f"CXX={arch}-linux-gnu-g++", "TUNING="]
    if sanitizer:
        command += [f"TUNING=-g1 -fsanitize={sanitizer}"]
    with open(out / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([*command, os.path.relpath(library, SOURCES)], stdout=2, check=True)
    return library


def settings_text(settings):
    return " ".join(f"{name}={value}" for name, value in settings.items())


def environment(chip="rk3588", sdk="2.3", **settings):
    """The variables that make a new process use the stand-in."""
    return {
        "TORCH_RKNN_RUNTIME": str(build(sdk)),
        "TORCH_RKNN_CHIP": chip,
        "RKNN_STANDIN": settings_text({"chip": chip, **settings}),
    }


@functools.cache
def _loaded():
    library = ctypes.CDLL(os.environ["TORCH_RKNN_RUNTIME"])
    library.standin_counters.restype = ctypes.c_char_p
    return library


def configure(**settings):
    """Changes the settings of this process's stand-in."""
    _loaded().standin_configure(settings_text(settings).encode())


def restore():
    """Undoes every `configure`."""
    _loaded().standin_restore()


def counters():
    """What this process's stand-in has seen so far."""
    return json.loads(_loaded().standin_counters())


@contextlib.contextmanager
def counting():
    """Gives a dict that, after the block, holds how much each counter rose in it."""
    before, rises = counters(), {}
    yield rises
    rises.update({name: value - before[name] for name, value in counters().items()})
