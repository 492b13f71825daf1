"""What any module needs in order to hold packed parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch_rknn.layers.form import Form
from torch_rknn.layers.view import PackedWeight
from torch_rknn.placement import place


def as_parameter(blob: Tensor) -> nn.Parameter:
    # An inference tensor could not take new contents outside inference mode.
    with torch.inference_mode(False):
        parameter = nn.Parameter(torch.empty(0, dtype=blob.dtype, device=blob.device), requires_grad=False)
    parameter.data = blob
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]  # as on its views
    return parameter


def view_property(name: str) -> Any:
    def read(module: "PackedModule") -> Tensor:
        blob, form = module._parameters[name], module._forms[name]
        assert blob is not None
        # torch.export cannot trace a tensor subclass that is made during the forward pass.
        if torch.compiler.is_exporting():
            return form.unpack(blob, form.dtype, 0, form.count * form.height).view(form.shape)
        return PackedWeight.of(blob, form)

    return property(read)


class PackedModule(nn.Module):
    """A packed parameter has two meanings.

    In `parameters()` and the state dict it is the int8 blob. As an attribute it is a `PackedWeight`, so
    the module's own forward, and other code that reads it, need no change.
    """

    _forms: dict[str, Form]

    def __setattr__(self, name: str, value: Any) -> None:
        form = self.__dict__.get("_forms", {}).get(name)
        if form is None:
            return super().__setattr__(name, value)
        if not isinstance(value, Tensor):
            raise TypeError(f"{form.name}: expected a tensor, got {type(value).__name__}")
        if isinstance(value, PackedWeight) and value.is_same(PackedWeight.of(value.blob, form)):
            self._parameters[name] = value.blob  # type: ignore[assignment]
            return
        blob = self._parameters[name]
        assert blob is not None
        if not value.is_floating_point():
            form.check(value)
        elif blob.is_meta:
            raise ValueError(f"{form.name}: expected a packed int8 tensor, but none was loaded")
        else:
            value = form.repack(blob, value.unpack() if isinstance(value, PackedWeight) else value)
        self._parameters[name] = as_parameter(place(value.detach()))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedModule":
        """A cast changes the dtype of the views, and leaves the packed bytes alone."""
        blobs = [self._parameters[name] for name in self._forms]

        def apply(tensor: Tensor) -> Tensor:
            is_cast = any(tensor is blob for blob in blobs) and fn(tensor[:0].clone()).dtype != torch.int8
            return tensor if is_cast else fn(tensor)

        super()._apply(apply, recurse)
        self._forms = {
            name: dataclasses.replace(form, dtype=fn(torch.empty(0, dtype=form.dtype)).dtype)
            for name, form in self._forms.items()
        }
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, form in self._forms.items():
                destination[prefix + name] = form.neutral(destination[prefix + name])

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, *lists: list[str]
    ) -> None:
        missing, _, errors = lists
        blobs = {name: self._parameters[name] for name in self._forms}
        for name, form in self._forms.items():
            if prefix + name not in state:
                missing.append(prefix + name)
                continue
            try:
                dataclasses.replace(form, name=prefix + name).check(state[prefix + name])
            except ValueError as error:
                errors.append(str(error))
                continue
            loaded, blob = state[prefix + name].detach(), blobs[name]
            assert blob is not None
            if not metadata.get("assign_to_params_buffers"):
                loaded = loaded.clone()
            if blob.is_meta:
                blobs[name] = as_parameter(place(loaded))
            else:
                form.store(blob, loaded)

        # The rest is torch's work, which it does while the packed parameters are out of its sight.
        rest = {key: value for key, value in state.items() if key.removeprefix(prefix) not in blobs}
        self._parameters.update(dict.fromkeys(blobs))
        try:
            super()._load_from_state_dict(rest, prefix, metadata, strict, *lists)
        finally:
            self._parameters.update(blobs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, form in self._forms.items():
            blob = self._parameters[name]
            if blob is not None and not blob.is_meta:
                form.check(blob)
                form.store(blob, blob.detach())

    def scheme_of(self, name: str) -> str | None:
        """None while there are no weights yet: on the meta device, or after `to_empty`."""
        try:
            return self._forms[name].scheme_of(cast(Tensor, self._parameters[name])).name
        except (ValueError, RuntimeError):
            return None

    def extra_repr(self) -> str:
        schemes = ", ".join(dict.fromkeys(str(self.scheme_of(name)) for name in self._forms))
        return ", ".join(filter(None, [super().extra_repr(), f"scheme={schemes}"]))


def packed_parameters(model: nn.Module) -> dict[str, tuple[PackedModule, str]]:
    """The module and attribute of each packed parameter, under each of its state dict keys."""
    return {
        f"{path}.{name}".removeprefix("."): (module, name)
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedModule)
        for name in module._forms
    }
