import copy
import weakref

import pytest
import torch
import transformers
from torch import nn

import torch_rknn
from torch_rknn.calibration import calibrate, default_samples
from torch_rknn.samples import text_samples

both_modes = pytest.mark.parametrize("error_feedback", [False, True])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return x + self.down(input=self.dropout(self.gate(x).sigmoid() * self.up(x)))


class Network(nn.Module):
    """Its long skip would defeat a calibration that feeds each block the one before."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.unused = nn.Linear(32, 32)
        self.calls = 0

    def forward(self, x, gain=1.0):
        self.calls += 1
        first = x
        for block in self.blocks:
            x = block(x) + gain * first
        return x


def linears(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}


def collect(model, samples, **options):
    found = {}
    calibrate(model, linears(model), samples, found.__setitem__, **options)
    return found


def is_untouched(model):
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return not hooked and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def tiny_llama(**overrides):
    sizes = dict(
        vocab_size=256, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | overrides))
    for name, parameter in model.named_parameters():
        if "norm" in name:  # outlier channels, as trained models have
            parameter.data = torch.randn(64).mul(1.2).exp()
    return model.eval()


@both_modes
def test_statistics_are_those_of_each_layers_inputs_from_one_pass(error_feedback):
    model = Network()
    model.blocks[1].eval()
    x = [torch.randn(2, 300, 32), torch.randn(7, 32), torch.randn(32), torch.randn(0, 32)]
    found = collect(
        model, iter([x[0], (x[1], 2.0), {"x": x[2], "gain": 3.0}, x[3]]), error_feedback=error_feedback
    )
    assert model.calls == 4
    assert is_untouched(model) and model.blocks[0].training and not model.blocks[1].training
    assert found.pop("unused") is None

    seen = {name: [] for name in found}
    for name in found:
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, args, kwargs, name=name: seen[name].append(
                (args[0] if args else kwargs["input"]).detach().reshape(-1, layer.in_features).double()
            ),
            with_kwargs=True,
        )
    for sample, gain in zip(x, [1.0, 2.0, 3.0], strict=False):
        model.eval()(sample, gain)
    for name, statistics in found.items():
        rows = torch.cat(seen[name])
        assert statistics.rows == 608
        torch.testing.assert_close(statistics.energies, rows.square().sum(0), rtol=1e-5, atol=0)
        if error_feedback:
            assert (statistics.gram - rows.T @ rows).norm() < 1e-5 * statistics.gram.norm()
        else:
            assert statistics.gram is None


def test_only_one_blocks_matrices_are_alive():
    model, grams, alive = Network(), [], []

    def pack(name, statistics):
        if statistics is not None:
            grams.append(weakref.ref(statistics.gram))

    def count(*_):
        alive.append((len(grams), sum(gram() is not None for gram in grams)))

    for block in model.blocks:
        block.gate.register_forward_pre_hook(count)
    calibrate(model, linears(model), [torch.randn(5, 32)] * 2, pack, error_feedback=True)
    assert alive == [(3 * block, 0) for block in range(4) for _ in range(2)]


@both_modes
def test_a_bad_sample_leaves_the_model_as_it_was(error_feedback):
    model = Network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch_rknn.swap_linear(
            model, calibration=[torch.randn(3, 32), torch.randn(3, 31)], error_feedback=error_feedback
        )
    assert is_untouched(model) and model.training
    torch.testing.assert_close(model.state_dict(), before)


def test_bad_calibration_is_named():
    with pytest.raises(TypeError, match="got str: tokenize it first"):
        torch_rknn.swap_linear(Network(), calibration=["some text"])
    with pytest.raises(ValueError, match="at least one sample"):
        torch_rknn.swap_linear(Network(), calibration=[])
    model = Network()
    with pytest.raises(ValueError, match=r"blocks\.0\.gate.*infinity or NaN"):
        torch_rknn.swap_linear(model, calibration=torch.full((1, 32), torch.nan))
    assert not any(isinstance(module, torch_rknn.Linear) for module in model.modules())


def test_calls_that_pause_inside_autocast_each_keep_it():
    class Mixed(Network):
        def forward(self, x):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return super().forward(x)

    model, enabled = Mixed(), []
    with model.register_forward_pre_hook(lambda *_: enabled.append(torch.is_autocast_enabled("cpu"))):
        collect(model, [torch.randn(3, 32)] * 3, error_feedback=True)
    assert enabled == [False] * 3
    assert is_untouched(model)


def test_logits_are_never_computed():
    model = tiny_llama()
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("the head ran"))
    assert collect(model, {"input_ids": torch.randint(256, (2, 9))})["lm_head"].rows == 18


def test_each_setting_is_more_accurate_than_the_last(tmp_path):
    original = tiny_llama()
    original.save_pretrained(tmp_path)
    samples, unseen = list(torch.randint(256, (8, 1, 256))), torch.randint(256, (4, 128))

    def swapped(**options):
        return torch_rknn.swap_linear(copy.deepcopy(original), "w4a8", **options)

    def loaded(**options):
        config = torch_rknn.RknnConfig("w4a8", **options)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)

    for models in (
        [swapped(), swapped(calibration=samples), swapped(calibration=samples, error_feedback=True)],
        [loaded(calibration=False), loaded(), loaded(error_feedback=True)],
    ):
        plain, calibrated, fed_back = (torch_rknn.compare(original, model, unseen).kl for model in models)
        assert calibrated < 0.6 * plain
        assert fed_back < calibrated


def test_default_samples_are_repeatable_and_leave_the_random_state_alone():
    model = tiny_llama(max_position_embeddings=48)
    state = torch.get_rng_state()
    first = torch.cat([sample["input_ids"] for sample in default_samples(model)])
    assert torch.equal(torch.get_rng_state(), state)
    assert first.shape[1] <= 48 and len(first.unique()) > 100

    torch.manual_seed(1)
    model.generation_config.update(num_beams=2, repetition_penalty=2.0, eos_token_id=list(range(200)))
    assert torch.equal(torch.cat([sample["input_ids"] for sample in default_samples(model)]), first)


def test_a_model_that_cannot_write_goes_uncalibrated_with_a_warning():
    model = tiny_llama()
    settings = model.generation_config
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="not calibrated.*nan"):
        assert default_samples(model) == []
    assert model.generation_config is settings


def test_only_a_causal_lm_has_default_samples():
    t5 = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    for model in (Network(), tiny_llama().model, transformers.T5ForConditionalGeneration(t5)):
        assert default_samples(model) == []


def test_text_samples_are_the_first_runs_of_tokens():
    def tokenizer(text, **_):
        return {"input_ids": list(text.encode())}

    runs = [bytes(sample["input_ids"][0].tolist()) for sample in text_samples(tokenizer, "abcdefg", 2, 3)]
    assert runs == [b"abc", b"def"]
    with pytest.raises(ValueError, match="at least 2 tokens, got 0"):
        text_samples(tokenizer, "")
