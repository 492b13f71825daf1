"""A tiny random chat model in a folder, and what transformers alone makes it say."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

import torch_rknn

CONTEXT = 160
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def save_chat_model(folder):
    """Each printable ASCII character is a token, so any text survives decoding and encoding."""
    alphabet = [*map(chr, range(33, 127)), "Ġ", "Ċ"]  # the last two are the space and the newline
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.15,  # enough for the answer to depend on the whole prompt
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.lm_head.weight.data[tokenizer.eos_token_id] = 0  # so it never stops early
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load_packed(folder, scheme="w8a8", **options):
    config = torch_rknn.RknnConfig(scheme, **({"calibration": False} | options))
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def continuation(model, folder, text, count):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(text, return_tensors="pt")["input_ids"]
    output = model.generate(prompt, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(output[0, prompt.shape[1] :])
