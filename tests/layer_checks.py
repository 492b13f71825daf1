"""What the tests of packed layers and models share."""

import copy

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_rknn

SCHEMES = ["w8a8", "w4a8", "fp16", "w8a16", "w4a16"]


def error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def packed_linear(k, n, scheme="w8a8", bias=False):
    return torch_rknn.swap_linear(nn.Linear(k, n, bias=bias), scheme)


def packed_copy(model, scheme="w8a8", **options):
    return torch_rknn.swap_linear(copy.deepcopy(model), scheme, **options)


class KernelCalls(TorchDispatchMode):
    """Notes the storage of each blob that a product runs on, and of each that is unpacked."""

    def __init__(self):
        super().__init__()
        self.multiplied, self.unpacked = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if types and any(kind is not torch.Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented  # lets a packed view go first, and shows us what it does
        if func.name().startswith(("rknn::linear", "rknn::grouped_linear")):
            self.multiplied.append(args[1].untyped_storage().data_ptr())
        elif func.name() == "rknn::embedding":
            self.unpacked.append(args[1].untyped_storage().data_ptr())
        return func(*args, **(kwargs or {}))
