"""Tiny random models of many architectures, against their float selves."""

import operator
import re
from pathlib import Path

import pytest
import torch
from layer_checks import KernelCalls, error, packed_copy
from tiny_models import ARCHITECTURES, TOWER, run, tiny_model
from torch import nn
from transformers.models.layoutlmv2.modeling_layoutlmv2 import LayoutLMv2Config, LayoutLMv2Encoder
from transformers.pytorch_utils import Conv1D

import torch_rknn


def matrices(model):
    """The bytes of each Linear and expert weight, found without the package's own survey."""
    sizes = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_layer = isinstance(module, nn.Linear | Conv1D | nn.MultiheadAttention)
            is_expert = "Expert" in type(module).__name__
            if (is_layer or is_expert) and parameter.dim() > 1 and "bias" not in name:
                sizes[f"{path}.{name}"] = parameter.nbytes
    return sizes


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_model_runs_on_the_kernels(name):
    original = tiny_model(name)
    sizes, model = matrices(original), packed_copy(original)
    expected = run(original, name)
    assert error(run(model, name), expected) < 0.06

    with KernelCalls() as calls:
        run(model, name)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    on_kernels = [
        size
        for key, size in sizes.items()
        if parameters[key].dtype == torch.int8
        and parameters[key].untyped_storage().data_ptr() in calls.multiplied
    ]
    assert sum(on_kernels) >= 0.95 * sum(sizes.values())
    # Without int8's noise, a slip in the structure has nowhere to hide.
    assert error(run(packed_copy(tiny_model(name), "fp16"), name), expected) < 2e-3


@pytest.mark.parametrize("name", ["t5", "siglip2_vision_model", "mamba", "mobilebert", "wavlm", "rwkv"])
def test_code_that_reads_four_bit_weights_matches_their_float_values(name):
    model, reference = packed_copy(tiny_model(name), "w4a16"), tiny_model(name)
    for key, parameter in reference.named_parameters():
        parameter.detach().copy_(operator.attrgetter(key)(model))
    assert error(run(model, name), run(reference, name)) < 2e-3


def test_the_manual_lists_the_sweep():
    page = (Path(__file__).parents[1] / "docs/models.md").read_text(encoding="utf-8")
    table = page.partition("| Kind | `model_type` |")[2].partition("\n\n")[0]
    assert sorted(re.findall("`(.+?)`", table)) == sorted(ARCHITECTURES)


def test_layoutlmv2_indexes_the_weights_of_its_position_layers():
    """The encoder alone, as the whole model needs detectron2."""
    original = LayoutLMv2Encoder(LayoutLMv2Config(**TOWER)).eval()
    inputs = {"bbox": torch.randint(1000, (2, 12, 4)), "position_ids": torch.arange(12).expand(2, 12)}
    inputs |= {"hidden_states": torch.randn(2, 12, 64), "attention_mask": torch.zeros(2, 1, 1, 12)}
    model = packed_copy(original, "fp16")
    assert not torch_rknn.report(model).left
    assert error(model(**inputs)[0], original(**inputs)[0]) < 1e-3


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_load_save_and_reload(name, tmp_path):
    original = tiny_model(name)
    original.save_pretrained(tmp_path / "float")
    config = torch_rknn.RknnConfig("w4a8", calibration=False)
    loaded = type(original).from_pretrained(tmp_path / "float", quantization_config=config)
    loaded.save_pretrained(tmp_path / "packed")
    reloaded = type(original).from_pretrained(tmp_path / "packed")

    expected = run(torch_rknn.swap_linear(original, "w4a8"), name)
    assert torch.equal(run(loaded, name), expected)
    assert torch.equal(run(reloaded, name), expected)
    assert torch_rknn.report(reloaded).bytes == torch_rknn.report(original).bytes
