"""Pack a chat model as it loads, compile it, and use transformers' own `generate`.

python examples/compiled_llm.py [--model NAME] ["your question"]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_rknn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("question", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

torch_rknn.use_big_cores()
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(
    args.model, dtype=torch.float32, quantization_config=torch_rknn.RknnConfig("w8a8")
)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": args.question}], add_generation_prompt=True, return_tensors="pt"
)


def answer(label):
    start = time.perf_counter()
    output = model.generate(**prompt, max_new_tokens=64, do_sample=False, cache_implementation="static")
    tokens = output[0, prompt["input_ids"].shape[1] :]
    print(f"{label}: {len(tokens) / (time.perf_counter() - start):.1f} tokens per second")
    return tokenizer.decode(tokens, skip_special_tokens=True)


answer("eager")
model.compile(backend="rknn", dynamic=True)  # generate() would bypass torch.compile(model)
answer("compiling")
print(answer("compiled"))
