"""The NPU gives the CPU's answers, by the route that the table names. Runs for every chip."""

import copy
from functools import partial

import pytest
import standin
import torch
from engines import assert_rows_close, assert_same_bits, on_cpu, on_npu
from layer_checks import SCHEMES, packed_linear

from torch_rknn import npu

INTEGER_SCHEMES = ["w8a8", "w4a8"]
FLOAT_SCHEMES = ["fp16", "w8a16", "w4a16"]
# Rows, K and N: ragged edges, three blocks for three cores, chunks of rows, K segments, N past 4096.
SHAPES = [(1, 33, 3), (5, 64, 96), (23, 288, 200), (513, 96, 70), (1100, 40, 33), (3, 8960, 512)]
SHAPES += [(130, 16416, 40), (2, 64, 12500)]


@pytest.mark.parametrize("scheme", INTEGER_SCHEMES)
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_integer_schemes_give_the_same_bits(scheme, m, k, n):
    layer, x = packed_linear(k, n, scheme, bias=True), torch.randn(m, k)
    never_placed = on_cpu(copy.deepcopy, layer)
    expected = on_cpu(never_placed, x)
    assert torch.equal(on_npu(layer, x), expected)
    assert torch.equal(on_npu(never_placed, x), expected)
    assert torch.equal(on_cpu(layer, x), expected)


@pytest.mark.parametrize("scheme", FLOAT_SCHEMES)
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_float_schemes_agree_to_fp16(scheme, m, k, n):
    layer, x = packed_linear(k, n, scheme), torch.randn(m, k)
    expected = on_cpu(on_cpu(copy.deepcopy, layer), x)
    assert_rows_close(on_npu(layer, x), expected)
    assert_rows_close(on_cpu(layer, x), expected)


@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
@pytest.mark.parametrize("bits", [8, 4])
def test_matmul_equals_an_int64_product(m, k, n, bits):
    a = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    b = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (k, n), dtype=torch.int8)
    expected = (a.double() @ b.double()).long()  # exact below 2**53, and far faster than int64
    placed = npu.place(torch.ops.rknn.pack_b(b, b_bits=bits))
    for operand in (b, placed):
        assert torch.equal(on_npu(torch.ops.rknn.matmul, a, operand).long(), expected)


def test_every_row_count_in_any_order():
    layer, x = packed_linear(64, 96), torch.randn(600, 64)
    expected = on_cpu(layer, x)
    for m in (torch.randperm(600)[:150] + 1).tolist():
        assert torch.equal(on_npu(layer, x[:m]), expected[:m]), m


def extreme_rows(k):
    x = torch.randn(9, k)
    x[0] *= 1e6
    x[1, 7] = 1e6
    x[2] *= 1e30
    x[3] *= 1e-30
    x[4] = 0
    x[5, 3], x[6, k - 1], x[7, 0] = torch.inf, -torch.inf, torch.nan
    return x


@pytest.mark.parametrize("scheme", SCHEMES)
def test_huge_and_non_finite_activations(scheme):
    layer, x = packed_linear(100, 96, scheme), extreme_rows(100)
    if scheme in INTEGER_SCHEMES:
        assert_same_bits(layer, x)
    actual, expected = on_npu(layer, x), on_cpu(layer, x)
    finite = x.isfinite().all(1)
    assert_rows_close(actual[finite], expected[finite])
    assert not actual[~finite].isfinite().any()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)


@pytest.mark.parametrize("packed", [False, True])
def test_non_finite_weights_reach_only_their_own_columns(packed):
    a, b = torch.rand(4, 64).half() + 1, torch.randn(64, 96).half()
    b[5, 1], b[6, 70] = torch.inf, torch.nan
    operand = npu.place(torch.ops.rknn.pack_b(b)) if packed else b
    actual = torch.ops.rknn.matmul(a, operand, out_dtype=torch.float32)
    torch.testing.assert_close(actual, a.float() @ b.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.standin
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_takes_its_route(fresh_engine, scheme):
    standin.configure(mixed_tile_of_b=1)
    on_npu(packed_linear(64, 96, scheme), torch.randn(4, 64))
    report = npu.report()
    assert [entry.route for entry in report.entries] == [npu.routes(report.chip)[scheme]]


@pytest.mark.standin
def test_w8a16_stays_in_place_if_mixed_types_are_tiled_as_fp16(fresh_engine):
    standin.configure(mixed_tile_of_b=0)
    assert_same_bits(packed_linear(64, 96, "w8a16"), torch.randn(4, 64))
    assert [entry.route for entry in npu.report().entries] == ["int8 x int8, in place"]


@pytest.mark.standin
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_core_takes_a_share(scheme):
    layer, x = packed_linear(64, 192, scheme), torch.randn(4, 64)
    on_npu(layer, x)
    with standin.counting() as rises:
        on_npu(layer, x)
    cores = standin.CHIPS[npu.report().chip]
    assert [rises[f"core{core}_runs"] for core in range(3)] == [1] * cores + [0] * (3 - cores)
    two_digits = scheme in FLOAT_SCHEMES and npu.report().entries[0].route.startswith("int8")
    assert rises["multiplies"] == (8 if two_digits else 4) * 64 * 192


@pytest.mark.standin
@pytest.mark.parametrize(
    "reading",
    ["bind_flushes=0", "sync_flushes=0", "domains=1"],
)
def test_any_reading_of_the_evidence_is_safe(fresh_engine, reading):
    standin.configure(**dict([reading.split("=")]))
    for scheme in SCHEMES:
        layer = packed_linear(64, 200, scheme)
        for x in (torch.randn(3, 64), torch.randn(3, 64), torch.randn(20, 64)):
            assert_rows_close(on_npu(layer, x), on_cpu(layer, x))


def test_diagnosis_finds_no_problem():
    diagnosis = npu.diagnose()
    assert diagnosis.problems == []
    assert diagnosis.checks["int8 x int8"] == diagnosis.checks["fp16 x fp16"] == "ok"


@pytest.mark.standin
@pytest.mark.parametrize("fault", ["refused_types", "zero_types", "halved_types"])
def test_a_plain_type_stands_in_for_a_wrong_mixed_one(fresh_engine, fault):
    standin.configure(**{fault: 1 << 5 | 1 << 7 | 1 << 11})
    x, b = torch.randn(4, 64), torch.randint(-8, 8, (64, 64), dtype=torch.int8)
    for scheme in ("w8a16", "w4a16"):
        layer = packed_linear(64, 96, scheme)
        assert_rows_close(on_npu(layer, x), on_cpu(layer, x))
    assert_same_bits(torch.ops.rknn.matmul, b * 15, npu.place(torch.ops.rknn.pack_b(b, b_bits=4)))
    for bits in (8, 4):
        product = partial(torch.ops.rknn.matmul, x.half(), b, b_bits=bits, out_dtype=torch.float32)
        assert_rows_close(on_npu(product), on_cpu(product))
    assert {entry.route.split(",")[0] for entry in npu.report().entries} == {"fp16 x fp16", "int8 x int8"}
