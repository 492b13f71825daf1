"""Rank sentences against a question with all-MiniLM-L6-v2, calibrated on those sentences.

python examples/sentence_embeddings.py ["A question"]
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import torch_rknn

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Bread needs an hour to rise before it is baked.",
    "A heat sink and a small fan stop the board from throttling.",
    "The train to the coast leaves at nine.",
]
tokenizer = AutoTokenizer.from_pretrained(NAME)
question = " ".join(sys.argv[1:]) or "How do I keep my computer cool?"
batch = tokenizer([question, *SENTENCES], padding=True, return_tensors="pt")
model = torch_rknn.swap_linear(AutoModel.from_pretrained(NAME), "w8a8", calibration=[batch])

with torch.no_grad():
    tokens = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
vectors = torch.nn.functional.normalize(tokens.sum(1))
for score, sentence in sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
