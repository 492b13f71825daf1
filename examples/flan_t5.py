"""Follow an instruction with flan-t5-small, an encoder and a decoder.

python examples/flan_t5.py ["An instruction"]
"""

import sys

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import torch_rknn

NAME = "google/flan-t5-small"
model = AutoModelForSeq2SeqLM.from_pretrained(NAME, quantization_config=torch_rknn.RknnConfig("w8a8"))
tokenizer = AutoTokenizer.from_pretrained(NAME)

instruction = " ".join(sys.argv[1:]) or "Translate English to German: The house is wonderful."
answer = model.generate(**tokenizer(instruction, return_tensors="pt"), max_new_tokens=40)
print(tokenizer.decode(answer[0], skip_special_tokens=True))
