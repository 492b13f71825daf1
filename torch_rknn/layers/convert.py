"""Turns a float module into a packed one in place, so that its parents, hooks and own code all stay."""

import functools
from typing import Any

from torch import nn

from torch_rknn.layers.form import Form
from torch_rknn.layers.linear import Embedding, Linear
from torch_rknn.layers.module import PackedModule, view_property


@functools.cache
def _packed_class(base: type, names: tuple[str, ...]) -> type:
    bases: tuple[type, ...] = (PackedModule, base)
    for plain, packed in ((nn.Linear, Linear), (nn.Embedding, Embedding)):
        if names == ("weight",) and issubclass(base, plain):
            if base is plain:
                return packed
            bases = (base, packed)  # a subclass's `super().forward` then reaches the packed one

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _new_packed, (base, names), self.__getstate__()

    members = {"__module__": __name__, "__reduce_ex__": reduce, "_float_class": base}
    # The name stays, because transformers finds some modules by it.
    return type(base.__name__, bases, members | {name: view_property(name) for name in names})


def _new_packed(base: type, names: tuple[str, ...]) -> nn.Module:
    return object.__new__(_packed_class(base, names))


def install(module: nn.Module, name: str, blob: nn.Parameter, form: Form) -> None:
    """Makes `blob` the parameter `name` of `module`, which lets go of the float one."""
    forms = module.__dict__.get("_forms", {})
    if name not in forms:
        base: Any = getattr(module, "_float_class", type(module))
        module.__class__ = _packed_class(base, (*forms, name))
    module.__dict__["_forms"] = forms | {name: form}
    module._parameters[name] = blob
    freeze_bias(module)


def freeze_bias(module: nn.Module) -> None:
    """A trainable bias would put every call in grad mode through autograd, only to be refused later."""
    if isinstance(module, Linear) and module._parameters.get("bias") is not None:
        module.bias.requires_grad_(False)


def conv1d_to_linear(module: nn.Module) -> None:
    """transformers' Conv1D is a Linear that stores [in, out]."""
    module.__class__ = nn.Linear
    module.__dict__.update(in_features=module.nx, out_features=module.nf)
