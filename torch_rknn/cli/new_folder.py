"""Writes a folder that is either whole or absent."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Lets `kill` and a closed terminal run clean-ups, as Ctrl-C does. nohup still ignores a hang-up."""
    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a hidden folder, which becomes `path` once it is whole and on the disk."""
    target = path.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{path} already exists: name a new folder, or remove that one")
    if target == Path.cwd() or target.is_mount():
        raise ValueError(f"{path} cannot be replaced in one step: name a new folder inside it")
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        _unwinding_on_signals(),
        tempfile.TemporaryDirectory(".partial", ".torch-rknn-", target.parent) as work,
    ):
        folder = Path(work, "model")
        folder.mkdir()
        yield folder
        for written in [*folder.rglob("*"), folder]:
            _flush(written)
        folder.rename(target)  # fails if something has filled `target` meanwhile
        _flush(target.parent)
