"""torch_rknn.layout, against the offsets that Rockchip documents, computed here element by element."""

import pytest
import torch
from operands import assert_product, operand, strided_views

from torch_rknn import layout

ops = torch.ops.rknn
HALF, INT8 = torch.float16, torch.int8

# The values in a cell of A, then the N and K of a tile of B.
LARGE = {HALF: (8, 16, 32), INT8: (16, 32, 32), "int4": (32, 64, 32)}
SMALL = {HALF: (4, 8, 16), INT8: (8, 16, 32)}
TILES = {
    "rk3588": LARGE,
    "rk3576": LARGE,
    "rv1126b": LARGE,
    "rk3562": {HALF: (8, 8, 32), INT8: (16, 16, 32)},
    "rk3566": SMALL,
    "rk3568": SMALL,
}
SEGMENTS = {"rk3588": 8192, "rk3576": 4096, "rv1126b": 4096}
C_CELLS = {torch.float32: 4, torch.int32: 4, torch.int16: 8, HALF: 8, INT8: 16}
INPUTS = [(chip, kind) for chip, tiles in TILES.items() for kind in tiles]


def round_up(size, unit):
    return -(-size // unit) * unit


def scattered(matrix, offsets, shape, kind):
    flat = torch.zeros(torch.Size(shape).numel(), dtype=matrix.dtype)
    flat[offsets] = matrix
    native = flat.view(shape)
    return native[..., 0::2] & 15 | native[..., 1::2] << 4 if kind == "int4" else native


def native_cells(matrix, cell, unit, kind=None):
    rows, columns = matrix.shape
    m, k = torch.arange(rows)[:, None], torch.arange(columns)
    offsets = (k // cell * rows + m) * cell + k % cell
    return scattered(matrix, offsets, (round_up(columns, unit) // cell, rows, cell), kind)


def native_b(matrix, chip, kind):
    _, tile_n, tile_k = TILES[chip][kind]
    padded_k, padded_n = round_up(matrix.shape[0], tile_k), round_up(matrix.shape[1], tile_n)
    segment = SEGMENTS.get(chip, padded_k + 1)
    depth, n = torch.arange(matrix.shape[0])[:, None], torch.arange(matrix.shape[1])
    k = depth % segment
    length = (padded_k - (depth - k)).clamp(max=segment)
    offsets = ((n // tile_n * (length // tile_k) + k // tile_k) * tile_n + n % tile_n) * tile_k + k % tile_k
    shape = (padded_n // tile_n, padded_k // tile_k, tile_n, tile_k)
    return scattered(matrix, (depth - k) * padded_n + offsets, shape, kind)


def assert_converts(matrix, expected, role, chip, kind):
    bits = 4 if kind == "int4" else None
    torch.testing.assert_close(layout.to_native(matrix, role, chip, bits=bits), expected, rtol=0, atol=0)
    back = layout.from_native(expected, role, chip, bits=bits, shape=matrix.shape)
    torch.testing.assert_close(back, matrix, rtol=0, atol=0)
    padded = layout.from_native(expected, role, chip, bits=bits)
    assert torch.equal(padded[: matrix.shape[0], : matrix.shape[1]], matrix)
    assert padded.count_nonzero() == matrix.count_nonzero()


def test_the_chips_are_the_documented_ones():
    assert {chip: len(entry.tiles) for chip, entry in layout.CHIPS.items()} == {
        chip: len(tiles) for chip, tiles in TILES.items()
    }


@pytest.mark.parametrize(("chip", "kind"), INPUTS, ids=str)
def test_native_a(kernel_set, chip, kind):
    cell, _, unit = TILES[chip][kind]
    for shape in [(1, 32), (5, 33), (64, 1024), (131, 2500), (0, 40), (3, 0)]:
        for a in (operand(shape, kind), operand(shape[::-1], kind).T):
            assert_converts(a, native_cells(a, cell, unit, kind), "A", chip, kind)


@pytest.mark.parametrize(("chip", "kind"), INPUTS, ids=str)
def test_native_b(kernel_set, chip, kind):
    for shape in [(32, 64), (33, 5), (530, 300), (8192 + 70, 70), (0, 8), (8, 0)]:
        b = operand(shape, kind)
        expected = native_b(b, chip, kind)
        for stored in (b, b.T.contiguous().T):
            assert_converts(stored, expected, "B", chip, kind)


@pytest.mark.parametrize("dtype", C_CELLS, ids=str)
def test_native_c(kernel_set, dtype):
    for chip in TILES:
        for c in strided_views((37, 70), dtype):
            assert_converts(c, native_cells(c, C_CELLS[dtype], C_CELLS[dtype]), "C", chip, dtype)


@pytest.mark.parametrize("dtype", [INT8, HALF, torch.float32], ids=str)
def test_a_transposed_matrix_of_several_patches(kernel_set, dtype):
    c = operand((700, 333), dtype).T
    assert_converts(c, native_cells(c, C_CELLS[dtype], C_CELLS[dtype]), "C", "rk3588", dtype)


@pytest.mark.parametrize("role", "AB")
def test_the_even_value_takes_the_low_nibble(role):
    values = torch.tensor([[1, -2]], dtype=INT8)
    native = layout.to_native(values if role == "A" else values.T, role, "rk3588", bits=4)
    assert native.view(torch.uint8).flatten()[0] == 0xE1


@pytest.mark.parametrize("role", "ABC")
def test_a_batch_is_converted_matrix_by_matrix(role):
    for batch in strided_views((2, 3, 9, 40), HALF):
        native = layout.to_native(batch, role, "rk3576")
        assert torch.equal(native[1, 2], layout.to_native(batch[1, 2].contiguous(), role, "rk3576"))
        assert torch.equal(layout.from_native(native, role, "rk3576", shape=batch.shape), batch)


@pytest.mark.parametrize("kind", LARGE, ids=str)
def test_a_packed_b_ends_with_native_b(kind):
    b = operand((100, 60), kind)
    payload = native_b(b, "rk3588", kind).flatten().view(INT8)
    assert torch.equal(ops.pack_b(b, b_bits=4 if kind == "int4" else None)[-len(payload) :], payload)


@pytest.mark.parametrize(("chip", "kind"), INPUTS, ids=str)
def test_matmul_takes_native_a_and_returns_native_c(chip, kind):
    cell, _, unit = TILES[chip][kind]
    a, b = operand((2, 5, 70), kind), operand((70, 21), kind)
    options = {"a_bits": 4, "b_bits": 4, "out_dtype": torch.int16} if kind == "int4" else {}
    native_a = torch.stack([native_cells(matrix, cell, unit, kind) for matrix in a])
    result, normal = ops.matmul(native_a, b, ac_layout=layout.NATIVE, **options), ops.matmul(a, b, **options)
    assert_product(normal, a, b, normal.dtype)
    c_cell = C_CELLS[normal.dtype]
    assert torch.equal(result, torch.stack([native_cells(matrix, c_cell, c_cell) for matrix in normal]))


@pytest.mark.parametrize(
    ("kind", "multiply", "options"),
    [
        (HALF, ops.matmul, {}),
        (
            INT8,
            ops.qmatmul,
            {"a_zero_point": torch.tensor(5), "scale": torch.tensor(1e-3), "out_dtype": INT8},
        ),
    ],
)
def test_native_c_is_the_next_native_a(kind, multiply, options):
    normal = operand((5, 70), kind)
    native = layout.to_native(normal, "A", "rk3588")
    for shape in [(70, 21), (21, 50)]:
        b = ops.pack_b(operand(shape, kind))
        normal, native = multiply(normal, b, **options), multiply(native, b, ac_layout=1, **options)
    assert torch.equal(layout.from_native(native, "C", "rk3588", shape=(5, 50)), normal)


@pytest.mark.parametrize(
    ("convert", "shape", "dtype", "arguments", "options", "message"),
    [
        (layout.to_native, (2, 2), HALF, ("A", "rk9"), {}, "expected one of the chips rk3588, "),
        (layout.to_native, (2, 2), HALF, ("D", "rk3588"), {}, "expected the role"),
        (layout.to_native, (2,), HALF, ("A", "rk3588"), {}, "expected a matrix"),
        (layout.to_native, (2, 2), torch.float32, ("A", "rk3588"), {}, "no native A of torch.float32"),
        (layout.to_native, (2, 2), INT8, ("B", "rk3566"), {"bits": 4}, "rk3566 has no native B .* 4 bits"),
        (layout.to_native, (2, 2), INT8, ("C", "rk3588"), {"bits": 4}, "no native C"),
        (layout.from_native, (2, 2, 8), HALF, ("A", "rk3566"), {}, r"of shape \[..., cells, M, 4\]"),
        (layout.from_native, (1, 1, 8, 32), HALF, ("B", "rk3588"), {}, "K tiles, 16, 32"),
        (layout.from_native, (2, 2, 8), HALF, ("A", "rk3588"), {"shape": (2, 17)}, r"within the \[2, 16\]"),
    ],
)
def test_bad_arguments(convert, shape, dtype, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        convert(torch.zeros(shape, dtype=dtype), *arguments, **options)
