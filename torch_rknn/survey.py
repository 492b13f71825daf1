"""Finds the weights of a model that can be packed, and decides which are, and in what scheme."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from torch_rknn.layers.convert import conv1d_to_linear, install
from torch_rknn.layers.form import Form
from torch_rknn.layers.module import PackedModule, as_parameter
from torch_rknn.schemes import Encoding, Scheme, find_scheme

# A smaller table saves little, and is often one of positions, which models slice and regrow.
LARGE_TABLE_ELEMENTS = 1 << 22


class Holder(NamedTuple):
    """One place where a parameter is registered."""

    path: str
    module: nn.Module
    attribute: str

    @property
    def key(self) -> str:
        return f"{self.path}.{self.attribute}".removeprefix(".")


@dataclass
class Weight:
    """A parameter that is, or could be, packed. It keeps no tensor alive."""

    form: Form
    holders: list[Holder]
    obstacle: str | None = None  # why it cannot be packed
    is_head: bool = False
    becomes_linear: bool = False

    @property
    def parameter(self) -> Tensor:
        _, module, attribute = self.holders[0]
        return cast(Tensor, module._parameters[attribute])

    @property
    def is_packed(self) -> bool:
        _, module, attribute = self.holders[0]
        return isinstance(module, PackedModule) and attribute in module._forms

    @property
    def is_table(self) -> bool:
        return any(isinstance(holder.module, nn.Embedding) for holder in self.holders)

    @property
    def layer(self) -> Holder | None:
        """The module whose input meets this weight, which is where calibration looks."""
        return next(filter(_multiplies_its_input, self.holders), None)

    def install(self, blob: Tensor) -> None:
        parameter, form = as_parameter(blob), self.form
        if self.becomes_linear:
            form = dataclasses.replace(form, shape=(form.n, form.k), transposed=False)
        for _, module, attribute in self.holders:
            if self.becomes_linear and _is_conv1d(module):
                conv1d_to_linear(module)
            install(module, attribute, parameter, form)
        form.store(parameter, blob)  # placing makes a copy, so it waits until the old weight has gone


def _multiplies_its_input(holder: Holder) -> bool:
    _, module, attribute = holder
    if hasattr(module, "_apply_gate"):
        return attribute in ("gate_up_proj", "up_proj")
    return attribute == "weight" and (isinstance(module, nn.Linear) or _is_conv1d(module))


def _is_conv1d(module: nn.Module) -> bool:
    return any(_is_conv1d_class(cls) for cls in type(module).__mro__)


def _is_conv1d_class(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _experts_form(form: Form, module: nn.Module, attribute: str) -> Form | None:
    """Outside transformers' experts registry, which way round the matrices lie is inferred.

    A wrong guess costs speed only: a product the other way round unpacks the matrix.
    """
    if len(form.shape) == 3 and min(form.shape[1:]) > 1:
        uses_linear = "linear" in type(module).forward.__code__.co_names
        transposed = getattr(module, "is_transposed", not uses_linear)
        return dataclasses.replace(form, count=form.shape[0], transposed=transposed)
    # All experts end to end. Where every projection has one shape, the last is the way back down.
    count = next((value for name, value in vars(module).items() if name.endswith("num_experts")), 0)
    names = [name for name, parameter in module._parameters.items() if parameter is not None]
    is_uniform = len(names) > 1 and all(getattr(module, name).shape == form.shape for name in names)
    if len(form.shape) == 2 and is_uniform and 1 < count < form.shape[0] and form.shape[0] % count == 0:
        return dataclasses.replace(form, count=count, transposed=attribute == names[-1])
    return None


def _form_of(holder: Holder, tensor: Tensor) -> Form | None:
    _, module, attribute = holder
    if isinstance(module, PackedModule) and attribute in module._forms:
        return module._forms[attribute]
    if nn.parameter.is_lazy(tensor):
        return Form(holder.key, (0, 0), tensor.dtype) if attribute == "weight" else None
    form = Form(holder.key, tuple(tensor.shape), tensor.dtype)
    if attribute == "weight" and tensor.dim() == 2:
        if isinstance(module, nn.Linear | nn.Embedding):
            return form
        if _is_conv1d(module):
            return dataclasses.replace(form, transposed=True)
    if isinstance(module, nn.MultiheadAttention) and attribute.endswith("proj_weight"):
        return dataclasses.replace(form, count=3 if attribute == "in_proj_weight" else 1)
    if "Expert" in type(module).__name__ or hasattr(module, "_apply_gate"):
        return _experts_form(form, module, attribute)
    return None


def _registrations(model: nn.Module) -> Iterator[tuple[Holder, Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module._parameters.items():
            if parameter is not None:
                yield Holder(path, module, attribute), parameter
        if isinstance(module, nn.Linear) and "weight" not in module._parameters:
            yield Holder(path, module, "weight"), module.weight


def _obstacle(holders: list[Holder], tensor: Tensor, adapters: set[nn.Module]) -> str | None:
    if any(attribute not in module._parameters for _, module, attribute in holders):
        return "its weight is computed, by a parametrization or a hook"
    if nn.parameter.is_lazy(tensor) or tensor.numel() == 0:
        return "it has no elements"
    if type(tensor) is not nn.Parameter or not tensor.is_floating_point() or tensor.itemsize == 1:
        return "another library has quantized or wrapped it"
    if any(holder.module in adapters for holder in holders):
        return "it belongs to an adapter"
    if any(isinstance(module, nn.Embedding) and module.max_norm is not None for _, module, _ in holders):
        return "max_norm rewrites it at each lookup"
    return None


def survey(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[Weight]:
    """Every Linear-like, expert and embedding weight. `ties` names those that are yet to be tied."""
    registrations = list(_registrations(model))
    tensors = {holder.key: tensor for holder, tensor in registrations}
    groups: dict[int, list[Holder]] = {}
    for holder, tensor in registrations:
        groups.setdefault(id(tensors.get((ties or {}).get(holder.key, ""), tensor)), []).append(holder)

    heads, adapters, wrapped = (set[nn.Module]() for _ in range(3))
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            head = module.get_output_embeddings()  # type: ignore[operator]
            heads.update(head.modules() if isinstance(head, nn.Module) else ())
        # PEFT's wrappers name their own layers, and remember which way round the wrapped weight is.
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(child := getattr(module, name, None), nn.Module):
                adapters.update(child.modules())
        if getattr(module, "fan_in_fan_out", False):
            wrapped.update(module.children())

    weights = []
    for holders in groups.values():
        tensor = tensors[holders[0].key]
        form = next(filter(None, (_form_of(holder, tensor) for holder in holders)), None)
        if form is None:
            continue
        modules = [holder.module for holder in holders]
        weight = Weight(form, holders, is_head=not heads.isdisjoint(modules))
        if not weight.is_packed:
            weight.obstacle = _obstacle(holders, tensor, adapters)
            weight.becomes_linear = all(_is_conv1d_class(type(m)) and m not in wrapped for m in modules)
        weights.append(weight)
    return weights


def _patterns(value: str | Iterable[str] | None, argument: str) -> list[str] | None:
    patterns = [value] if isinstance(value, str) else value if value is None else list(value)
    if not all(isinstance(pattern, str) for pattern in patterns or ()):
        raise TypeError(f"expected {argument} to hold glob patterns of module names, got {value!r}")
    return patterns


def _matches(weight: Weight, pattern: str) -> bool:
    """A pattern matches any run of whole components of a name, so it also covers a module's children."""
    return any(fnmatchcase(f".{holder.key}.", f"*.{pattern}.*") for holder in weight.holders)


@dataclass
class Selection:
    """The user's choice of layers and schemes."""

    scheme: str = "w8a8"
    include: str | Sequence[str] | None = None
    exclude: str | Sequence[str] | None = None
    overrides: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.scheme = find_scheme(self.scheme).name
        self.include = _patterns(self.include, "include")
        self.exclude = _patterns(self.exclude, "exclude")
        if not isinstance(self.overrides, Mapping):
            raise TypeError(f"expected overrides to map patterns to schemes, got {self.overrides!r}")
        _patterns(self.overrides, "overrides")
        self.overrides = {pattern: find_scheme(scheme).name for pattern, scheme in self.overrides.items()}

    def unmatched(self, weights: list[Weight]) -> list[str]:
        patterns = [*(self.include or ()), *(self.exclude or ()), *self.overrides]
        return [pattern for pattern in patterns if not any(_matches(weight, pattern) for weight in weights)]

    def reason_to_leave(self, weight: Weight) -> str | None:
        if weight.obstacle:
            return weight.obstacle
        if pattern := next((pattern for pattern in self.exclude or () if _matches(weight, pattern)), None):
            return f"excluded by {pattern!r}"
        if self.include is not None and not any(_matches(weight, pattern) for pattern in self.include):
            return "not included"
        form = weight.form
        if weight.is_table and weight.layer is None and form.n * form.k < LARGE_TABLE_ELEMENTS:
            return "a small embedding"
        return None

    def scheme_for(self, weight: Weight) -> Scheme:
        for pattern, name in self.overrides.items():
            if _matches(weight, pattern):
                return find_scheme(name)
        scheme = find_scheme(self.scheme)
        if (weight.is_head or weight.is_table) and scheme.encoding is Encoding.STEPPED4:
            return find_scheme("w8a16" if scheme.float_activations else "w8a8")
        return scheme


def check_packable(weight: Weight, scheme: Scheme) -> None:
    """Raises what packing would, so that a swap can fail before it has changed anything."""
    name, tensor = weight.form.name, weight.parameter.detach()
    if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"{name}: expected float32, float16 or bfloat16, got {tensor.dtype}")
    if tensor.device.type not in ("cpu", "meta"):
        raise ValueError(f"{name}: expected a weight on the CPU, got one on {tensor.device}")
    try:
        weight.form.placeholder(scheme)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name}: {error}") from None
    if not tensor.is_meta and not all(bound.isfinite() for bound in tensor.aminmax()):
        position = tensor.isfinite().logical_not().nonzero()[0].tolist()
        raise ValueError(f"{name}: expected finite weights, got {tensor[tuple(position)]} at {position}")
