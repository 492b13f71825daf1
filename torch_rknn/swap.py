"""swap_linear: packs the weights of a model that is already in memory."""

import copy
import ctypes
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_rknn.balance import Statistics
from torch_rknn.calibration import calibrate
from torch_rknn.layers.module import PackedModule
from torch_rknn.reporting import note_reason
from torch_rknn.schemes import Encoding, Scheme
from torch_rknn.survey import Selection, Weight, check_packable, survey

Model = TypeVar("Model", bound=nn.Module)
Plan = list[tuple[Weight, Scheme]]


def swap_linear(
    model: Model,
    scheme: str = "w8a8",
    *,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    calibration: Iterable[Any] | None = None,
    error_feedback: bool = False,
    progress: bool | None = None,
) -> Model:
    """Packs the model's Linear layers in place, and returns it. A bare `nn.Linear` gives a packed copy.

    Conv1D layers, attention projections, fused experts and tied or large embeddings are packed too.
    `torch_rknn.report(model)` lists them all.

    Args:
        scheme: "w8a8", "w4a8", "fp16", "w8a16" or "w4a16". A 4-bit scheme keeps heads and tables at 8 bits.
        include, exclude: glob patterns of module names, such as "lm_head" or "layers.*.mlp".
        overrides: a scheme for the layers that match each pattern. The first match wins.
        calibration: a few sample inputs of the model, each a tensor, a tuple or a dict of keywords.
        error_feedback: also corrects rounding errors on those samples (GPTQ). Slower, and most accurate.
        progress: whether to draw a progress bar. By default it is drawn on a terminal.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    selection = Selection(scheme, include, exclude, overrides or {})
    if error_feedback and calibration is None:
        raise ValueError("error_feedback needs sample inputs: pass calibration=[...]")
    if type(model) is nn.Linear:
        model = copy.deepcopy(model, {id(model.weight): model.weight})

    plan = make_plan(survey(model), selection)
    for weight, chosen in plan:
        check_packable(weight, chosen)
    try:
        pack_plan(model, plan, lambda weight: weight.parameter, calibration, error_feedback, progress)
    finally:
        finish(model)
        _make_saveable(model, selection)
    warn_if_unpacked(model)
    return model


def make_plan(weights: list[Weight], selection: Selection) -> Plan:
    if unmatched := selection.unmatched(weights):
        warnings.warn(f"no layer matches {', '.join(map(repr, unmatched))}", stacklevel=3)
    plan = []
    for weight in weights:
        if weight.is_packed:
            continue
        if reason := selection.reason_to_leave(weight):
            note_reason(weight, reason)
        else:
            plan.append((weight, selection.scheme_for(weight)))
    return plan


def release_free_memory(*_: object) -> None:
    """Small lasting allocations pin the large freed ones between them, which glibc would keep for good."""
    ctypes.CDLL(None).malloc_trim(0)


def gains_from_calibration(weight: Weight, scheme: Scheme) -> bool:
    return weight.layer is not None and scheme.encoding is not Encoding.FLOAT16


def pack_plan(
    model: nn.Module,
    plan: Plan,
    read: Callable[[Weight], Tensor],
    samples: Iterable[Any] | None,
    error_feedback: bool,
    progress: bool | None,
) -> None:
    """Packs the float values that `read` gives, one weight at a time. Each step leaves a working model."""
    pending = {(weight.layer or weight.holders[0]).key: (weight, scheme) for weight, scheme in plan}
    hidden = None if progress is None else not progress
    with tqdm(total=len(plan), desc="Packing weights", disable=hidden, delay=0 if progress else 0.5) as bar:

        def pack(key: str, statistics: Statistics | None = None) -> None:
            weight, scheme = pending.pop(key)
            if statistics is not None and len(statistics.energies) != weight.form.k:
                statistics = None  # a subclass reshapes its input first
            if statistics is not None or not weight.is_packed:
                release_free_memory()
                weight.install(weight.form.pack(read(weight), scheme, statistics))
            bar.update()

        if samples is not None:
            layers = {
                w.layer.key: w.layer.module for w, s in plan if w.layer and gains_from_calibration(w, s)
            }
            calibrate(model, layers, samples, pack, error_feedback=error_feedback)
        for key in list(pending):
            pack(key)
    release_free_memory()


def finish(model: nn.Module) -> None:
    """Adapts the modules around the packed ones."""
    for module in model.modules():
        # An encoder looks only at its first layer before it hands all of them nested tensors.
        if isinstance(module, nn.TransformerEncoder) and _has_packed(module):
            module.use_nested_tensor = False
        # Under torch.compile, only this keeps a layer off the fused path, which needs float weights.
        if isinstance(module, nn.TransformerEncoderLayer) and _has_packed(module):
            module.activation_relu_or_gelu = 0
        if isinstance(module, PackedModule) and hasattr(module, "_apply_gate") and hasattr(module, "config"):
            module.config._experts_implementation_internal = "rknn"  # type: ignore[union-attr]


def _make_saveable(model: nn.Module, selection: Selection) -> None:
    # A transformers model can exist only if this has been imported.
    if modeling := sys.modules.get("transformers.modeling_utils"):
        from torch_rknn.hf.quantizer import attach

        for module in model.modules():
            if isinstance(module, modeling.PreTrainedModel) and _has_packed(module):
                attach(module, selection)


def _has_packed(model: nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def warn_if_unpacked(model: nn.Module) -> None:
    if not _has_packed(model):
        warnings.warn("nothing was packed: torch_rknn.report(model) says why", stacklevel=3)
        return
    known = {holder.key for weight in survey(model) for holder in weight.holders}
    unknown = {
        key: parameter
        for key, parameter in model.named_parameters()
        if "expert" in key and key not in known and parameter.dim() > 1 and not key.endswith("bias")
    }
    total = sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p))
    if (share := sum(parameter.nbytes for parameter in unknown.values()) / total) > 0.05:
        warnings.warn(
            f"expert weights such as {next(iter(unknown))} have a layout that cannot be packed, "
            f"and are {share:.0%} of the model's bytes",
            stacklevel=3,
        )
