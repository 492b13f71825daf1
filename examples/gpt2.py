"""Continue a text with GPT-2, whose Conv1D layers are packed as they are read.

python examples/gpt2.py ["The start of a text"]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_rknn

NAME = "openai-community/gpt2"
model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=torch_rknn.RknnConfig("w8a8"))
tokenizer = AutoTokenizer.from_pretrained(NAME)

prompt = tokenizer(" ".join(sys.argv[1:]) or "The Eiffel Tower is in the city of", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20, do_sample=False)[0]))
