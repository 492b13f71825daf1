"""The token loop against transformers' own forward pass and `generate`, and sampling against its warpers."""

import copy
import logging

import numpy as np
import pytest
import torch
from compiling import relative_error
from tiny_models import CAUSAL, tiny_model
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import torch_rknn
from torch_rknn import generation, kv_cache
from torch_rknn.generation import Generator, Sampling

PROMPT = list(range(10, 21))
# These keep other state than keys and values, read tensors' values as they run, or compute with `.weight`.
UNTRACED = {"mamba", "falcon_mamba", "mamba2", "jamba", "nemotron_h", "rwkv", "openai-gpt", "opt", "mpt"}
UNTRACED |= {"falcon", "llama4_text", "ergo", "longcat_flash", "deepseek_v4", "jetmoe", "dbrx"}


class Watching:
    """Greedy sampling that keeps the logits."""

    seed = None

    def __init__(self):
        self.logits = []

    def pick(self, logits, random, text):
        self.logits.append(torch.tensor(logits))
        return int(logits.argmax())


def packed(name="llama", **settings):
    return torch_rknn.swap_linear(tiny_model(name, **settings), "fp16")


def assert_follows_model(generator, prompt=PROMPT, count=4, tolerance=2e-3):
    """The oracle is one pass of the model over the whole text, without a cache."""
    watching = Watching()
    tokens = list(generator.stream(prompt, count, watching, stop=()))
    with torch.no_grad():
        want = generator.model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert max(map(relative_error, watching.logits, want)) < tolerance and len(tokens) == count
    return tokens


@pytest.mark.parametrize("name", CAUSAL)
def test_every_causal_architecture(name):
    generator = Generator(packed(name))
    assert_follows_model(generator)
    assert len(generator._traced.traces) == (0 if name in UNTRACED else 2)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    ("name", "settings"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 6})]
)
def test_chunks_growth_and_lengths_need_no_more_traces(name, settings, compile, monkeypatch):
    monkeypatch.setattr(generation, "_PREFILL_CHUNK", 16)
    monkeypatch.setattr(kv_cache, "_SPARE_POSITIONS", 3)
    generator = Generator(packed(name, **settings), compile)
    for length in (1, 2, 16, 17, 64, 100):
        assert_follows_model(generator, torch.randint(3, 256, (length,)).tolist(), 9)
    assert len(generator._traced.traces) == 2 * compile


def test_a_float_model_and_a_bfloat16_one():
    assert_follows_model(Generator(tiny_model("qwen3")))
    assert_follows_model(Generator(packed().bfloat16()), tolerance=2e-2)


def test_a_conversation_reuses_its_cache():
    generator = Generator(packed())
    answer = assert_follows_model(generator)
    rates = generator.rates
    assert (rates.prompt_tokens, rates.new_tokens, rates.decode_steps) == (11, 4, 3)
    assert min(rates.prefill, rates.decode, rates.compile_seconds) > 0
    for prompt, computed in [([*PROMPT, *answer, 7, 8], 3), ([*PROMPT[:5], 99, 98], 2), (PROMPT[:5], 1)]:
        assert_follows_model(generator, prompt)
        assert (generator.rates.prompt_tokens, generator.rates.compile_seconds) == (computed, 0)
    generator.reset()
    assert_follows_model(generator)
    assert generator.rates.prompt_tokens == 11


def other_weights():
    model = tiny_model("llama")
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.1)
    return torch_rknn.swap_linear(model, "fp16").state_dict()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(other_weights()),
    "assign": lambda model: model.load_state_dict(other_weights(), assign=True),
    "in place": lambda model: model.model.layers[0].input_layernorm.weight.mul_(5),
    "data replaced": lambda model: setattr(model.model.norm.weight, "data", torch.randn(64)),
    "attribute": lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
    "module": lambda model: setattr(model.model.layers[0], "mlp", torch.nn.Tanh()),
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y + x[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_stream_follows_a_changed_model(change):
    model, ids = packed(), torch.tensor([PROMPT])
    generator, before = Generator(model), copy.deepcopy(model)
    assert_follows_model(generator)
    with torch.no_grad():
        CHANGES[change](model)
        assert relative_error(model(ids).logits, before(ids).logits) > 0.05
    assert_follows_model(generator)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.abs().max() > 0 else x


class Remembering(torch.nn.Module):
    def forward(self, x):
        self.latest = x
        return x


@pytest.mark.parametrize("module", [Branching, Remembering])
def test_what_cannot_be_traced_runs_eagerly_with_one_warning(module, caplog):
    model = packed()
    model.model.layers[1].mlp = module()
    generator = Generator(model)
    with caplog.at_level(logging.WARNING, generation.__name__):
        assert_follows_model(generator)
    assert caplog.text.count("runs uncompiled") == 1 and not generator._traced.traces
    assert type(getattr(model.model.layers[1].mlp, "latest", torch.ones(1))) is torch.Tensor


def test_a_branch_on_the_length_gets_its_own_trace():
    class ByLength(torch.nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[1] > 8 else -x

    model = packed(num_hidden_layers=1)
    model.model.layers[0].mlp = ByLength()
    generator = Generator(model)
    for length in (12, 5, 30, 8):
        generator.reset()
        assert_follows_model(generator, list(range(3, 3 + length)), 1)
    assert len(generator._traced.traces) == 2


def test_it_stops_where_generate_does():
    model = packed()
    greedy = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, eos_token_id=None)[0, 11:].tolist()
    generator = Generator(model, compile=False)
    assert list(generator.stream(PROMPT, 8, stop=())) == greedy
    model.generation_config.eos_token_id = [300, greedy[-1]]
    assert list(generator.stream(PROMPT)) == greedy[: greedy.index(greedy[-1])]
    assert list(generator.stream(PROMPT, 0)) == []


def test_bad_requests_are_named():
    with pytest.raises(ValueError, match="expected a causal language model, got T5"):
        Generator(tiny_model("t5"))
    generator = Generator(packed(), compile=False)
    for args, message in [([[]], "at least one token"), ([[5, 256]], "0 to 255, got 256"), ([[5], -1], "-1")]:
        with pytest.raises(ValueError, match=message):
            generator.stream(*args)
    for settings in ({"temperature": -1}, {"temperature": float("nan")}, {"top_k": -1}, {"top_p": 0}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            Sampling(**settings)
    with pytest.raises(RuntimeError, match="expected finite logits"):
        Sampling().pick(np.array([1, np.nan]), None)
    abandoned = generator.stream(PROMPT, stop=())
    next(abandoned)
    assert_follows_model(generator, [4, 5])
    with pytest.raises(RuntimeError, match="abandoned"):
        next(abandoned)


def test_the_repetition_penalty_is_that_of_generate():
    model, prompt = packed(), list(range(3, 200, 2))
    generator = Generator(model, compile=False)
    settings = {"do_sample": False, "max_new_tokens": 24, "eos_token_id": None, "repetition_penalty": 1.5}
    want = model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()
    assert list(generator.stream(prompt, 24, Sampling(repetition_penalty=1.5), ())) == want
    assert list(generator.stream(prompt, 24, stop=())) != want


def test_a_seed_repeats_a_sample():
    generator = Generator(packed(), compile=False)
    a, b, c = (list(generator.stream(PROMPT, 8, Sampling(1.0, seed=seed), ())) for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.7, 5, 1), (2, 0, 0.6), (1.5, 9, 0.8)]
)
def test_sampling_has_the_distribution_of_transformers(temperature, top_k, top_p):
    class Evenly:
        draws = iter((np.arange(2000) + 0.5) / 2000)

        def random(self):
            return next(self.draws)

    scores = logits = torch.randn(1, 40) * 2
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 40),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    sampling = Sampling(temperature, top_k, top_p)
    picks = [sampling.pick(logits[0].numpy(), Evenly()) for _ in range(2000)]
    assert np.abs(np.bincount(picks, minlength=40) / 2000 - scores.softmax(1)[0].numpy()).max() < 1e-3
