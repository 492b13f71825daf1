"""The fakes and autograd kernels of the operators in csrc/binding/linear.cpp."""

import torch
from torch import Tensor

from torch_rknn import _native  # noqa: F401  (defines the operators)
from torch_rknn._autograd import refuse_backward


def _fake_linear(input: Tensor, weight: Tensor, bias: Tensor | None, out_features: int) -> Tensor:
    # A meta tensor sends real calls here too, and they must not get uninitialised memory back.
    if input.device != weight.device:
        raise RuntimeError(
            f"expected the input and the weight on one device, got {input.device} and {weight.device}"
        )
    return input.new_empty((*input.shape[:-1], out_features))


def _fake_grouped_linear(input: Tensor, weights: Tensor, groups: Tensor, out_features: int) -> Tensor:
    return _fake_linear(input, weights, None, out_features)


torch.library.register_fake("rknn::linear", _fake_linear)
torch.library.register_fake("rknn::linear.no_grad", _fake_linear)
torch.library.register_fake("rknn::grouped_linear", _fake_grouped_linear)

linear = torch.ops.rknn.linear.default
grouped_linear = torch.ops.rknn.grouped_linear.default
# For eager calls only. The bare entry saves a Python frame, which shows on a small layer.
linear_no_grad = torch.ops.rknn.linear.no_grad._op

refuse_backward(linear)
refuse_backward(grouped_linear)
