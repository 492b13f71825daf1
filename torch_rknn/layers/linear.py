"""The packed layers, whose forward passes go straight to the kernels."""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from torch_rknn.layers.form import Form
from torch_rknn.layers.module import PackedModule, as_parameter, view_property
from torch_rknn.layers.operators import linear, linear_no_grad
from torch_rknn.placement import place
from torch_rknn.schemes import Scheme, find_scheme


class _PackedLayer(PackedModule):
    weight = view_property("weight")

    @property
    def packed(self) -> Tensor:
        """The int8 blob, which the state dict calls `weight`."""
        return self._parameters["weight"]  # type: ignore[return-value]

    @property
    def scheme(self) -> str | None:
        return self.scheme_of("weight")


class Linear(_PackedLayer, nn.Linear):
    """An `nn.Linear` with a packed weight, for inference.

    Inputs are float32, float16 or bfloat16, and the output has the input's dtype. `weight` reads as a
    float [out_features, in_features] tensor, and a write to it repacks the layer.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str | Scheme = "w8a8",
    ) -> None:
        self._adopt(nn.Linear(in_features, out_features, bias, device, dtype), scheme)

    @classmethod
    def from_float(cls, layer: nn.Linear, scheme: str | Scheme = "w8a8") -> "Linear":
        """A packed copy of `layer`, which stays as it is."""
        packed = cls.__new__(cls)
        packed._adopt(layer, scheme)
        return packed

    def _adopt(self, layer: nn.Linear, scheme: str | Scheme) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = layer.weight.shape
        self.training = layer.training
        form = Form("weight", tuple(layer.weight.shape), layer.weight.dtype)
        self._parameters["weight"] = as_parameter(place(form.pack(layer.weight, find_scheme(scheme))))
        self._forms = {"weight": form}
        bias = layer.bias
        self.register_parameter("bias", bias if bias is None else nn.Parameter(bias.detach().clone(), False))

    def forward(self, input: Tensor) -> Tensor:
        # Reading `self.bias` instead costs a microsecond. Only a parametrized bias needs it.
        parameters = self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if is_compiling() or (
            torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))
        ):
            return linear(input, parameters["weight"], bias, self.out_features)
        return linear_no_grad(input, parameters["weight"], bias, self.out_features)


class Embedding(_PackedLayer, nn.Embedding):
    """An `nn.Embedding` with a packed table, which a tied head shares. `swap_linear` makes these."""

    def forward(self, input: Tensor) -> Tensor:
        form = self._forms["weight"]
        return torch.ops.rknn.embedding.default(input, self._parameters["weight"], form.k, form.dtype)
