"""RknnConfig and its quantizer: packing inside from_pretrained, and packed checkpoints."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_rknn import swap
from torch_rknn.calibration import default_samples
from torch_rknn.layers.convert import freeze_bias
from torch_rknn.layers.module import packed_parameters
from torch_rknn.reporting import note_reason
from torch_rknn.schemes import Scheme, find_scheme
from torch_rknn.survey import Selection, Weight, check_packable, survey

FORMAT_VERSION = 1  # of the checkpoint as a whole; each packed tensor also carries its layout's version


@register_quantization_config("rknn")
class RknnConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` pack each weight as it is read, so that the float model never exists.

    The arguments are those of `swap_linear`, except that a causal language model calibrates itself on text
    that it writes. `calibration=False` turns that off.
    """

    def __init__(
        self,
        scheme: str = "w8a8",
        *,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        overrides: Mapping[str, str] | None = None,
        calibration: Iterable[Any] | bool = True,
        error_feedback: bool = False,
    ) -> None:
        selection = Selection(scheme, include, exclude, overrides or {})
        if error_feedback and calibration is False:
            raise ValueError("error_feedback needs calibration, but calibration=False")
        self.quant_method = "rknn"  # type: ignore[assignment]
        self.scheme, self.overrides = selection.scheme, selection.overrides
        self.include, self.exclude = selection.include, selection.exclude
        self.error_feedback = error_feedback
        if isinstance(calibration, Iterator):
            calibration = list(calibration)  # transformers copies the config
        self.calibration: Any = True if calibration is None else calibration
        self.packed: dict[str, list[str]] = {}  # the keys in each scheme, as last saved or loaded

    def selection(self) -> Selection:
        return Selection(self.scheme, self.include, self.exclude, self.overrides)

    def to_dict(self) -> dict[str, Any]:
        # The samples may be private, and mean nothing once the weights are packed.
        fields = {name: value for name, value in vars(self).items() if name != "calibration"}
        return copy.deepcopy(fields) | {"format_version": FORMAT_VERSION}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        fields = dict(config_dict)
        version, packed = fields.pop("format_version", FORMAT_VERSION), fields.pop("packed", {})
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint's format_version is {version!r}, and this torch_rknn reads "
                f"{FORMAT_VERSION}: upgrade torch_rknn"
            )
        fields.pop("quant_method", None)
        config = cls(**fields)
        config.packed = packed
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config


@register_quantizer("rknn")
class RknnQuantizer(HfQuantizer):
    quantization_config: RknnConfig
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: RknnConfig, **kwargs: Any) -> None:
        # Saving and loading both write to it, and the caller may use theirs again.
        super().__init__(copy.copy(quantization_config), **kwargs)
        self._forget_loading()

    def _forget_loading(self) -> None:
        self._targets: dict[str, tuple[Weight, Scheme]] = {}
        self._files: list[str] = []
        self._conversions: list[Any] = []
        self._unfiled: dict[str, Tensor] = {}  # float weights that have no file to be read from again

    def is_serializable(self) -> Literal[True]:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else ()
        if others := {str(device) for device in devices} - {"cpu"}:
            raise ValueError(
                f"expected a packed model to be on the CPU, but device_map names {sorted(others)}"
            )

    def update_device_map(self, device_map: Any) -> None:
        """An automatic map would size the model by its floats, and offload what fits once it is packed."""
        return None

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._files = [str(file) for file in kwargs.get("checkpoint_files") or ()]
        for file in self._files:
            _check_whole(file)
        weights = survey(model, model.all_tied_weights_keys)
        if self.pre_quantized:
            plan = self._saved_plan(model, weights)
            for weight, scheme in plan:
                weight.install(weight.form.placeholder(scheme))
        else:
            plan = swap.make_plan(weights, self.quantization_config.selection())
            for weight, scheme in plan:
                check_packable(weight, scheme)
        self._targets = {holder.key: (weight, scheme) for weight, scheme in plan for holder in weight.holders}

    def _saved_plan(self, model: Any, weights: list[Weight]) -> swap.Plan:
        config = self.quantization_config
        if not config.packed:
            raise ValueError("the checkpoint's quantization_config lists no packed weights")
        # As in the loader, a model with a head opens the checkpoint of one without, and the reverse.
        prefix = f"{model.base_model_prefix}."
        saved = {key: find_scheme(scheme) for scheme, keys in config.packed.items() for key in keys}
        plan, selection = [], config.selection()
        for weight in weights:
            keys = (k for h in weight.holders for k in (h.key, prefix + h.key, h.key.removeprefix(prefix)))
            if key := next((key for key in keys if key in saved), None):
                plan.append((weight, saved[key]))
            else:
                note_reason(weight, selection.reason_to_leave(weight) or "float in the checkpoint")
        return plan

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        from transformers.core_model_loading import WeightRenaming

        if self.pre_quantized:  # saved in the model's own layout, with nothing to split or merge
            return [entry for entry in weight_conversions if isinstance(entry, WeightRenaming)]
        self._conversions = copy.deepcopy(weight_conversions)
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """Also tells the loader not to compare a blob's shape with the float one. The module checks it."""
        return param_name in self._targets

    def get_quantize_ops(self) -> "RknnQuantizer":
        return self

    def convert(self, tensors: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        """The loader's quantize op, which gets one float weight at a time."""
        return {key: self._pack(key, v[0] if isinstance(v, list) else v) for key, v in tensors.items()}

    def _pack(self, key: str, tensor: Tensor) -> Tensor:
        if key not in self._targets:
            return tensor
        weight, scheme = self._targets[key]
        if tensor.shape != weight.form.shape:
            del self._targets[key]  # the loader then reports the mismatch as it does for any model
            return tensor
        swap.release_free_memory()
        blob = weight.form.pack(tensor, scheme)
        if not weight.is_packed:
            weight.install(weight.form.placeholder(scheme))
        if not self._files:
            self._unfiled[key] = tensor
        return blob

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        try:
            if self.pre_quantized:
                self._check_loaded()
                swap.finish(model)
            else:
                self._finish_packing(model)
        finally:
            self._forget_loading()
            self.quantization_config.calibration = False
        for module in model.modules():
            freeze_bias(module)
        model.is_quantized = False  # or transformers would refuse model.float() and model.half()
        return model

    def _check_loaded(self) -> None:
        for key, (weight, scheme) in self._targets.items():
            blob = weight.parameter
            found = "nothing" if blob.is_meta else weight.form.scheme_of(blob)
            if found != scheme:
                raise ValueError(f"{key}: config.json lists it as {scheme}, but the checkpoint holds {found}")

    def _finish_packing(self, model: Any) -> None:
        from torch_rknn.hf.reader import CheckpointReader

        config = self.quantization_config
        # Surveyed again, because the loader unties weights that the checkpoint holds with different values.
        plan: swap.Plan = []
        missing: swap.Plan = []
        for weight in survey(model):
            if (target := self._targets.get(weight.holders[0].key)) is None:
                continue
            planned, scheme = target
            weight = dataclasses.replace(planned, holders=weight.holders)
            (plan if weight.is_packed else missing).append((weight, scheme))
        swap.pack_plan(model, missing, lambda weight: weight.parameter, None, False, False)
        swap.finish(model)
        swap.warn_if_unpacked(model)

        plan = [(weight, scheme) for weight, scheme in plan if swap.gains_from_calibration(weight, scheme)]
        samples = config.calibration
        if samples is False or not plan:
            return
        if samples is True and not (samples := default_samples(model, error_feedback=config.error_feedback)):
            if config.error_feedback:
                raise ValueError("error_feedback needs sample inputs for this model: pass calibration=[...]")
            return
        source: Any = self._unfiled or CheckpointReader(model, self._files, self._conversions)

        def read(weight: Weight) -> Tensor:
            return next(source[holder.key] for holder in weight.holders if holder.key in source)

        with contextlib.ExitStack() as hooks:
            for weight, _ in plan:
                hooks.enter_context(weight.holders[0].module.register_forward_hook(swap.release_free_memory))
            swap.pack_plan(model, plan, read, samples, config.error_feedback, None)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state, packed = model.state_dict(), dict[str, list[str]]()
        first_keys: dict[int, str] = {}
        for key, (module, name) in packed_parameters(model).items():
            packed.setdefault(str(module.scheme_of(name)), []).append(key)
            # Leaving NPU memory makes a copy for each name, which would be saved untied.
            state[key] = state[first_keys.setdefault(id(module._parameters[name]), key)]
        self.quantization_config.packed = packed
        model.config.quantization_config = self.quantization_config
        model._weight_conversions = []  # packed bytes cannot be split back into the source's layout
        return state, {"torch_rknn_format_version": str(FORMAT_VERSION)}


def _check_whole(file: str) -> None:
    if not file.endswith(".safetensors"):
        return
    try:
        with safe_open(file, "pt") as handle:
            version = (handle.metadata() or {}).get("torch_rknn_format_version", str(FORMAT_VERSION))
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"{file} has format version {version}, and this torch_rknn reads {FORMAT_VERSION}: "
            "upgrade torch_rknn"
        )


def attach(model: Any, selection: Selection) -> None:
    """Lets a transformers model that `swap_linear` packed save itself as a packed checkpoint."""
    if getattr(model, "hf_quantizer", None) is None:
        config = RknnConfig(**dataclasses.asdict(selection), calibration=False)
        model.hf_quantizer = RknnQuantizer(config, pre_quantized=False)
