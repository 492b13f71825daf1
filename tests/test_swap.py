"""swap_linear: what it chooses, what it reports, and the structures that it has to survive."""

import copy
import weakref

import pytest
import torch
from expecttest import assert_expected_inline
from layer_checks import KernelCalls, error, packed_copy
from tiny_models import run, tiny_inputs, tiny_model
from torch import nn

import torch_rknn
from torch_rknn import report, swap_linear


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 8))


def schemes(model):
    return {entry.names[0].removesuffix(".weight"): entry.scheme for entry in report(model).entries}


def test_swap_is_in_place_and_releases_the_floats():
    model, x = mlp(), torch.randn(5, 64)
    expected, weight = model(x).detach(), weakref.ref(model[0].weight)
    assert swap_linear(model) is model
    assert weight() is None
    assert type(model[0]) is torch_rknn.Linear
    assert error(model(x), expected) < 0.03


def test_a_bare_layer_comes_back_packed_and_a_second_swap_changes_nothing():
    original = nn.Linear(64, 64)
    layer = swap_linear(original, "w4a8")
    blob = layer.packed
    assert (type(original), original.bias.requires_grad) == (nn.Linear, True)
    assert swap_linear(layer, "w8a8") is layer
    assert layer.packed is blob
    assert repr(layer) == "Linear(in_features=64, out_features=64, bias=True, scheme=w4a8)"


def test_shared_modules_and_weights_are_packed_once():
    a, b = nn.Linear(64, 64), nn.Linear(64, 64)
    b.weight = a.weight
    model = swap_linear(nn.Sequential(a, a, b))
    assert model[0] is model[1]
    assert model[0].packed is model[2].packed
    assert [entry.names for entry in report(model).entries] == [("0.weight", "1.weight", "2.weight")]


def test_hooks_survive():
    model, seen = mlp(), []
    model[2].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    swap_linear(model)(torch.ones(64))
    assert seen == [(64,)]


def test_patterns_and_the_report():
    model = tiny_model("llama")
    swap_linear(model, "w4a8", include=["layers", "lm_head"], exclude="1.mlp", overrides={"*v_proj": "fp16"})
    assert_expected_inline(
        str(report(model)),
        """\
Weight                           Count      Float        Now  Scheme
model.embed_tokens                   1    65.5 kB    65.5 kB  left: not included
model.layers.*.self_attn.q_proj      2    32.8 kB     5.5 kB  w4a8
model.layers.*.self_attn.k_proj      2    16.4 kB     3.1 kB  w4a8
model.layers.*.self_attn.v_proj      2    16.4 kB     8.6 kB  fp16
model.layers.*.self_attn.o_proj      2    32.8 kB     5.5 kB  w4a8
model.layers.*.mlp.gate_proj         1    32.8 kB     5.2 kB  w4a8
model.layers.*.mlp.up_proj           1    32.8 kB     5.2 kB  w4a8
model.layers.*.mlp.down_proj         1    32.8 kB     5.2 kB  w4a8
model.layers.*.mlp.gate_proj         1    32.8 kB    32.8 kB  left: excluded by '1.mlp'
model.layers.*.mlp.up_proj           1    32.8 kB    32.8 kB  left: excluded by '1.mlp'
model.layers.*.mlp.down_proj         1    32.8 kB    32.8 kB  left: excluded by '1.mlp'
lm_head                              1    65.5 kB    17.7 kB  w8a8
Whole model                              427.3 kB   221.1 kB  12 packed, 4 left""",
    )
    assert report(model).bytes == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))


def test_a_pattern_matches_whole_components():
    model = swap_linear(nn.Sequential(*(nn.Linear(32, 32) for _ in range(12))), include="1")
    assert [name for name, scheme in schemes(model).items() if scheme] == ["1"]


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="no layer matches 'lm_haed'"):
        swap_linear(mlp(), exclude="lm_haed")


def test_packing_nothing_warns():
    with pytest.warns(UserWarning, match="nothing was packed"):
        swap_linear(nn.Conv2d(3, 3, 1))


def test_progress_bar(capsys):
    swap_linear(mlp(), progress=True)
    assert "3/3" in capsys.readouterr().err
    swap_linear(mlp())
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda m: m[4].weight.data[1, 2].fill_(torch.nan), {}, r"4.weight: .*finite.* nan at \[1, 2\]"),
        (lambda m: m[4].double(), {}, "4.weight: expected float32, float16 or bfloat16, got torch.float64"),
        (lambda m: m.append(nn.Linear(140_000, 1)), {}, "5.weight: .*131071"),
        (lambda m: m, {"scheme": "int8"}, "expected one of the schemes w8a8, .* got 'int8'"),
        (lambda m: m, {"overrides": {"4": "w3a8"}}, "got 'w3a8'"),
        (lambda m: m, {"exclude": [4]}, "glob patterns of module names, got"),
        (lambda m: m, {"error_feedback": True}, "needs sample inputs"),
    ],
)
def test_a_refused_swap_changes_nothing(spoil, options, message):
    model = mlp()
    spoil(model)
    before = list(model.parameters())
    with pytest.raises((ValueError, TypeError), match=message):
        swap_linear(model, **options)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_an_interrupted_swap_leaves_a_working_model_and_can_resume(monkeypatch):
    model, x = mlp(), torch.randn(5, 64)
    expected, pack_weight = model(x), torch_rknn.layers.form.pack_weight

    def run_out_of_memory(weight, *args, **kwargs):
        if len(weight) == 64:
            raise MemoryError
        return pack_weight(weight, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(torch_rknn.layers.form, "pack_weight", run_out_of_memory)
        swap_linear(model)
    assert schemes(model) == {"0": "w8a8", "2": None, "4": None}
    assert error(model(x), expected) < 0.03
    assert not report(swap_linear(model)).left


def test_layers_that_cannot_be_packed_say_why():
    model = nn.ModuleList([nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.LazyLinear(8)])
    model.append(nn.Linear(8, 8))
    assert [entry.reason for entry in report(swap_linear(model)).entries] == [
        "its weight is computed, by a parametrization or a hook",
        "it has no elements",
        None,
    ]


@pytest.mark.parametrize(("scheme", "head"), [("w4a8", "w8a8"), ("w4a16", "w8a16"), ("fp16", "fp16")])
def test_a_head_keeps_eight_bits(scheme, head):
    model = swap_linear(tiny_model("llama"), scheme)
    assert (model.lm_head.scheme, model.model.layers[0].mlp.up_proj.scheme) == (head, scheme)
    assert swap_linear(tiny_model("llama"), overrides={"lm_head": "w4a8"}).lm_head.scheme == "w4a8"


@pytest.mark.parametrize("name", ["llama", "gemma", "bert", "whisper"])
def test_a_tied_head_shares_one_table(name):
    original = tiny_model(name, vocab_size=4096, tie_word_embeddings=True)
    model = packed_copy(original)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    assert head.packed is embedding.packed
    assert report(model).bytes < 0.5 * report(original).bytes
    ids = torch.arange(4096)
    assert error(embedding(ids), original.get_input_embeddings()(ids)) < 0.012

    logits = run(model, name)
    model.tie_weights()
    assert head.packed is embedding.packed
    assert torch.equal(run(model, name), logits)


def test_excluding_one_side_of_a_tie_leaves_both():
    model = swap_linear(tiny_model("llama", tie_word_embeddings=True), exclude="lm_head")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert [entry.reason for entry in report(model).left] == ["excluded by 'lm_head'"]


def test_only_a_large_untied_embedding_is_packed():
    original = nn.ModuleList([nn.Embedding(1 << 16, 64, padding_idx=1), nn.Embedding(512, 64)])
    model, ids = packed_copy(original, "w4a8"), torch.tensor([[0, 1], [65535, 7]])
    assert schemes(model) == {"0": "w8a8", "1": None}
    assert error(model[0](ids), original[0](ids)) < 0.012
    assert not model[0](ids)[0, 1].any()
    with pytest.raises((IndexError, RuntimeError), match="65536"):
        model[0](ids + 1)


def test_conv1d_becomes_a_linear():
    original = tiny_model("gpt2")
    model = packed_copy(original, "fp16")
    for path in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
        layer, conv = (m.transformer.h[0].get_submodule(path) for m in (model, original))
        x = torch.randn(3, conv.nx)
        assert type(layer) is torch_rknn.Linear
        assert error(layer(x), conv(x)) < 1e-3
        assert error(layer.weight, conv.weight.T) < 1e-3


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input), "and more"


def test_a_subclass_keeps_its_behaviour():
    original, x = Doubled(64, 16), torch.randn(3, 64)
    layer = packed_copy(original)
    with KernelCalls() as calls:
        output, extra = layer(x)
    assert isinstance(layer, Doubled) and isinstance(layer, torch_rknn.Linear)
    assert (extra, len(calls.multiplied)) == ("and more", 1)
    assert error(output, original(x)[0]) < 0.02


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("width", [None, 64, 40], ids=["self", "cross", "narrower"])
def test_multihead_attention(training, mode, width):
    original = nn.MultiheadAttention(64, 4, batch_first=True, kdim=width, vdim=width).train(training)
    nn.init.normal_(original.in_proj_bias, std=0.1)
    model, query = packed_copy(original), torch.randn(2, 5, 64)
    memory = query if width is None else torch.randn(2, 7, width)
    with mode(), KernelCalls() as calls:
        output = model(query, memory, memory)[0]
    assert (len(calls.multiplied), calls.unpacked) == (4, [])
    assert error(output, original(query, memory, memory)[0]) < 0.03


@pytest.mark.parametrize("exclude", [None, "layers.0"])
@pytest.mark.parametrize("padded", [False, True])
def test_the_encoder_fast_path(padded, exclude):
    original = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()
    model, x = packed_copy(original, exclude=exclude), torch.randn(2, 6, 64)
    mask = torch.arange(6) >= torch.tensor([[6], [4]]) if padded else None
    with torch.no_grad():
        assert error(*(m(x, src_key_padding_mask=mask)[:, :4] for m in (model, original))) < 0.02
        # Profiled, because a hook or a dispatch mode would itself turn the fast path off.
        with torch.profiler.profile() as profile:
            model(x, src_key_padding_mask=mask)
    assert sum(event.name == "rknn::linear" for event in profile.events()) >= (6 if exclude else 12)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_fused_experts(name):
    original = tiny_model(name)
    model = packed_copy(original, "w8a8", exclude="layers.1.mlp")
    experts, reference = (m.model.layers[0].mlp.experts for m in (model, original))
    assert report(experts).bytes < 0.4 * report(reference).bytes
    inputs = torch.randn(1, 64), torch.tensor([[3, 1]]), torch.tensor([[0.7, 0.3]])
    with torch.no_grad(), KernelCalls() as calls:
        output = experts(*inputs)
    assert (len(calls.multiplied), calls.unpacked) == (2, [])
    assert error(output, reference(*inputs)) < 0.03
    assert error(run(model, name), run(original, name)) < 0.03

    packed = run(model, name)
    model.set_experts_implementation("eager")
    assert error(run(model, name), packed) < 0.01


def test_experts_of_an_unknown_layout_warn_with_their_share():
    model = nn.ModuleDict(
        {"router": nn.Linear(32, 4), "experts": nn.ParameterList([torch.ones(4, 2, 64, 32)])}
    )
    with pytest.warns(UserWarning, match="experts.0 have a layout that cannot be packed, and are 98% of"):
        swap_linear(model)


@pytest.mark.parametrize(
    ("name", "grad"),
    [("gpt2", True), ("t5", False), ("falcon", True), ("qwen3_moe", False), ("siglip_vision_model", False)],
)
def test_a_swapped_model_traces_with_no_graph_break(name, grad):
    model, inputs = swap_linear(tiny_model(name), "w4a8"), tiny_inputs(name)
    torch.compiler.reset()
    with torch.set_grad_enabled(grad):
        expected = model(**inputs)[0]
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs)[0], expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_attention_stays_on_the_kernels(dynamic):
    model, x = (
        swap_linear(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval()),
        torch.randn(2, 5, 64),
    )
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        assert error(compiled(x), model(x)) < 1e-3
        with torch.profiler.profile() as profile:
            compiled(x)
    assert {event.name for event in profile.events() if event.name.startswith("rknn::")} == {"rknn::linear"}


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_code_that_reads_weights(strict):
    model, x = swap_linear(nn.TransformerEncoderLayer(64, 4, 96).eval(), "w8a16"), torch.randn(5, 2, 64)
    assert error(torch.export.export(model, (x,), strict=strict).module()(x), model(x)) < 1e-3


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, x = swap_linear(mlp()), torch.randn(5, 64)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict)
    assert torch.equal(program.module()(x[:3]), model(x[:3]))


def test_swapping_in_inference_mode():
    model, x = mlp(), torch.randn(5, 64, requires_grad=True)
    expected = packed_copy(model)(x)
    with torch.inference_mode():
        swap_linear(model)
    assert torch.equal(model(x), expected)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.equal(model(x), expected)


def test_calibration_finds_the_loud_channels():
    original, loudness = nn.Linear(64, 96), torch.logspace(-2, 2, 64)
    samples, x = [torch.randn(256, 64) * loudness], torch.randn(64, 64) * loudness
    plain, calibrated, fed_back = (
        error(packed_copy(original, "w4a8", **options)(x), original(x))
        for options in ({}, {"calibration": samples}, {"calibration": samples, "error_feedback": True})
    )
    assert calibrated < 0.7 * plain
    assert fed_back < 0.7 * calibrated
