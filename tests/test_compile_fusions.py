"""Each fusion against the unfused graph and eager, beside near misses that must be left alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_near, run

from torch_rknn.packing import pack_weight


def check(function, args, fusions, **settings):
    fused, summary = run(function, *args, **settings)
    unfused, plain = run(function, *args, fuse=False, **settings)
    for want in (unfused, function(*args)):
        for pair in zip(*(x if isinstance(x, tuple) else (x,) for x in (fused, want)), strict=True):
            assert_near(*pair)
    assert summary.fusions == fusions
    assert plain.fusions.keys() <= {"attention", "layer norm"}  # those that the graph calls by name
    return summary


def scale(x, epsilon=1e-6):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def rescaled_between(x, w, y):
    copy = x.clone()
    factor = scale(copy)
    copy.mul_(y)
    return copy * factor


RMS, LAYER = {"rms norm": 1}, {"layer norm": 1}
NORMS = {
    "llama": (lambda x, w, y: w * (x.float() * scale(x.float())).to(x.dtype), RMS),
    "gemma": (lambda x, w, y: (x.float() * scale(x.float()) * (1.0 + w.float())).type_as(x), RMS),
    "other spelling": (lambda x, w, y: (1e-6 + (x * x).mean(dim=2, keepdim=True)).pow(-0.5) * x * w, RMS),
    "transposed": (lambda x, w, y: x.transpose(0, 1) * scale(x.transpose(0, 1)) * w, RMS),
    "layer": (lambda x, w, y: (c := centred(x)) * scale(c) * w + w, LAYER),
    "bias, then weight": (lambda x, w, y: (x * scale(x) + w) * w, RMS),
    "a full tensor as the weight": (lambda x, w, y: x * scale(x) * y, RMS),
    "scale also returned": (lambda x, w, y: (x * (s := scale(x)), s), RMS),
    "centred by another's mean": (lambda x, w, y: (c := x - y.mean(-1, keepdim=True)) * scale(c), RMS),
    "another's scale": (lambda x, w, y: x * scale(y), {}),
    "scale along columns": (lambda x, w, y: x * scale(x).transpose(1, 2), {}),
    "mean of columns": (lambda x, w, y: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), {}),
    "cubes": (lambda x, w, y: x * torch.rsqrt(x.pow(3).mean(-1, keepdim=True) + 99), {}),
    "tensor epsilon": (lambda x, w, y: x * scale(x, y[..., :1] ** 2), {}),
    "changed in between": (rescaled_between, {}),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm(name):
    function, fusions = NORMS[name]
    dtype = torch.bfloat16 if name in ("llama", "gemma") else torch.float32
    check(
        function,
        [x.to(dtype) for x in (torch.randn(2, 24, 24), torch.randn(24), torch.randn(2, 24, 24))],
        fusions,
    )


ROTATIONS = {
    "slices": (lambda x, y: torch.cat((-x[..., 10:], x[..., :10]), -1), True),
    "chunks": (lambda x, y: torch.cat([x.chunk(2, 3)[1].neg(), x.chunk(2, 3)[0]], dim=3), True),
    "sign on the other half": (lambda x, y: torch.cat((x[..., 10:], -x[..., :10]), -1), False),
    "halves not swapped": (lambda x, y: torch.cat((-x[..., :10], x[..., 10:]), -1), False),
    "uneven": (lambda x, y: torch.cat((-x[..., 8:], x[..., :8]), -1), False),
    "interleaved": (lambda x, y: torch.cat((-x[..., 1::2], x[..., ::2]), -1), False),
    "another tensor": (lambda x, y: torch.cat((-y[..., 10:], x[..., :10]), -1), False),
    "along positions": (lambda x, y: torch.cat((-x[:, :, 10:], x[:, :, :10]), 2), False),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotary(name):
    turn, matches = ROTATIONS[name]
    args = [*torch.randn(2, 2, 20, 3, 20).transpose(2, 3), *torch.randn(2, 2, 1, 20, 20)]
    check(lambda x, y, cos, sin: x * cos + turn(x, y) * sin, args, {"rotary": 1} if matches else {})


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("half", "cubic", "matches"), [(0.5, 0.044715, True), (0.5, 0.045, False), (0.6, 0.044715, False)]
)
def test_gelu(half, cubic, matches, dynamic):
    def gelu(x):
        return half * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))

    check(gelu, [torch.randn(5, 33) * 3], {"gelu": 1} if matches else {}, dynamic=dynamic)


REPEATS = {
    "expand": (lambda x: x[:, :, None].expand(2, 2, 3, 11, 16).reshape(2, 6, 11, 16), True),
    "interleave": (lambda x: x.repeat_interleave(3, dim=1), True),
    "one head": (lambda x: x[:, :1].expand(2, 6, 11, 16), True),
    "tiled": (lambda x: x[:, None].expand(2, 3, 2, 11, 16).reshape(2, 6, 11, 16), False),
    "concatenated": (lambda x: torch.cat([x, x, x], 1), False),
}


@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads(name):
    repeat, matches = REPEATS[name]
    args = [torch.randn(2, 6, 5, 16), *torch.randn(2, 2, 2, 11, 16)]
    fusions = {"attention": 1} | ({"grouped heads": 1} if matches else {})
    summary = check(lambda q, k, v: F.scaled_dot_product_attention(q, repeat(k), repeat(v)), args, fusions)
    assert (summary.steps == 1) == matches


def linear(x, blob, bias=None):
    return torch.ops.rknn.linear(x, blob, bias, 48)


def changed_input(x, a, b, row, y):
    copy = x.clone()
    first = linear(copy, a)
    copy.add_(1)
    return first, linear(copy, b)


MERGED = {"merged product": 1}
PRODUCTS = {
    "bias": (lambda x, a, b, row, y: linear(x, a) + row, {"bias": 1}),
    "second bias": (lambda x, a, b, row, y: linear(x, a, row) + row, {"residual": 1}),
    "gelu": (lambda x, a, b, row, y: F.gelu(linear(x, a, row)), {"activation": 1}),
    "residual": (lambda x, a, b, row, y: y + linear(x, a), {"residual": 1}),
    "through a reshape": (
        lambda x, a, b, row, y: linear(x.flatten(0, 1), a).view(y.shape) + y,
        {"residual": 1},
    ),
    "relu last": (lambda x, a, b, row, y: F.relu(linear(x, a) + y), {"residual": 1, "activation": 1}),
    "relu first": (lambda x, a, b, row, y: F.relu(linear(x, a)) + y, {"activation": 1}),
    "transposed stream": (
        lambda x, a, b, row, y: F.layer_norm(y.mT.contiguous().mT + 1 + linear(x, a), (48,)),
        {"residual": 1, "layer norm": 1},
    ),
    "shared input": (lambda x, a, b, row, y: (linear(x, a), linear(x, b, row)), MERGED),
    "gated": (
        lambda x, a, b, row, y: F.silu(linear(x, a)) * linear(x, b) + y,
        {"activation": 1, "gate": 1, "residual": 1} | MERGED,
    ),
    "gate comes second": (
        lambda x, a, b, row, y: linear(x, b) * F.silu(linear(x, a)),
        {"activation": 1, "gate": 1} | MERGED,
    ),
    "gate made later": (lambda x, a, b, row, y: (linear(x, a), linear(x, b) * y.tanh()), {"gate": 1}),
    "activation after a residual": (lambda x, a, b, row, y: F.silu(linear(x, a) + y), {"residual": 1}),
    "two activations": (lambda x, a, b, row, y: F.silu(F.gelu(linear(x, a))), {"activation": 1}),
    "also returned": (lambda x, a, b, row, y: (z := linear(x, a), F.silu(z)), {}),
    "read twice": (lambda x, a, b, row, y: (z := linear(x, a)) * z, {}),
    "subtracted": (lambda x, a, b, row, y: y - linear(x, a), {}),
    "one value a row": (lambda x, a, b, row, y: linear(x, a) * y[..., :1], {}),
    "columns reversed by a view": (lambda x, a, b, row, y: linear(x, a).view(-1, 2).T + y.view(2, -1), {}),
    "different inputs": (lambda x, a, b, row, y: (linear(x, a), linear(y, b)), {}),
    "last row": (
        lambda x, a, b, row, y: linear(F.layer_norm(linear(x, a, row) + y, (48,))[-1, -1:], b),
        {"residual": 1, "layer norm": 1, "last row only": 2},
    ),
    "last row of each": (lambda x, a, b, row, y: linear(linear(x, a)[:, -1], b), {}),
    "last row and the first": (lambda x, a, b, row, y: (z := linear(x, a))[-1, -1] - z[0, 0], {}),
    "last row of a result": (lambda x, a, b, row, y: (z := linear(x, a), z[-1, -1].neg()), {}),
    "input changed in between": (changed_input, {}),
}


@pytest.mark.parametrize(
    ("name", "scheme", "rows"),
    [*((name, "w8a8", 19) for name in PRODUCTS), ("gated", "w4a8", 1), ("gated", "fp16", 70)],
)
def test_products(name, scheme, rows):
    function, fusions = PRODUCTS[name]
    blobs = [pack_weight(torch.randn(48, 48) / 7, scheme, seed=seed) for seed in (1, 2)]
    x, y = torch.randn(2, 2, rows, 48)
    check(function, [x, *blobs, torch.randn(48), y], fusions)
