"""The replay's operators, on every kernel set, against ATen in float64."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_near, fresh, in_doubles, run

import torch_rknn
from torch_rknn._native import control
from torch_rknn.compile import summaries

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def check(function, *args):
    """Compiles once, for it is the slow part, and runs on each kernel set."""
    compiled, want, before = fresh(function), in_doubles(function, *args), torch_rknn.kernel_set()
    try:
        for name in torch_rknn.kernel_sets():
            control("kernel_set", name)
            with torch.no_grad():
                results = compiled(*args)
            for got, expected in zip(results, want, strict=True):
                assert_near(got, expected.to(got.dtype))
    finally:
        control("kernel_set", before)
    assert summaries[-1].replays == 1 and not summaries[-1].left_to_aten


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", DTYPES)
def test_functions(dtype):
    def functions(x):
        smooth = F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), x.sigmoid(), x.tanh(), x.sin(), x.cos()
        return *smooth, -x, x**2, x.pow(3), x.rsqrt(), F.relu(x), 2 - x, x / 3, 0.5 * x + 1

    extremes = torch.tensor([0, -0.0, 1e-4, -1e-4, 100, -100, 3e4, math.nan])
    check(functions, torch.cat([torch.randn(203) * 4, extremes]).to(dtype))


def test_sine_of_large_angles():
    angles = torch.cat([torch.rand(4096) * 5e5, torch.tensor([3e7, 1e20, math.inf])])
    check(lambda x: (x.sin(), x.cos()), angles)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", DTYPES)
def test_broadcasts_strides_and_copies(dtype):
    def mixed(x, row, whole):
        turned = x.transpose(0, 2)
        return (
            x * row,
            x[..., ::2] + x[..., 1::2],
            turned.contiguous(),
            turned.reshape(-1) - 1,
            turned / row[:3],
            x + whole,
            torch.cat([x, x[:, :2]], 1),
            x.repeat_interleave(2, dim=1),
            x[1, 2, 3] * 2,
        )

    row = (torch.rand(34) + 1).to(dtype)
    check(mixed, torch.randn(3, 5, 34).to(dtype), row, torch.arange(5)[:, None])


def test_large_tensors_are_split_among_workers():
    check(lambda x, y: (x + y, x * y[0], x[:, :40001] + 1), torch.randn(3, 70001), torch.randn(3, 70001))


def test_integer_positions():
    def positions(start):
        return torch.arange(3, 9) * 2 + start, torch.arange(40000) - start, start.clone()

    start = torch.tensor(2**40)
    got, summary = run(positions, start)
    assert all(map(torch.equal, got, positions(start))) and not summary.left_to_aten


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 7, 64, 1100])
def test_norms(dtype, width):
    def norms(x, weight, bias):
        return (
            F.layer_norm(x, (width,), weight, bias),
            F.layer_norm(x.transpose(0, 1), (width,)),
            F.rms_norm(x, (width,), weight, 1e-6),
            x.mean(-1, keepdim=True),
        )

    check(norms, *(tensor.to(dtype) for tensor in (torch.randn(3, 20, width) + 3, *torch.randn(2, width))))


def masks(batch, heads, queries, keys, dtype):
    position = torch.arange(queries)[:, None] + (keys - queries) // 2
    causal = torch.arange(keys) <= position
    padded = causal & (torch.arange(keys) >= torch.arange(batch)[:, None, None, None] * (keys // 2 + 1))
    return [
        causal,
        causal & (torch.arange(keys) > position - 9),
        padded,  # some rows see nothing
        torch.rand(batch, heads, queries, keys) < 0.5,
        (torch.rand(keys, queries) < 0.7).T,
        torch.zeros(queries, keys, dtype=torch.bool),
        torch.randn(1, heads, queries, keys).to(dtype),
        torch.where(padded, 0, -math.inf).to(dtype),
        torch.where(causal, 0, torch.finfo(dtype).min).to(dtype),
    ]


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "queries", "keys", "depth", "width"),
    [
        (torch.float32, 6, 2, 1, 700, 64, 64),
        (torch.bfloat16, 8, 1, 1, 37, 80, 24),
        (torch.float16, 2, 2, 3, 300, 5, 130),
        (torch.float32, 3, 3, 9, 9, 16, 16),
        (torch.float32, 6, 2, 50, 150, 20, 33),
        (torch.bfloat16, 4, 2, 71, 200, 64, 64),
        (torch.float16, 1, 1, 40, 65, 32, 8),
    ],
)
def test_attention(dtype, heads, key_heads, queries, keys, depth, width):
    def attend(q, k, v, masks):
        variants = [{}, {"is_causal": True}, {"scale": 0.7}, *({"attn_mask": mask} for mask in masks)]
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **more) for more in variants]

    q = torch.randn(2, queries, heads, depth).transpose(1, 2)
    k, v = torch.randn(2, key_heads, keys, depth), torch.randn(2, key_heads, keys + 3, width)
    check(attend, q.to(dtype), k.to(dtype), v.to(dtype)[:, :, 3:], masks(2, heads, queries, keys, dtype))


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_reads_only_the_filled_part(queries):
    q, (k, v) = torch.randn(1, 2, queries, 16), torch.randn(2, 1, 2, 400, 16)
    want = F.scaled_dot_product_attention(q, k[:, :, :30], v[:, :, :30])
    k[:, :, 30:] = v[:, :, 30:] = math.nan
    got, _ = run(lambda *args: F.scaled_dot_product_attention(*args), q, k, v, torch.arange(400)[None] < 30)
    assert_near(got, want)


@pytest.mark.parametrize("queries", [1, 100])
def test_attention_keeps_nan_and_ignores_the_thread_count(queries):
    q, (k, v) = torch.randn(1, 4, queries, 32), torch.randn(2, 1, 4, 900, 32)
    q[0, 0, 0, 0] = math.nan
    compiled, before, results = (
        fresh(lambda *args: F.scaled_dot_product_attention(*args)),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(compiled(q, k, v))
    finally:
        torch.set_num_threads(before)
    assert results[0].isnan().sum() == 32 and results[0][0, 0, 0].isnan().all()
    assert torch.equal(results[0].nan_to_num(), results[1].nan_to_num())


@pytest.mark.sanitized
def test_cache_write():
    compiled = fresh(lambda cache, positions, values: cache.index_copy_(2, positions, values))
    cache, values = torch.zeros(2, 3, 8, 5), torch.randn(2, 2, 3, 5).transpose(1, 2)
    want = cache.index_copy(2, torch.tensor([7, 1]), values)
    assert compiled(cache, torch.tensor([7, 1]), values) is cache
    assert torch.equal(cache, want) and cache._version == 1
    assert summaries[-1].fusions == {"cache write": 1}
    for bad in (8, -1):
        with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
            compiled(cache, torch.tensor([0, bad]), values)
        assert torch.equal(cache, want)


def test_a_team_has_no_data_race():
    build = [sys.executable, Path(__file__).parents[1] / "csrc" / "build.py", "team", "--sanitizer", "thread"]
    program = subprocess.check_output(build, text=True).strip()
    assert subprocess.check_output([program], text=True) == "ok\n"
