"""`layer.weight`: reads, writes, casts, and PEFT's adapters, which rely on all three."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from layer_checks import KernelCalls, error, packed_copy, packed_linear
from tiny_models import run, tiny_model
from torch import nn

import torch_rknn
from torch_rknn.packing import unpack_weight

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
FIXED_POINT_ERROR = 4 / (127 * 254)  # one step of a w8a16 row whose largest value is 4 standard deviations


def test_metadata_and_views_unpack_nothing():
    layer = torch_rknn.swap_linear(nn.Linear(64, 24, dtype=torch.bfloat16), "w4a8")
    with KernelCalls() as calls:
        weight = layer.weight
        assert isinstance(weight, nn.Parameter)
        assert (weight.shape, weight.dtype, weight.device.type) == ((24, 64), torch.bfloat16, "cpu")
        assert weight.data.T[3:].shape == (61, 24)
    assert calls.unpacked == []
    assert layer.state_dict()["weight"].dtype == torch.int8


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 1,
        lambda w: w.T[5:9, ::3].clone(),
        lambda w: w.view(4, 6, 64)[2].sum(0),
        lambda w: w[torch.tensor([3, 0])],
        lambda w: w[7:7].clone(),
        lambda w: w.index_select(0, torch.tensor([23, 1])),
        lambda w: w.index_select(1, torch.tensor([63, 1])),
        lambda w: torch.cat(w.chunk(3)[::-1]),
        lambda w: w.double(),
        lambda w: w.view(torch.int32),
        lambda w: w[2, 3].item(),
        lambda w: w.tolist(),
        lambda w: w.detach().cpu().numpy().copy(),
        lambda w: copy.deepcopy(w),
        lambda w: torch.ones(2, 24) @ w,
        lambda w: F.conv1d(torch.ones(1, 32, 3), w.view(24, 32, 2)),
        lambda w: F.embedding(torch.tensor([[1, 2]]), w),
    ],
)
def test_reads_act_as_on_a_real_tensor(read, mode):
    layer = packed_linear(64, 24, "w4a8")
    expected = read(unpack_weight(layer.packed))
    with mode():
        torch.testing.assert_close(read(layer.weight), expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: F.linear(x, w),
        lambda w, x: F.linear(x[0, 0], w, torch.ones(24)),
        lambda w, x: F.linear(x, w[4:9], torch.ones(5)),
        lambda w, x: x @ w.T,
        lambda w, x: x.transpose(0, 1).matmul(w.t()),
        lambda w, x: w @ x.mT,
        lambda w, x: torch.addmm(torch.ones(3, 24), x[0], w.T),
        lambda w, x: torch.einsum("btk,nk->btn", x, w),
        lambda w, x: F.conv1d(x.mT, w.unsqueeze(-1)),
        lambda w, x: F.conv1d(x.view(2, 16, 12), w.view(24, 4, 16).mT, torch.ones(24), 2, 1, 3),
    ],
)
def test_products_run_on_the_kernels(product, mode):
    layer, x = packed_linear(64, 24, "w8a16"), torch.randn(2, 3, 64)
    with mode(), KernelCalls() as calls:
        output = product(layer.weight, x)
    assert calls.multiplied and not calls.unpacked
    assert error(output, product(unpack_weight(layer.packed), x)) < FIXED_POINT_ERROR


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.mul_(2)",
        "layer.weight *= 2",
        "layer.weight.data += values",
        "layer.weight.data = values",
        "layer.weight.data.copy_(values)",
        "layer.weight = nn.Parameter(values)",
        "layer.weight[3:9] = 0.2",
        "layer.weight[torch.tensor([1, 5])] = values[:2]",
        "layer.weight.data.T[:32].zero_()",
        "layer.weight.view(-1)[::2].neg_()",
        "torch.add(values, layer.weight, out=layer.weight)",
        "torch._foreach_mul_([layer.weight], 3)",
        "nn.init.constant_(layer.weight, 0.5)",
    ],
)
def test_a_write_takes_effect(write, mode):
    original, x = nn.Linear(64, 24, bias=False), torch.randn(8, 64)
    packed, values = torch_rknn.swap_linear(original), torch.randn(24, 64) / 8
    for layer in (original, packed):
        with mode():
            exec(write, {"layer": layer, "values": values.clone(), "torch": torch, "nn": nn})
    with torch.no_grad():
        assert error(packed(x), original(x)) < 0.03
    assert packed.scheme == "w8a8"


@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.data = torch.ones(25, 64)",
        "layer.weight = nn.Parameter(torch.ones(64, 24))",
        "layer.weight = torch.ones(24, 64, dtype=torch.int8)",
        "layer.weight = None",
        "layer.weight[0, 0] = torch.nan",
        "layer.weight.div_(0)",
        "layer.weight.t_()",
        "layer.weight.numpy()[0] = 0",
    ],
)
def test_an_impossible_write_raises_and_changes_nothing(write):
    layer = packed_linear(64, 24)
    before = layer.packed.clone()
    with pytest.raises((ValueError, TypeError, RuntimeError), match=r"weight|read-only"):
        exec(write, {"layer": layer, "torch": torch, "nn": nn})
    assert torch.equal(layer.packed, before)


def test_a_write_smaller_than_a_step_is_not_rounded_away():
    layer, change = packed_linear(512, 512, "w4a8"), torch.randn(512, 512)
    before = layer.weight.clone()
    change *= 0.02 * before.std()
    layer.weight.add_(change)
    assert 0.9 < ((layer.weight - before) * change).sum() / change.square().sum() < 1.1


@pytest.mark.parametrize("scheme", ["w4a8", "fp16"])
def test_scaling_a_weight_does_not_round_it_again(scheme):
    layer, x = packed_linear(40, 24, scheme), torch.randn(3, 40)
    before = layer(x)
    assert torch.equal(layer.weight.div_(-4) * 1, unpack_weight(layer.packed))
    assert torch.equal(layer(x), before / -4)
    layer.weight.data *= -4
    assert torch.equal(layer(x), before)


def test_a_write_reaches_both_sides_of_a_tie():
    model = torch_rknn.swap_linear(tiny_model("gpt2"))
    model.lm_head.weight[5] = 0
    assert not model.transformer.wte(torch.tensor(5)).any()


@pytest.mark.parametrize(
    "cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.type(torch.half)]
)
def test_a_cast_leaves_the_packed_bytes(cast):
    model = torch_rknn.swap_linear(tiny_model("llama", tie_word_embeddings=True), "w4a8")
    expected, blob = run(model, "llama"), model.lm_head.packed.clone()
    output = run(cast(model), "llama")
    assert output.dtype == model.dtype == model.lm_head.weight.dtype != torch.float32
    assert torch.equal(model.lm_head.packed, blob)
    assert error(output, expected) < 0.03


def with_adapter(model, targets):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("pack_first", [False, True])
@pytest.mark.parametrize(("name", "targets"), [("llama", ["v_proj", "down_proj"]), ("gpt2", ["c_proj"])])
def test_lora(name, targets, pack_first, safe_merge):
    original = tiny_model(name)
    reference = with_adapter(copy.deepcopy(original), targets)
    model = with_adapter(packed_copy(original), targets) if pack_first else packed_copy(reference)
    expected = run(reference, name)
    assert error(run(original, name), expected) > 0.1
    assert all(p.is_floating_point() for key, p in model.named_parameters() if "lora_" in key)
    assert all(p.dtype == torch.int8 for key, p in model.named_parameters() if "base_layer.weight" in key)
    assert error(run(model, name), expected) < 0.03
    assert error(run(model.merge_and_unload(safe_merge=safe_merge), name), expected) < 0.03
