"""A real model says the same on both engines."""

import gc

import pytest
import torch
from engines import on_cpu, on_npu
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_rknn
from torch_rknn import npu
from torch_rknn.generation import Generator

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_the_same_tokens_and_logits(fresh_engine, scheme):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = torch_rknn.swap_linear(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), scheme)
    chat = [{"role": "user", "content": "What is the capital of France? Describe it."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {
        "max_new_tokens": 24,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected, actual = (engine(model.generate, **prompt, **options) for engine in (on_cpu, on_npu))
    assert "Paris" in tokenizer.decode(actual.sequences[0])
    assert torch.equal(actual.sequences, expected.sequences)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))

    generator, ids = Generator(model), prompt["input_ids"][0].tolist()

    def compiled_tokens():
        generator.reset()
        return list(generator.stream(ids, 12))

    tokens = on_cpu(compiled_tokens)
    assert "Paris" in tokenizer.decode(tokens) and on_npu(compiled_tokens) == tokens

    model = generator = None
    gc.collect()
    assert npu.report().resident_bytes == 0
