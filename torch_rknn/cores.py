"""Big and little cores. Our kernels keep to the big ones by themselves, and torch's do not."""

import contextlib
import os

import torch

from torch_rknn._native import control


def big_cores() -> list[int]:
    """The big cores that this thread may use. Where all cores are alike, they are all big."""
    return control("big_cores")


def little_cores() -> list[int]:
    """The little cores that this thread may use."""
    return control("little_cores")


def use_big_cores() -> list[int]:
    """Sets torch up for the board, and returns the cores left in use.

    Confines this process, and those that it starts, to the big cores that it may use, and lowers
    torch's thread count to their number. Changes nothing unless both kinds of core are allowed.
    """
    big, little = big_cores(), little_cores()
    if not (big and little):
        return big or little
    for thread in map(int, os.listdir("/proc/self/task")):  # a mask belongs to one thread
        with contextlib.suppress(ProcessLookupError):
            if narrowed := os.sched_getaffinity(thread).intersection(big):
                os.sched_setaffinity(thread, narrowed)
    torch.set_num_threads(min(torch.get_num_threads(), len(big)))
    return big
