"""Work whose results must not depend on the CPU. One machine records it, and another replays it."""

import platform
from pathlib import Path

import torch
from layer_checks import SCHEMES, error, packed_linear
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM

import torch_rknn
from torch_rknn import Linear, npu
from torch_rknn._native import control
from torch_rknn.compile import backend

INTEGER_SCHEMES = ["w8a8", "w4a8"]
SHAPES = [(1, 33, 3), (1, 576, 130), (3, 288, 17), (37, 512, 70), (9, 8224, 33)]  # rows, K, N


def integers(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape).to(dtype)


def operator_calls():
    """The name, arguments and keywords of calls whose every bit is defined."""
    for m, k, n in SHAPES:
        a, b, nibbles = integers(m, k), integers(k, n), integers(k, n, low=-8, high=8)
        yield "matmul", (a, b), {}
        yield "matmul", (a, b.T.contiguous()), {"trans_b": True}
        yield "matmul", (a, torch.ops.rknn.pack_b(b)), {}
        yield "matmul", (a, torch.ops.rknn.pack_b(nibbles, b_bits=4)), {}
        yield "matmul", (a >> 4, nibbles), {"a_bits": 4, "b_bits": 4}
        yield "matmul", (a.half() / 4, nibbles.half()), {"out_dtype": torch.float32}  # exact sums
        yield "matmul", (a.half() / 4, nibbles), {"out_dtype": torch.float32}
        yield "pack_b", (b,), {}

        affine = {
            "a_zero_point": integers(1, low=0, dtype=torch.uint8),
            "b_zero_point": integers(n),
            "bias": integers(n, dtype=torch.int32) * 100,
        }
        fixed = {
            "multiplier": integers(n, low=2**30, high=2**31, dtype=torch.int32),
            "shift": integers(n, low=-14, high=-9, dtype=torch.int32),
        }
        for stage in (fixed, {"scale": torch.rand(n) / 1000}):
            yield "qmatmul", (a.to(torch.uint8), b), affine | stage | {"out_dtype": torch.int8}
        yield "quantize", (torch.randn(m, k), torch.tensor(0.02)), {}
        yield "dequantize", (a, torch.tensor(0.02)), {}


def record(folder):
    torch.manual_seed(0)
    calls = [
        (name, *rest, getattr(torch.ops.rknn, name)(*rest[0], **rest[1])) for name, *rest in operator_calls()
    ]
    layers = []
    for scheme in SCHEMES:
        for index, (m, k, n) in enumerate(SHAPES):
            layer = packed_linear(k, n, scheme, bias=True)
            x = torch.randn(m, k).to([torch.float32, torch.float16, torch.bfloat16][index % 3])
            layers.append((scheme, k, n, layer.state_dict(), x, layer(x)))
    prompt, answers = torch.randint(3, 256, (1, 12)), {}
    for scheme in SCHEMES:
        model = torch_rknn.swap_linear(tiny_model("llama"), scheme)
        model.save_pretrained(Path(folder, scheme))
        answers[scheme] = model(prompt).logits
    torch.save((calls, layers, prompt, answers), Path(folder, "recording.pt"))


def replay(folder, float_error):
    calls, layers, prompt, answers = torch.load(Path(folder, "recording.pt"))
    for name, arguments, keywords, expected in calls:
        actual = getattr(torch.ops.rknn, name)(*arguments, **keywords)
        assert torch.equal(actual, expected), (name, [tensor.shape for tensor in arguments], list(keywords))
    for scheme, k, n, state, x, expected in layers:
        layer = Linear(k, n, scheme=scheme)
        layer.load_state_dict(state)
        limit = 0 if scheme in INTEGER_SCHEMES else float_error + torch.finfo(x.dtype).eps
        assert error(layer(x), expected) <= limit, (scheme, x.shape, x.dtype)
    for scheme, expected in answers.items():
        model = AutoModelForCausalLM.from_pretrained(Path(folder, scheme))
        # torch's own operators round differently, which can move an int8 activation by one step.
        limit = 0.01 if scheme in INTEGER_SCHEMES else 4 * float_error
        assert error(model(prompt).logits, expected) <= limit, scheme
    return len(calls) + len(layers) + len(answers)


def compiled_error(folder):
    """How far the compile backend is from eager mode on each kernel set, over a prompt."""
    prompt = torch.load(Path(folder, "recording.pt"))[2]
    model = AutoModelForCausalLM.from_pretrained(Path(folder, "fp16"))
    compiled, errors = torch.compile(model, backend=backend, fullgraph=True), []
    for name in torch_rknn.kernel_sets():
        control("kernel_set", name)
        errors.append(error(compiled(prompt, use_cache=False).logits, model(prompt).logits))
    return max(errors)


def exchange(theirs, ours):
    """Replays `theirs` on each kernel set and on the NPU engine, then records `ours`."""
    torch.set_grad_enabled(False)
    replayed = {}
    with npu.using(device="cpu"):
        for name in torch_rknn.kernel_sets():
            control("kernel_set", name)
            replayed[name] = replay(theirs, 1e-5)
        assert compiled_error(theirs) < 4e-5
        record(ours)
    with npu.using(device="npu"):
        replayed["npu"] = replay(theirs, 1e-3)
    return platform.machine(), replayed, npu.report().npu_calls
