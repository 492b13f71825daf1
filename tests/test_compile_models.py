"""Whole transformers models under the backend, against the same packed model run eagerly."""

import copy

import pytest
import torch
from compiling import fresh, relative_error
from tiny_models import ARCHITECTURES, run, tiny_inputs, tiny_model
from transformers import StaticCache

import torch_rknn
from torch_rknn.compile import backend, summaries


def packed(name, scheme="fp16", **settings):
    """With fp16 there is no rounding of activations to flip, so a slip has nowhere to hide."""
    return torch_rknn.swap_linear(tiny_model(name, **settings), scheme)


def compiled_copy(model, **settings):
    torch._dynamo.reset()
    summaries.clear()
    twin = copy.deepcopy(model)
    twin.compile(backend=backend, **settings)
    return twin


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture(name):
    # With SDPA, transformers makes this encoder causal unless it is compiled, by whatever backend.
    model = packed(name, **({"attn_implementation": "eager"} if name == "phi4_multimodal_vision" else {}))
    assert relative_error(run(compiled_copy(model), name), run(model, name)) < 1e-3
    assert any(summary.replays for summary in summaries)


DECODER = {"activation": 2, "gate": 2, "merged product": 6, "grouped heads": 2}
LLAMA = DECODER | {"rms norm": 5, "rotary": 4, "attention": 2, "residual": 4}
FUSIONS = {
    "llama": (15, LLAMA),
    "qwen3": (15, LLAMA | {"rms norm": 9}),
    "gemma3_text": (15, DECODER | {"rms norm": 13, "rotary": 4, "attention": 2}),
    "gpt2": (9, {"layer norm": 5, "gelu": 2, "activation": 2, "attention": 2, "residual": 4}),
    "bert": (14, {"layer norm": 6, "activation": 3, "attention": 2, "residual": 4, "merged product": 4}),
    "whisper": (
        33,
        {"layer norm": 12, "activation": 4, "attention": 6, "residual": 10, "merged product": 11},
    ),
}


@pytest.mark.parametrize("is_swapped", [True, False])
@pytest.mark.parametrize("name", FUSIONS)
def test_fusions_of_a_two_layer_model(name, is_swapped):
    model = packed(name, "w8a8") if is_swapped else tiny_model(name)
    error = relative_error(run(fresh(model), name), run(model, name))
    (summary,) = summaries
    assert (summary.products, summary.fusions) == FUSIONS[name]
    assert error < (2e-2 if is_swapped else 2e-3)


def generate(model, **inputs):
    settings = {"max_new_tokens": 4, "eos_token_id": 999, "decoder_start_token_id": 1}
    output = model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {}), ("mistral", {"sliding_window": 8}), ("t5", {"num_layers": 1, "num_decoder_layers": 1})],
)
def test_generate_with_padding_and_changing_sizes(name, settings, cache):
    model = packed(name, **(settings if name == "t5" else settings | {"num_hidden_layers": 1}))
    twin = compiled_copy(model, dynamic=True)
    for batch, length in [(2, 6), (3, 13)]:
        ids = torch.randint(3, 256, (batch, length))
        mask = (torch.arange(length) >= 2 * torch.arange(batch)[:, None]).long()
        inputs = {"input_ids": ids, "attention_mask": mask, "cache_implementation": cache}
        assert relative_error(generate(twin, **inputs), generate(model, **inputs)) < 1e-3
    assert all(summary.fusions["rms norm"] for summary in summaries) and summaries


RISING, MIXED = (1, 2, 5, 16, 64, 300, 2000, 1, 7), (5, 1, 2, 16, 64, 300, 2000, 1, 7)


@pytest.mark.parametrize(
    ("dynamic", "lengths", "is_preallocated", "most"),
    [
        (True, MIXED, False, 3),
        (True, MIXED, True, 3),
        (None, MIXED, True, 6),
        (None, RISING, False, 6),
        # The worst order: Dynamo sees the prompt's length vary first, and only later the cache's.
        (None, MIXED, False, 7),
    ],
)
def test_prompts_of_any_length_need_few_graphs(dynamic, lengths, is_preallocated, most):
    model = packed("llama", num_hidden_layers=1, max_position_embeddings=2048)
    twin = compiled_copy(model, dynamic=dynamic, fullgraph=True)
    for length in lengths:
        ids = torch.randint(3, 256, (1, length))
        cache = (
            {"cache": StaticCache(model.config, 2004)}
            if is_preallocated
            else {"cache_implementation": "static"}
        )
        assert relative_error(generate(twin, input_ids=ids, **cache), generate(model, input_ids=ids)) < 1e-3
    assert len(summaries) <= most
    assert all(summary.replays == 1 and summary.fusions["cache write"] == 2 for summary in summaries)


def test_a_decode_step_ignores_the_thread_count():
    """The layers are wide enough for a team of workers, which reads ahead between products."""
    model = packed("llama", "w8a8", hidden_size=512, intermediate_size=1024, num_hidden_layers=1)
    twin, ids, before, results = fresh(model), torch.tensor([[5, 6]]), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            with torch.no_grad():
                results += [twin(ids).logits for _ in range(5)]
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)
    assert relative_error(results[0], model(ids).logits.detach()) < 2e-2


def test_a_swapped_model_under_inductor():
    model = packed("llama", num_hidden_layers=1)
    torch._dynamo.reset()
    assert relative_error(run(torch.compile(model, fullgraph=True), "llama"), run(model, "llama")) < 1e-3


def test_a_swapped_model_is_exported_saved_and_loaded(tmp_path):
    model = packed("llama", "w4a8", num_hidden_layers=1, tie_word_embeddings=True, use_cache=False)
    shapes = {"input_ids": {1: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(model, (), tiny_inputs("llama"), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded, ids = torch.export.load(tmp_path / "model.pt2").module(), torch.randint(3, 256, (2, 7))
    assert torch.equal(loaded(input_ids=ids).logits, model(ids).logits)
