"""Swap the Linear layers of a small chat model, then stream an answer from the tuned kernels.

python examples/swapped_llm.py [--model NAME] [--scheme w4a8] ["your question"]
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_rknn


class TimedStreamer(TextStreamer):
    """Notes when the prompt went in, and when each token came out."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())
        super().put(value)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("question", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--scheme", default="w8a8")
parser.add_argument("--max-new-tokens", type=int, default=100)
args = parser.parse_args()

torch_rknn.use_big_cores()
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
torch_rknn.swap_linear(model, args.scheme)
report = torch_rknn.report(model)
print(report, f"\n> {args.question}", sep="\n")

prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": args.question}], add_generation_prompt=True, return_tensors="pt"
)
streamer = TimedStreamer(tokenizer)
model.generate(**prompt, max_new_tokens=args.max_new_tokens, do_sample=False, streamer=streamer)

start, first, *rest = streamer.times
print(f"\nSize:    {report.float_bytes / 1e6:.0f} MB before, {report.bytes / 1e6:.0f} MB after")
print(f"Prefill: {prompt['input_ids'].shape[1] / (first - start):.1f} tokens per second")
if rest:
    print(f"Decode:  {len(rest) / (rest[-1] - first):.1f} tokens per second")
print(f"Engine:  {torch_rknn.npu.describe()}")
print(f"Kernels: {torch_rknn.kernel_set()}, on {torch.get_num_threads()} threads")
