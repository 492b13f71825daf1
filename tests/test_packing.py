import hashlib

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from torch_rknn.balance import Statistics
from torch_rknn.packing import pack_weight, packed_size, read_header, repack_weight, unpack_weight
from torch_rknn.schemes import SCHEMES, find_scheme

# Relative error on normal weights: the step's uniform noise, with room for small matrices.
TOLERANCE = {"w8a8": 0.012, "w8a16": 0.012, "w4a8": 0.12, "w4a16": 0.12, "fp16": 5e-4}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_encoding = pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "fp16"])


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def statistics_of(inputs, gram=False):
    return Statistics(len(inputs), inputs.square().sum(0), inputs.T @ inputs if gram else None)


@pytest.mark.sanitized
@hypothesis.given(
    n=st.integers(1, 70),
    k=st.sampled_from([17, 31, 32, 33, 64, 100, 288, 1024, 2080, 8200]),
    scheme=st.sampled_from(list(SCHEMES)),
    dtype=st.sampled_from(DTYPES),
    transposed=st.booleans(),
)
def test_round_trip(n, k, scheme, dtype, transposed):
    weight = torch.randn(k, n).to(dtype).T if transposed else torch.randn(n, k).to(dtype)
    blob = pack_weight(weight, scheme)
    assert blob.shape == (packed_size(n, k, scheme),)
    assert read_header(blob) == (n, k, SCHEMES[scheme])
    assert error(unpack_weight(blob), weight) < TOLERANCE[scheme] * (1.5 if n * k < 256 else 1)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_kernels_multiply_by_what_unpacking_gives(scheme):
    weight, inputs = torch.randn(45, 200) * torch.rand(200), torch.randn(5, 200) * torch.rand(200)
    blob = pack_weight(weight, scheme, statistics=statistics_of(inputs), seed=3)
    output = torch.ops.rknn.linear(inputs, blob, None, 45)
    assert error(output, inputs @ unpack_weight(blob).T) < (0.012 if scheme.endswith("a8") else 1e-3)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("scheme", "digest"),
    [("w8a8", "1cd700accd82d3bf"), ("w4a8", "1d407809c1f2223a"), ("fp16", "8607029e5765e6f2")],
)
def test_every_machine_packs_the_same_bytes(kernel_set, threads, scheme, digest, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    index = torch.arange(300 * 200).view(300, 200)
    weight = ((index * index % 8191 - 4095) * (1 + index % 200 % 7)).float()
    blob = pack_weight(weight, scheme, statistics=Statistics(9, 1.0 + torch.arange(200) % 13), seed=5)
    assert hashlib.sha256(blob.numpy().tobytes()).hexdigest()[:16] == digest


@every_encoding
@pytest.mark.parametrize("dtype", DTYPES)
def test_strides_and_dtype_do_not_change_the_bytes(kernel_set, scheme, dtype):
    base = torch.randn(150, 210).to(dtype)
    for view in (base.T, base[::2, 1::3], base[3:, 5:], base[:1].expand(40, -1), base[:, :1].expand(-1, 40)):
        assert torch.equal(pack_weight(view, scheme), pack_weight(view.contiguous().float(), scheme))


def test_float_activations_store_the_same_weights():
    weight = torch.randn(40, 96)
    for bits in "48":
        integer, floating = pack_weight(weight, f"w{bits}a8"), pack_weight(weight, f"w{bits}a16")
        assert torch.equal(integer[64:], floating[64:])


def test_the_seed_picks_the_signs():
    weight = torch.randn(8, 64)
    assert not torch.equal(pack_weight(weight, "w8a8", seed=1), pack_weight(weight, "w8a8", seed=2))


@every_encoding
def test_rows_of_any_size_keep_their_accuracy_and_zeros_stay_zero(scheme):
    weight = torch.randn(5, 512) * torch.tensor([1e-33, 1e-8, 1, 1e30, 0])[:, None]
    unpacked = unpack_weight(pack_weight(weight, scheme))
    assert all(error(unpacked[row], weight[row]) < 2 * TOLERANCE[scheme] for row in range(4))
    assert not unpacked[4].any()
    assert not unpack_weight(pack_weight(torch.zeros(3, 40), scheme)).any()


def test_fp16_keeps_half_weights_exactly():
    weight = (torch.randn(9, 70) * torch.logspace(-7, 3, 70)).half()
    assert torch.equal(unpack_weight(pack_weight(weight, "fp16"), torch.float16), weight)


@every_encoding
@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
def test_empty_weights(scheme, shape):
    assert unpack_weight(pack_weight(torch.empty(shape), scheme)).shape == shape


def test_four_bit_steps_beat_q4_0_with_fewer_bits():
    weight = torch.randn(256, 2048)
    groups = weight.view(-1, 32)
    step = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    q4_0 = ((groups / step).round().clamp(-8, 7) * step).view_as(weight)
    blob = pack_weight(weight, "w4a8")
    assert 8 * len(blob) / weight.numel() < 4.5
    assert error(unpack_weight(blob), weight) < error(q4_0, weight)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_statistics_lower_the_error_on_new_inputs(kernel_set, scheme):
    mixing = torch.randn(150, 150) * torch.logspace(0, -2, 150)[:, None] * torch.randn(150).exp()
    seen, unseen, weight = (
        torch.randn(8000, 150) @ mixing,
        torch.randn(500, 150) @ mixing,
        torch.randn(70, 150),
    )
    plain, balanced, fed_back = (
        error(unseen @ unpack_weight(pack_weight(weight, scheme, statistics=statistics)).T, unseen @ weight.T)
        for statistics in (None, statistics_of(seen), statistics_of(seen, gram=True))
    )
    assert balanced < 0.8 * plain
    assert fed_back < 0.7 * balanced


@pytest.mark.parametrize("gram", [False, True])
@pytest.mark.parametrize("live", [0, 32])
def test_channels_that_calibration_never_saw_keep_their_weights(gram, live):
    inputs, weight = torch.randn(2, 64) * (torch.arange(64) < live), torch.randn(64, 64)
    blob = pack_weight(weight, "w8a8", statistics=statistics_of(inputs, gram))
    assert error(unpack_weight(blob), weight) < 0.03


def test_repacking_keeps_the_balance():
    inputs, weight = torch.randn(256, 128) * torch.randn(128).mul(1.5).exp(), torch.randn(64, 128)
    calibrated = pack_weight(torch.randn(64, 128), "w4a8", statistics=statistics_of(inputs))
    kept, lost = (
        error(inputs @ unpack_weight(blob).T, inputs @ weight.T)
        for blob in (repack_weight(calibrated, weight, seed=1), pack_weight(weight, "w4a8"))
    )
    assert kept < 0.8 * lost
    with pytest.raises(ValueError, match=r"shape \[64, 128\], got \[128, 64\]"):
        repack_weight(calibrated, weight.T, seed=1)


@every_encoding
@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_a_non_finite_weight_is_named(kernel_set, scheme, value):
    weight = torch.randn(70, 45)
    weight[66, 44] = float(value)
    with pytest.raises(ValueError, match=rf"got {value} at \[66, 44\]"):
        pack_weight(weight, scheme)


def test_bad_arguments_are_named():
    weight = torch.randn(4, 32)
    with pytest.raises(ValueError, match=r"w8a8, w4a8, fp16, w8a16, w4a16; got 'int8'"):
        find_scheme("int8")
    with pytest.raises(ValueError, match=r"got shape \[4, 32\] in torch.float64"):
        pack_weight(weight.double(), "w8a8")
    with pytest.raises(ValueError, match="on meta"):
        pack_weight(weight.to("meta"), "w8a8")
    with pytest.raises(RuntimeError, match="at most 131071 input features"):
        pack_weight(weight[:1, :1].expand(1, 131072), "w8a8")
    with pytest.raises(ValueError, match=r"statistics of shape \[32\], got \[8\]"):
        pack_weight(weight, "w8a8", statistics=statistics_of(torch.ones(2, 8)))
    with pytest.raises(RuntimeError, match="truncated"):
        read_header(pack_weight(weight, "w8a8")[:-1])


@every_encoding
@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_looks_rows_up(kernel_set, scheme, dtype):
    table = torch.randn(100, 45)
    blob = pack_weight(table, scheme)
    indices = torch.randint(100, (50, 3)).T
    for given in (indices, indices.int(), indices[0, 0], indices[:0]):
        rows = torch.ops.rknn.embedding(given, blob, 45, dtype)
        assert torch.equal(rows, unpack_weight(blob)[given].to(dtype))
    assert torch.equal(
        unpack_weight(blob, dtype, indices), torch.ops.rknn.embedding(indices, blob, 45, dtype)
    )


def test_embedding_checks_its_arguments():
    blob = pack_weight(torch.randn(10, 32), "w8a8")
    torch.library.opcheck(
        torch.ops.rknn.embedding.default, (torch.tensor([[1, 9]]), blob, 32, torch.bfloat16)
    )
    for index, width, dtype, message in [
        (10, 32, torch.float32, "expected 0 to 9, got 10"),
        (-1, 32, torch.float32, "expected 0 to 9, got -1"),
        (0.0, 32, torch.float32, "got torch.float32"),
        (0, 31, torch.float32, "rows of 31, got 32"),
        (0, 32, torch.int8, "got torch.int8"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.ops.rknn.embedding(torch.tensor([index]), blob, width, dtype)
