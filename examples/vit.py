"""Classify a picture with ViT. Needs pillow.

python examples/vit.py picture.jpg
"""

import sys

import torch
from PIL import Image
from transformers import AutoModelForImageClassification, ViTImageProcessorPil

import torch_rknn

if len(sys.argv) != 2:
    sys.exit(__doc__)
NAME = "google/vit-base-patch16-224"
pixels = ViTImageProcessorPil.from_pretrained(NAME)(
    Image.open(sys.argv[1]).convert("RGB"), return_tensors="pt"
)
model = AutoModelForImageClassification.from_pretrained(
    NAME, quantization_config=torch_rknn.RknnConfig("w8a8")
)

with torch.no_grad():
    best = model(**pixels).logits[0].softmax(0).topk(3)
for probability, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
    print(f"{probability:4.0%}  {model.config.id2label[label]}")
