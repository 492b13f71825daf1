"""One Llama-style model on two boards, each of which loads only its half of the layers.

board 0$ python examples/two_boards.py 0 tcp://BOARD0:29500 "your question"
board 1$ python examples/two_boards.py 1 tcp://BOARD0:29500

Set GLOO_SOCKET_IFNAME to the interface that joins them. gloo has no authentication: use a private network.
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from torch import nn

import torch_rknn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("rank", type=int, choices=(0, 1))
parser.add_argument("address")
parser.add_argument("question", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()

config = transformers.AutoConfig.from_pretrained(args.model)
half = config.num_hidden_layers // 2


class Elsewhere(nn.Module):
    """Keeps the place of a layer that the other board holds, so that ours keep their checkpoint names."""

    def forward(self, hidden, **_):
        return hidden


class RoundTrip(nn.Module):
    def forward(self, hidden, **_):
        dist.send(torch.tensor(hidden.shape[1]), 1)
        dist.send(hidden.contiguous(), 1)
        dist.recv(result := torch.empty(hidden.shape), 1)
        return result


class Half(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]):
    """Drops the other board's modules before any weight is read."""

    def __init__(self, config):
        config.tie_word_embeddings &= args.rank == 0
        super().__init__(config)
        body = self.model
        if args.rank == 0:  # keeps both the embedding and the head, which often share a table
            body.layers = nn.ModuleList([*body.layers[:half], RoundTrip()])
        else:
            body.embed_tokens, body.norm, self.lm_head = None, nn.Identity(), None
            body.layers = nn.ModuleList([*(Elsewhere() for _ in range(half)), *body.layers[half:]])
            for index, layer in enumerate(body.layers[half:]):
                layer.self_attn.layer_idx = index  # its place in this board's cache


torch_rknn.use_big_cores()
transformers.logging.set_verbosity_error()  # the other half's weights are unused on purpose
packing = torch_rknn.RknnConfig("w8a8", calibration=False)
model = Half.from_pretrained(args.model, dtype=torch.float32, quantization_config=packing)
print(f"board {args.rank} holds {torch_rknn.report(model).bytes / 1e6:.3f} MB", flush=True)
dist.init_process_group("gloo", args.address, rank=args.rank, world_size=2)

if args.rank == 0:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": args.question}], add_generation_prompt=True, return_tensors="pt"
    )
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt, max_new_tokens=64, do_sample=False, streamer=streamer)
    dist.send(torch.tensor(0), 1)  # no more tokens
else:
    cache, length = transformers.DynamicCache(config=config), torch.tensor(0)
    with torch.no_grad():
        while dist.recv(length, 0) == 0 and length > 0:  # recv returns the sender
            dist.recv(hidden := torch.empty(1, int(length), config.hidden_size), 0)
            dist.send(model.model(inputs_embeds=hidden, cache=cache).last_hidden_state, 0)
dist.destroy_process_group()
