"""Transcribe up to 30 seconds of speech with whisper-tiny.

python examples/whisper.py speech.wav      (16-bit, mono, 16 kHz)
"""

import sys
import wave

import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import torch_rknn

if len(sys.argv) != 2:
    sys.exit(__doc__)
with wave.open(sys.argv[1]) as file:
    if (file.getsampwidth(), file.getnchannels(), file.getframerate()) != (2, 1, 16000):
        sys.exit(f"convert it first: ffmpeg -i {sys.argv[1]} -ar 16000 -ac 1 speech.wav")
    audio = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768

NAME = "openai/whisper-tiny"
model = AutoModelForSpeechSeq2Seq.from_pretrained(NAME, quantization_config=torch_rknn.RknnConfig("w8a8"))
processor = AutoProcessor.from_pretrained(NAME)

features = processor(audio, sampling_rate=16000, return_tensors="pt")
print(processor.decode(model.generate(**features)[0], skip_special_tokens=True).strip())
