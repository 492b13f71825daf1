"""Packing inside from_pretrained; copying, saving and reloading; and refusing bad files."""

import copy
import io
import json
import logging
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import fresh_process
import pytest
import standin
import torch
from layer_checks import SCHEMES, error, packed_linear
from safetensors.torch import load_file, save_file
from tiny_models import run, tiny_inputs, tiny_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import torch_rknn
from torch_rknn import RknnConfig, report

KEPT = sorted((Path(__file__).parent / "checkpoints").glob("format_*"))
KEY = "model.layers.1.mlp.up_proj.weight"


def plain_model():
    return nn.TransformerEncoderLayer(64, 4, 96).eval()


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: through_torch_save(model, weights_only=False),
    ],
)
def test_copies_are_independent_and_identical(duplicate):
    model, x = torch_rknn.swap_linear(plain_model(), "w4a8"), torch.randn(3, 2, 64)
    expected, twin = model(x), duplicate(model)
    model.linear1.weight.zero_()
    del model
    assert torch.equal(twin(x), expected)


@pytest.mark.parametrize("name", ["gemma", "qwen3_moe"])
def test_a_deep_copy_keeps_ties_and_experts(name):
    model = torch_rknn.swap_linear(tiny_model(name))
    twin = copy.deepcopy(model)
    assert report(twin) == report(model)
    assert torch.equal(run(twin, name), run(model, name))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_state_dict_round_trip(scheme, device, tmp_path):
    model, x = torch_rknn.swap_linear(plain_model(), scheme), torch.randn(3, 2, 64)
    assert all(type(tensor) is torch.Tensor for tensor in model.state_dict().values())
    save_file(model.state_dict(), tmp_path / "state")
    for state in (load_file(tmp_path / "state"), through_torch_save(model.state_dict(), weights_only=True)):
        with torch.device(device):
            other = torch_rknn.swap_linear(plain_model())
        other.load_state_dict(state, assign=device == "meta")
        assert other.linear1.scheme == scheme
        assert torch.equal(other(x), model(x))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda: packed_linear(64, 30).packed, r"packed from \[32, 64\], got one from \[30, 64\]"),
        (lambda: packed_linear(64, 32).packed[:-64], "bytes"),
        (lambda: torch.ones(32, 64), "got torch.float32"),
    ],
)
def test_a_wrong_state_dict_is_refused_and_the_layer_stays(weight, message):
    model = nn.Sequential(packed_linear(64, 32))
    before = model[0].packed.clone()
    with pytest.raises(RuntimeError, match=f"0.weight: .*{message}"):
        model.load_state_dict({"0.weight": weight()})
    assert torch.equal(model[0].packed, before)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("llama")
    model = tiny_model("llama", vocab_size=4096, tie_word_embeddings=True)
    model.save_pretrained(root / "float")
    torch_rknn.swap_linear(model, "w4a8").save_pretrained(root / "packed")
    return root, run(model, "llama")


@pytest.fixture
def packed(folders, tmp_path):
    """A copy to spoil."""
    return shutil.copytree(folders[0] / "packed", tmp_path / "packed")


def load(folder, *args, **options):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=RknnConfig(*args, **options))


class LargestFloat(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cpu and result.is_floating_point():
            self.elements = max(self.elements, result.numel())
        return result


def test_reloading_builds_no_float_weight(folders, kernel_set):
    root, expected = folders
    with LargestFloat() as largest:
        model = AutoModelForCausalLM.from_pretrained(root / "packed")
    assert 0 < largest.elements <= 64
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert "lm_head.weight" not in load_file(root / "packed/model.safetensors")
    assert torch.equal(run(model, "llama"), expected)


def test_shards_and_a_second_save_in_place(folders, packed):
    for shard_size in ("50GB", "100kB"):
        AutoModelForCausalLM.from_pretrained(packed).save_pretrained(packed, max_shard_size=shard_size)
    (packed / "model.safetensors").unlink(missing_ok=True)
    assert torch.equal(run(AutoModelForCausalLM.from_pretrained(packed), "llama"), folders[1])


def open_run_and_save(source, target):
    model = AutoModelForCausalLM.from_pretrained(source)
    model.save_pretrained(target)
    tile_channels = int(model.lm_head.packed[16])
    return tile_channels, run(model, "llama").tolist(), standin.counters()["runs"]


@pytest.mark.cpu_only
def test_another_chip_opens_a_checkpoint_and_saves_the_same_bytes(folders, tmp_path):
    root, expected = folders
    chip = standin.environment("rk3566") | {
        "TORCH_RKNN_DEVICE": "npu",
        "TORCH_RKNN_LOCK": str(tmp_path / "lock"),
    }
    tile_channels, logits, runs = fresh_process.call(
        open_run_and_save, str(root / "packed"), str(tmp_path), env=chip
    )
    assert tile_channels == 16 and runs >= 15
    assert logits == expected.tolist()
    saved, source = (load_file(folder / "model.safetensors") for folder in (tmp_path, root / "packed"))
    torch.testing.assert_close(saved, source, rtol=0, atol=0)


def test_other_heads_open_a_packed_checkpoint(packed):
    ids = tiny_inputs("llama")["input_ids"]
    expected = AutoModelForCausalLM.from_pretrained(packed).model(ids)[0]
    assert torch.equal(AutoModel.from_pretrained(packed)(ids)[0], expected)
    classifier = AutoModelForSequenceClassification.from_pretrained(packed)
    assert torch.equal(classifier.model(ids)[0], expected)
    assert [entry.reason for entry in report(classifier).left] == ["float in the checkpoint"]


def test_a_new_head_is_initialised_and_packed(folders):
    model = AutoModelForSequenceClassification.from_pretrained(
        folders[0] / "float", quantization_config=RknnConfig()
    )
    assert model.score.scheme == "w8a8"
    assert 0.01 < model.score.weight.std() < 0.03


@pytest.mark.parametrize("same", [False, True])
def test_a_checkpoint_that_holds_both_sides_of_a_tie(folders, tmp_path, same):
    folder = shutil.copytree(folders[0] / "float", tmp_path / "float")
    state = load_file(folder / "model.safetensors")
    state["lm_head.weight"] = state["model.embed_tokens.weight"] * (1 if same else -1)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    model = load(folder)
    assert (model.lm_head.packed is model.model.embed_tokens.packed) == same
    assert error(run(model, "llama"), run(AutoModelForCausalLM.from_pretrained(folder), "llama")) < 0.03


def test_dtypes_and_casts(folders):
    root, expected = folders
    config = RknnConfig("w4a8", calibration=False)
    for name, options in [("packed", {}), ("float", {"quantization_config": config})]:
        model = AutoModelForCausalLM.from_pretrained(root / name, dtype="bfloat16", **options)
        assert run(model, "llama").dtype == torch.bfloat16
        assert error(run(model.float(), "llama"), expected) < 0.1


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "bert", "vit"])
def test_calibration_at_load_and_its_round_trip(name, tmp_path):
    original, samples = tiny_model(name), [tiny_inputs(name)]
    original.save_pretrained(tmp_path / "float")

    def load_with(**options):
        config = RknnConfig("w4a8", **options)
        return type(original).from_pretrained(tmp_path / "float", quantization_config=config)

    model, expected = load_with(calibration=iter(samples), error_feedback=True), run(original, name)
    assert error(run(model, name), expected) < 0.8 * error(run(load_with(calibration=False), name), expected)
    model.save_pretrained(tmp_path / "packed")
    assert "calibration" not in (tmp_path / "packed/config.json").read_text()
    assert torch.equal(run(type(original).from_pretrained(tmp_path / "packed"), name), run(model, name))


def test_a_causal_model_calibrates_itself(folders):
    root, uncalibrated = folders
    first, second = (run(load(root / "float", "w4a8"), "llama") for _ in range(2))
    assert not torch.equal(first, uncalibrated)
    assert torch.equal(first, second)
    assert error(first, run(AutoModelForCausalLM.from_pretrained(root / "float"), "llama")) < 0.15


def test_calibration_rereads_split_and_pickled_weights(tmp_path):
    """Against a state dict in memory, which needs no reader."""
    original, samples = tiny_model("llama"), [tiny_inputs("llama")]
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    from_memory = type(original).from_pretrained(
        None,
        config=original.config,
        state_dict=original.state_dict(),
        quantization_config=RknnConfig("w4a8", calibration=samples),
    )
    assert torch.equal(run(load(tmp_path, "w4a8", calibration=samples), "llama"), run(from_memory, "llama"))


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit, version="1"):
    state = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(state)
    save_file(state, folder / "model.safetensors", {"format": "pt", "torch_rknn_format_version": version})


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])


def relabel(config):
    packed = config["quantization_config"]["packed"]
    packed["w4a8"].remove(KEY)
    packed["w8a8"].append(KEY)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (truncate, "model.safetensors is truncated"),
        (lambda f: edit_config(f, lambda c: c["quantization_config"].update(format_version=2)), "upgrade"),
        (lambda f: edit_tensors(f, lambda s: None, "2"), "model.safetensors has format version 2"),
        (lambda f: edit_tensors(f, lambda s: s[KEY][4].fill_(2)), f"{KEY}: .*format version 2"),
        (lambda f: edit_tensors(f, lambda s: s[KEY][28].fill_(33)), f"{KEY}: .*rotation"),
        (lambda f: edit_tensors(f, lambda s: s.update({KEY: s[KEY][:-64].clone()})), f"{KEY}: .*bytes"),
        (
            lambda f: edit_tensors(f, lambda s: s.update({KEY: torch.ones(128, 64)})),
            f"{KEY}: expected a packed",
        ),
        (lambda f: edit_tensors(f, lambda s: s.pop(KEY)), f"{KEY}: expected a packed"),
        (lambda f: edit_tensors(f, lambda s: s.pop("model.embed_tokens.weight")), "embed_tokens.weight: "),
        (lambda f: edit_config(f, lambda c: c.update(intermediate_size=127)), r"proj.weight: .*127"),
        (lambda f: edit_config(f, relabel), f"{KEY}: config.json lists it as w8a8, but .* w4a8"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(packed, spoil, message):
    spoil(packed)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(packed)


def test_a_bad_float_weight_is_named(folders, tmp_path, caplog, monkeypatch):
    folder = shutil.copytree(folders[0] / "float", tmp_path / "float")
    edit_tensors(folder, lambda state: state[KEY][1, 2].fill_(torch.inf))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with pytest.raises(RuntimeError, match="`CONVERSION` entries of the above report"):
        load(folder)
    assert f"{KEY}: expected finite weights, got inf at [1, 2]" in caplog.text


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_a_bare_import_is_enough_and_does_not_import_transformers(packed):
    result = python(
        "import sys, torch_rknn; assert 'transformers' not in sys.modules;"
        "from transformers import AutoModelForCausalLM as Auto;"
        "print(Auto.from_pretrained(sys.argv[1]).lm_head.scheme)",
        packed,
    )
    assert result.stdout == "w8a8\n", result.stderr


def test_loading_fails_loudly_until_torch_rknn_is_imported(packed):
    result = python(
        "import sys, pytest; from transformers import AutoModelForCausalLM as Auto;"
        "pytest.raises(RuntimeError, Auto.from_pretrained, sys.argv[1]).match('mismatched');"
        "import torch_rknn; print(Auto.from_pretrained(sys.argv[1]).lm_head.scheme)",
        packed,
    )
    assert result.stdout == "w8a8\n", result.stderr


@pytest.mark.parametrize("folder", KEPT, ids=lambda folder: folder.name)
def test_a_kept_checkpoint_still_opens(folder, kernel_set):
    """Each folder holds every scheme, and what the float model that it came from computed."""
    model, expected = AutoModelForCausalLM.from_pretrained(folder), load_file(folder / "expected.safetensors")
    assert {entry.scheme for entry in report(model).packed} == set(SCHEMES)
    logits = model(expected["input_ids"]).logits
    assert error(logits, expected["logits"]) < 0.01
    assert error(logits, expected["float_logits"]) < 0.05


def test_the_current_format_has_a_kept_checkpoint():
    assert KEPT[-1].name == f"format_{RknnConfig().to_dict()['format_version']}"
