"""torch_rknn.Linear: its numbers, shapes, errors and threads."""

import functools
import threading

import numpy as np
import on_npu
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from layer_checks import SCHEMES, error, packed_linear
from torch import nn

import torch_rknn

INTEGER_SCHEMES = ["w8a8", "w4a8"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Against the layer's own weights: what rounding the activations costs.
ACTIVATION_ERROR = {"w8a8": 0.02, "w4a8": 0.02, "fp16": 1e-3, "w8a16": 1e-3, "w4a16": 1e-3}
# Against the float layer.
TOTAL_ERROR = {"w8a8": 0.02, "w4a8": 0.12, "fp16": 1e-3, "w8a16": 0.012, "w4a16": 0.12}
ROW_COUNTS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257]


def decode(blob):
    """Reads a blob as docs/checkpoints.md describes it, with none of the package's code."""
    data = blob.numpy().tobytes()
    encoding, flags = data[6], data[7]
    n, k, tile_n, tile_k, segment_k, rotation = (int(value) for value in np.frombuffer(data, "<i4", 6, 8))
    rows, depth, position = -(-n // 32) * 32, -(-k // 32) * 32, 64

    def section(dtype, count):
        nonlocal position
        values = np.frombuffer(data, dtype, count, position)
        position += -(-values.nbytes // 64) * 64
        return values

    input_scales = section("<f4", depth) if flags & 1 else np.ones(depth)
    channel_scales = section("<f4", rows) if flags & 2 else np.ones(rows)
    if flags & 4:
        section("<i4", rows)
    if encoding == 3:
        steps = section("i1", rows * depth // 32).reshape(rows // 32, depth // 32, 1, 32, 1).astype(np.int64)
        pairs = section("i1", rows * depth // 2).reshape(rows // 32, depth // 32, 4, 32, 4)
        weights = np.concatenate([(pairs << 4) >> 4, pairs >> 4], -1) * steps
        weights = weights.transpose(0, 3, 1, 2, 4).reshape(rows, depth)
    else:
        segments = []
        for start in range(0, depth, segment_k):
            tiles = section("i1" if encoding == 0 else "<f2", rows * min(segment_k, depth - start))
            tiles = tiles.reshape(rows // tile_n, -1, tile_n, tile_k)
            segments.append(tiles.transpose(0, 2, 1, 3).reshape(rows, -1))
        weights = np.concatenate(segments, 1)
    return input_scales, rotation, weights[:n], channel_scales[:n]


@functools.cache
def hadamard(size):
    return np.ones((1, 1)) if size <= 1 else np.kron([[1, 1], [1, -1]], hadamard(size // 2))


def oracle(layer, x):
    """The layer in float64 and int64, and how far float32 rounding may move each output."""
    input_scales, rotation, weights, channel_scales = decode(layer.packed)
    rows = np.pad(x.double().numpy(), [(0, 0), (0, len(input_scales) - x.shape[1])]) * input_scales
    rows = (rows.reshape(len(x), -1, max(rotation, 1)) @ hadamard(rotation)).reshape(len(x), -1)
    sizes = np.abs(weights.astype(np.float64))
    slack = 2e-6 * np.abs(rows) @ sizes.T
    if layer.scheme in INTEGER_SCHEMES:
        scales = np.abs(rows).max(1, keepdims=True) / 127
        sums = np.rint(rows / scales).astype(np.int64) @ weights.astype(np.int64).T * scales
        near_ties = np.abs(np.abs(rows / scales) % 1 - 0.5) < 2e-4
        slack += near_ties @ sizes.T * scales
    else:
        sums = rows @ weights.astype(np.float64).T
        slack += on_npu.float_input_error() * np.abs(rows) @ sizes.T
        if layer.scheme != "fp16":  # two int8 digits in base 254 are within half a unit of each value
            slack += np.abs(rows).max(1, keepdims=True) / (2 * 127 * 254) * sizes.sum(1)
    bias = 0 if layer.bias is None else layer.bias.double().numpy()
    return sums * channel_scales + bias, slack * np.abs(channel_scales) + 2e-7 * np.abs(bias)


def assert_matches_oracle(layer, x):
    expected, slack = oracle(layer, x)
    output = layer(x)
    assert output.dtype == x.dtype
    slack = slack + np.abs(expected) * torch.finfo(x.dtype).eps + torch.finfo(x.dtype).tiny * 2**-10
    assert (np.abs(output.double().numpy() - expected) <= slack).all()


@pytest.mark.sanitized
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    scheme=st.sampled_from(SCHEMES),
    dtype=st.sampled_from(DTYPES),
    m=st.integers(1, 70),
    k=st.integers(1, 600),
    n=st.integers(1, 140),
    bias=st.booleans(),
)
def test_any_shape_matches_the_oracle(kernel_set, scheme, dtype, m, k, n, bias):
    torch.manual_seed(m * k + n)
    assert_matches_oracle(packed_linear(k, n, scheme, bias), torch.randn(m, k).to(dtype))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("k", "n"), [(33, 3), (288, 17), (4304, 2), (8192 + 32, 33), (14336, 65)])
def test_odd_and_long_shapes_match_the_oracle(kernel_set, scheme, k, n):
    layer = packed_linear(k, n, scheme, bias=True)
    for m in (1, 8, 37):
        assert_matches_oracle(layer, torch.randn(m, k))


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES)
@pytest.mark.parametrize("k", [64, 4096, 16384])
def test_extreme_sums_are_exact(kernel_set, scheme, k):
    """Weights and inputs are made so that, once rotated, every integer is the largest of its sign."""
    layer = packed_linear(k, 32, scheme)
    blob = layer.packed.clone()
    payload = 32 * k // (2 if scheme == "w4a8" else 1)
    for byte, step in [(127, 15), (-127, -15), (-128, 15), (-120, 15), (-120, -15), (119, 15)]:
        blob[-payload:] = byte
        if scheme == "w4a8":
            blob[-payload - k : -payload] = step
        layer.weight = blob.clone()
        input_scales, rotation, weights, channel_scales = decode(blob)
        x = torch.zeros(8, k)
        x[:, ::rotation] = torch.tensor(1 / input_scales[::rotation]) * torch.tensor([[127.0], [-127.0]] * 4)
        sums = np.array([[127], [-127]] * 4) * weights.astype(np.int64).sum(1)
        for m in (1, 8):
            np.testing.assert_allclose(layer(x[:m]).numpy(), sums[:m] * channel_scales, rtol=1e-6)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantization_loss(scheme):
    original, x = nn.Linear(512, 96), torch.randn(16, 512)
    layer = torch_rknn.Linear.from_float(original, scheme)
    assert error(layer(x), original(x)) < TOTAL_ERROR[scheme]
    assert error(layer(x), x @ layer.weight.clone().T + layer.bias) < ACTIVATION_ERROR[scheme]


@pytest.fixture
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES)
def test_a_row_has_the_same_bits_in_any_batch_and_thread_count(kernel_set, scheme, restore_threads):
    layer, x = packed_linear(576, 200, scheme, bias=True), torch.randn(max(ROW_COUNTS), 576)
    x[1::2] *= 1000
    alone = torch.stack([layer(row) for row in x])
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        for m in ROW_COUNTS:
            assert torch.equal(layer(x[:m]), alone[:m]), (threads, m)


@pytest.mark.parametrize("scheme", ["fp16", "w8a16", "w4a16"])
def test_float_rows_are_unaffected_by_their_neighbours(kernel_set, scheme):
    layer, x = packed_linear(576, 200, scheme), torch.randn(max(ROW_COUNTS), 576)
    x[1:] *= 1000
    for m in ROW_COUNTS:
        assert error(layer(x[:m])[0], layer(x[0])) < 1e-5


@pytest.mark.parametrize("scheme", SCHEMES)
class TestEachScheme:
    @pytest.mark.parametrize("shape", [(), (0,), (2, 0), (3, 1, 2)])
    def test_leading_dimensions(self, scheme, shape):
        layer, x = packed_linear(64, 5, scheme, bias=True), torch.randn(*shape, 64)
        assert torch.equal(layer(x), layer(x.reshape(-1, 64)).reshape(*shape, 5))

    def test_strided_inputs(self, scheme):
        layer = packed_linear(64, 17, scheme)
        views = [torch.randn(4, 128)[:, ::2], torch.randn(64, 4).T, torch.randn(64).expand(4, 64)]
        views += [
            torch.randn(4, 99)[:, 3:67],
            torch.randn(3, 5, 64).transpose(0, 1),
            torch.ones(1).expand(64),
        ]
        for view in views:
            assert torch.equal(layer(view), layer(view.contiguous()))

    def test_a_transposed_weight(self, scheme):
        dense, strided = nn.Linear(64, 17, bias=False), nn.Linear(64, 17, bias=False)
        strided.weight = nn.Parameter(dense.weight.T.contiguous().T)
        assert torch.equal(*(torch_rknn.swap_linear(layer, scheme).packed for layer in (dense, strided)))

    def test_zero_and_tiny_rows(self, kernel_set, scheme):
        original = nn.Linear(64, 8)
        original.weight.data[3] = 0
        layer = torch_rknn.swap_linear(original, scheme)
        output = layer(torch.stack([torch.zeros(64), torch.full((64,), 1e-37), torch.randn(64)]))
        assert torch.equal(output[0], original.bias)
        assert output[2, 3] == original.bias[3]
        torch.testing.assert_close(output[1], original.bias.detach(), rtol=0, atol=1e-30)

    def test_non_finite_rows_stay_so_and_spare_the_others(self, kernel_set, scheme):
        layer, clean = packed_linear(64, 8, scheme), torch.randn(3, 64)
        x = clean.clone()
        x[0, 5], x[1, 63] = torch.nan, torch.inf
        assert not layer(x)[:2].isfinite().any()
        assert torch.equal(layer(x)[2], layer(clean)[2])

    def test_fp16_inputs_do_not_overflow_the_sums(self, kernel_set, scheme):
        original = nn.Linear(1024, 16, bias=False)
        nn.init.constant_(original.weight, 0.01)
        output = torch_rknn.swap_linear(original, scheme)(torch.ones(1024, dtype=torch.float16))
        assert error(output, torch.full((16,), 10.24)) < 0.02


def test_an_outlier_does_not_drown_the_row(kernel_set):
    original, x = nn.Linear(1024, 64, bias=False), torch.randn(8, 1024)
    nn.init.normal_(original.weight).data[:, 0] = 0
    x[:, 0] = 100
    assert error(torch_rknn.swap_linear(original)(x), original(x)) < 0.05


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 63), r"last dimension is 64, got shape \[2, 63\]"),
        (torch.ones(()), r"last dimension is 64, got shape \[\]"),
        (torch.ones(64).double(), "float32, float16 or bfloat16, got torch.float64"),
        (torch.ones(64).long(), "float32, float16 or bfloat16, got torch.int64"),
        (torch.ones(64, device="meta"), "on one device, got meta and cpu"),
    ],
)
def test_a_wrong_input_is_named(x, message):
    with pytest.raises(RuntimeError, match=message):
        packed_linear(64, 8)(x)


def test_a_layer_with_no_weights_yet_does_not_run():
    with pytest.raises(RuntimeError, match="got cpu and meta"):
        torch_rknn.Linear(64, 8, device="meta")(torch.ones(64))


def test_only_a_backward_pass_raises():
    layer, x = packed_linear(64, 16, bias=True), torch.randn(2, 64, requires_grad=True)
    output = layer(x)
    assert torch.equal(output, layer(x.detach()))
    with pytest.raises(RuntimeError, match="has no backward pass"):
        output.sum().backward()


@pytest.mark.cpu_only
@pytest.mark.parametrize("scheme", ["w8a8", "fp16"])
def test_opcheck(scheme):
    layer = packed_linear(64, 16, scheme, bias=True)
    for op in (torch.ops.rknn.linear.default, torch.ops.rknn.linear.no_grad):
        torch.library.opcheck(op, (torch.randn(2, 3, 64), layer.packed, layer.bias, 16))
    stack = torch.stack([layer.packed] * 2)
    torch.library.opcheck(
        torch.ops.rknn.grouped_linear, (torch.randn(3, 64), stack, torch.tensor([0, 1, 1]), 16)
    )


@pytest.mark.sanitized
def test_grouped_rows_meet_their_own_matrix(kernel_set):
    layers = [packed_linear(40, 9, "w4a8") for _ in range(3)]
    stack, x = torch.stack([layer.packed for layer in layers]), torch.randn(7, 40)
    groups = torch.tensor([2, 2, 0, 1, 1, 1, 2])
    expected = torch.stack([layers[group](row) for group, row in zip(groups, x, strict=True)])
    assert torch.equal(torch.ops.rknn.grouped_linear(x, stack, groups, 9), expected)
    with pytest.raises(RuntimeError, match="expected groups below 3, got 3"):
        torch.ops.rknn.grouped_linear(x, stack, groups + 1, 9)


def test_threads_share_a_fresh_layer():
    layer, x = packed_linear(1024, 1024), torch.randn(4, 9, 1024)
    barrier, outputs = threading.Barrier(4), [None] * 4

    def call(index):
        barrier.wait()
        outputs[index] = [layer(x[index]) for _ in range(10)]

    threads = [threading.Thread(target=call, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(output, layer(x[index])) for index in range(4) for output in outputs[index])


def test_a_forked_worker_gives_the_serial_result():
    layer, x = packed_linear(1024, 1024), torch.randn(64, 1024)
    expected = layer(x)
    loader = torch.utils.data.DataLoader(
        [x], batch_size=None, collate_fn=layer, num_workers=1, multiprocessing_context="fork", timeout=300
    )
    assert torch.equal(next(iter(loader)), expected)
