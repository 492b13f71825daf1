import copy

import pytest
import torch
import transformers
from torch import nn

import torch_rknn

SIZES = dict(vocab_size=200, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=2)


def with_packed(model, scheme="w4a8", **options):
    return model.eval(), torch_rknn.swap_linear(copy.deepcopy(model), scheme, **options)


@torch.no_grad()
def test_a_causal_lm_against_torch_and_transformers():
    model, packed = with_packed(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, initializer_range=0.2))
    )
    ids = torch.randint(200, (3, 40))
    accuracy = torch_rknn.compare(model, packed, [ids[:1], {"input_ids": ids[1:]}])
    expected, actual = model(ids, labels=ids), packed(ids, labels=ids)
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=out.logits) for out in (expected, actual))
    )
    assert accuracy.kl == pytest.approx(float(kl.mean()), rel=1e-3)
    agreement = (expected.logits.argmax(-1) == actual.logits.argmax(-1)).float().mean()
    assert 0 < accuracy.top1_agreement == pytest.approx(float(agreement)) and agreement < 1
    assert accuracy.perplexity == pytest.approx(float(actual.loss.exp()), rel=1e-4)
    assert accuracy.original_perplexity == pytest.approx(float(expected.loss.exp()), rel=1e-4)
    assert f"{accuracy.perplexity:.2f}" in str(accuracy)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_not_scored(side):
    model, packed = with_packed(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)), "w4a16")
    ids = torch.randint(200, (1, 20))
    pad = (9, 0) if side == "left" else (0, 9)
    padded = {
        "input_ids": nn.functional.pad(ids, pad),
        "attention_mask": nn.functional.pad(torch.ones_like(ids), pad),
    }
    alone, masked = torch_rknn.compare(model, packed, ids), torch_rknn.compare(model, packed, padded)
    assert masked.kl == pytest.approx(alone.kl, rel=1e-2)
    assert masked.original_perplexity == pytest.approx(alone.original_perplexity, rel=1e-5)


@torch.no_grad()
def test_an_encoder_decoder_is_scored_on_its_labels():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model, packed = with_packed(transformers.T5ForConditionalGeneration(config))
    sample = {
        "input_ids": torch.randint(64, (1, 4)),
        "attention_mask": torch.tensor([[1, 1, 0, 0]]),
        "labels": torch.tensor([[5, 6, 7, -100]]),
    }
    assert torch_rknn.compare(model, packed, sample).perplexity == pytest.approx(
        float(packed(**sample).loss.exp()), rel=1e-4
    )


def test_a_model_without_logits_has_only_errors():
    model, packed = with_packed(transformers.BertModel(transformers.BertConfig(**SIZES)))
    accuracy = torch_rknn.compare(model, packed, torch.randint(200, (2, 8)))
    assert accuracy.kl is accuracy.top1_agreement is accuracy.perplexity is None
    assert 0 < accuracy.output_error < 0.1
    assert "KL" not in str(accuracy)


@torch.no_grad()
def test_the_layer_that_loses_most_comes_first():
    layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, 64), nn.Linear(64, 10))
    model, packed = with_packed(layers, "w8a8", overrides={"2": "w4a8", "3": "fp16"})
    x = torch.randn(50, 64)
    accuracy = torch_rknn.compare(model, packed, x)
    assert list(accuracy.layers) == ["2", "0", "3"]
    hidden = model[:2](x)
    alone = (packed[2](hidden) - model[2](hidden)).norm() / model[2](hidden).norm()
    assert accuracy.layers["2"] == pytest.approx(float(alone), rel=1e-4)
    assert accuracy.output_error == pytest.approx(
        float((packed(x) - model(x)).norm() / model(x).norm()), rel=1e-4
    )
    assert not any(module._forward_hooks for module in model.modules())


def test_a_model_that_was_packed_in_place_is_refused():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="pack a copy"):
        torch_rknn.compare(model, torch_rknn.swap_linear(model), torch.randn(1, 8))
