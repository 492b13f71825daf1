"""Makes an operator inference-only: its forward pass works in any grad mode, and its backward raises.

The error comes from an operator of its own, so that a backward graph can be traced, but not run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("rknn", "FRAGMENT")
_LIBRARY.define("_refuse_backward(Tensor grad, SymInt[] size, ScalarType dtype, str name) -> Tensor")


def _refuse(grad: Tensor, size: Sequence[int], dtype: torch.dtype, name: str) -> Tensor:
    raise RuntimeError(
        f"{name} is for inference and has no backward pass: train the float model, then pack it"
    )


_LIBRARY.impl("_refuse_backward", _refuse, "CPU")
torch.library.register_fake(
    "rknn::_refuse_backward", lambda grad, size, dtype, name: grad.new_empty(size, dtype=dtype), lib=_LIBRARY
)


class _Refusal(torch.autograd.Function):
    """Ties the result of `compute` to the tensors that need gradients, and saves none of them."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Any, *tensors: Tensor) -> Tensor:
        ctx.operator = name
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in tensors]
        with torch._C._AutoDispatchBelowAutograd():
            return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse = torch.ops.rknn._refuse_backward
        return None, None, *(refuse(grad, size, dtype, ctx.operator) for size, dtype in ctx.layouts)


def refuse_backward(op: torch._ops.OpOverload) -> None:
    # torch.library.register_autograd cannot serve: it rejects keyword-only tensor arguments.
    # Every call outside inference mode passes through `kernel`, so these are looked up once.
    redispatch, below = op._handle.redispatch_boxed, torch._C._after_autograd_keyset
    grad_enabled, any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Tensor:
        if not (grad_enabled() and any_requires_grad(*args, **kwargs)):
            return redispatch(keyset & below, *args, **kwargs)
        tracked = [a for a in (*args, *kwargs.values()) if isinstance(a, Tensor) and a.requires_grad]
        return _Refusal.apply(op.name(), partial(redispatch, keyset & below, *args, **kwargs), *tracked)

    _LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)
