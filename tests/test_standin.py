"""The stand-in computes what the NPU is documented to, and objects to what would go wrong on one."""

import ctypes
import faulthandler
import json
import multiprocessing.pool
import shutil
import signal
import struct
from ctypes import byref, c_uint64, c_void_p

import numpy as np
import pytest
import standin

ATTR_BYTES = 332
A, B, C = range(3)
FROM_DEVICE = 2


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    """A private copy of the library, so that its state is fresh."""
    monkeypatch.delenv("RKNN_STANDIN", raising=False)
    library = ctypes.CDLL(shutil.copy(standin.build(), tmp_path))
    library.rknn_create_mem.restype = c_void_p
    library.standin_counters.restype = ctypes.c_char_p
    return library


def count(runtime, name):
    return json.loads(runtime.standin_counters())[name]


class Matmul:
    """A context with native layouts."""

    def __init__(self, runtime, rows=(4,), k=64, n=64, kind=2, domain=0):
        self.runtime, self.context = runtime, c_uint64()
        self.attrs = ctypes.create_string_buffer(3 * ATTR_BYTES * len(rows))
        self.shapes = [struct.pack("3i", m, k, n) for m in rows]
        info = struct.pack("4i4hi36x", 0, 0, 0, kind, 1, 0, 1, 0, domain)
        self.status = runtime.rknn_matmul_create_dynamic_shape(
            byref(self.context), info, len(rows), b"".join(self.shapes), self.attrs
        )
        if self.status == 0:
            self.call("matmul_set_dynamic_shape", self.shapes[0])
            self.mems = [c_void_p(self.call("create_mem", self.size(role))) for role in (A, B, C)]

    def call(self, name, *arguments):
        return getattr(self.runtime, f"rknn_{name}")(self.context, *arguments)

    def size(self, role):
        return struct.unpack_from("I", self.attrs, role * ATTR_BYTES + 324)[0]

    def view(self, role):
        address = c_void_p.from_address(self.mems[role].value).value
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.size(role)).from_address(address))

    def bind(self, role, mem=None):
        return self.call("matmul_set_io_mem", mem or self.mems[role], byref(self.attrs, role * ATTR_BYTES))

    def bound(self):
        assert [self.bind(role) for role in (A, B, C)] == [0, 0, 0]
        return self

    def product(self, a, b, dtype):
        self.view(A)[:], self.view(B)[:] = a.ravel().view(np.uint8), b.ravel().view(np.uint8)
        assert self.bound().call("matmul_run") == 0
        assert self.call("mem_sync", self.mems[C], FROM_DEVICE) == 0
        return self.view(C).view(dtype).copy()


def cells(matrix, width):
    return matrix.reshape(len(matrix), -1, width).transpose(1, 0, 2).ravel()


def tiles(weight, tile_n, tile_k, segment):
    pieces = np.split(weight, range(segment, weight.shape[1], segment), axis=1)
    tiled = [p.reshape(len(p) // tile_n, tile_n, -1, tile_k).transpose(0, 2, 1, 3) for p in pieces]
    return np.concatenate([t.ravel() for t in tiled])


def stored(values, name):
    if name != "int4":
        return values.astype(name)
    return ((values[0::2] & 15) | (values[1::2] & 15) << 4).astype(np.uint8)


@pytest.mark.parametrize(
    "chip, kind, k, a_type, b_type, c_type, a_cell, tile, segment",
    [
        ("rk3588", 2, 8192 + 64, "int8", "int8", "int32", 16, (32, 32), 8192),
        ("rk3588", 1, 96, "float16", "float16", "float32", 8, (16, 32), 8192),
        ("rk3588", 4, 4096, "float16", "float16", "float16", 8, (16, 32), 8192),
        ("rk3588", 10, 96, "int4", "int4", "int16", 32, (64, 32), 8192),
        ("rk3576", 2, 4096 + 32, "int8", "int8", "int32", 16, (32, 32), 4096),
        ("rk3576", 5, 96, "float16", "int8", "float32", 8, (16, 32), 4096),
        ("rk3576", 11, 96, "int8", "int4", "int32", 16, (32, 32), 4096),
        ("rk3562", 1, 96, "float16", "float16", "float32", 8, (8, 32), 10240),
        ("rk3566", 1, 96, "float16", "float16", "float32", 4, (8, 16), 10240),
        ("rk3568", 2, 8192 + 64, "int8", "int8", "int32", 8, (16, 32), 10240),
    ],
)
def test_native_layouts(runtime, chip, kind, k, a_type, b_type, c_type, a_cell, tile, segment):
    runtime.standin_configure(f"chip={chip}".encode())
    random = np.random.default_rng(0)
    a, weight = random.integers(-8, 8, (5, k)), random.integers(-8, 8, (128, k))
    result = Matmul(runtime, [5], k, 128, kind).product(
        stored(cells(a, a_cell), a_type), stored(tiles(weight, *tile, segment), b_type), c_type
    )
    assert np.array_equal(result, cells(a @ weight.T, 16 // result.itemsize).astype(c_type))


def test_int4_sums_saturate(runtime):
    sevens = np.full(32 * 1024, 0x77, np.uint8)
    assert set(Matmul(runtime, [1], 1024, 64, 10).product(sevens[:512], sevens, "int16")) == {32767}


def test_a_result_is_invisible_until_synced(runtime):
    matmul = Matmul(runtime).bound()
    assert matmul.call("matmul_run") == 0
    assert set(matmul.view(C)) == {0x7F}
    matmul.call("mem_sync", matmul.mems[C], FROM_DEVICE)
    assert set(matmul.view(C).view("int32")) == {64 * 127 * 127}


def test_a_free_run_gives_zeros(runtime):
    ones = np.ones(64 * 64, np.int8)
    matmul = Matmul(runtime, [64])
    for free_above, expected in [(4096, 64), (0, 0), (4096, 64), (0, 0)]:
        runtime.standin_configure(f"free_above={free_above}".encode())
        assert set(matmul.product(ones, ones, "int32")) == {expected}


def test_refusals(runtime):
    assert [Matmul(runtime, **odd).status for odd in ({"kind": 5}, {"k": 48}, {"n": 16})] == [-5] * 3
    assert [Matmul(runtime).call("matmul_set_core_mask", mask) for mask in (4, 3, 7)] == [0, -1, -1]
    runtime.standin_configure(b"chip=rk3566 domain_bytes=100000")
    assert Matmul(runtime).call("matmul_set_core_mask", 1) == -1
    assert Matmul(runtime).call("create_mem", 100000) is None
    assert Matmul(runtime, domain=1).call("create_mem", 90000)
    assert count(runtime, "violations") == 0


def written(role):
    def mistake(matmul):
        matmul.view(role)[-1] = 0
        return matmul.call("matmul_run")

    return mistake


def another_shape(matmul):
    matmul.call("matmul_set_dynamic_shape", matmul.shapes[1])
    return matmul


VIOLATIONS = {
    "A not flushed": written(A),
    "B not flushed": written(B),
    "C written": written(C),
    "not rebound": lambda matmul: another_shape(matmul).call("matmul_run"),
    "stale attributes": lambda matmul: another_shape(matmul).bind(A),
    "unlisted shape": lambda matmul: matmul.call("matmul_set_dynamic_shape", struct.pack("3i", 3, 64, 64)),
    "small buffer": lambda matmul: matmul.bind(B, matmul.mems[A]),
    "other domain": lambda matmul: matmul.bind(A, Matmul(matmul.runtime, domain=1).mems[A]),
}


@pytest.mark.parametrize("mistake", VIOLATIONS)
def test_violations(runtime, mistake):
    assert VIOLATIONS[mistake](Matmul(runtime, [4, 2]).bound()) == -5
    assert count(runtime, "violations") == 1


def exit_code_of(body):
    child = multiprocessing.get_context("fork").Process(target=lambda: (faulthandler.disable(), body()))
    child.start()
    child.join()
    return child.exitcode


def destroy_in_the_wrong_order(runtime):
    matmul = Matmul(runtime)
    matmul.call("matmul_destroy")
    matmul.call("destroy_mem", matmul.mems[A])


def share_a_context(runtime):
    runtime.standin_configure(b"run_us=1000000")
    matmul = Matmul(runtime).bound()
    multiprocessing.pool.ThreadPool(2).map(matmul.call, ["matmul_run"] * 2)


@pytest.mark.parametrize(
    "mistake", [destroy_in_the_wrong_order, share_a_context, lambda runtime: Matmul(runtime, kind=9)]
)
def test_fatal_mistakes(runtime, mistake):
    assert exit_code_of(lambda: mistake(runtime)) == -signal.SIGABRT


def test_a_child_inherits_nothing_usable(runtime):
    matmul = Matmul(runtime).bound()
    assert exit_code_of(lambda: matmul.view(A).sum()) == -signal.SIGSEGV
    assert exit_code_of(lambda: matmul.call("matmul_run")) == -signal.SIGABRT


def test_failures_start_and_stop_when_told(runtime):
    matmul = Matmul(runtime).bound()
    runtime.standin_configure(b"fail_run=3 failures=2 run_error=-2")
    assert [matmul.call("matmul_run") for _ in range(6)] == [0, 0, -2, -2, 0, 0]


@pytest.mark.parametrize("sdk, names", [("1.6", []), ("2.0", ["dyn"]), ("2.3", ["dynamic"])])
def test_each_generation_exports_its_own_calls(sdk, names):
    library = ctypes.CDLL(standin.build(sdk))
    assert [n for n in ("dyn", "dynamic") if hasattr(library, f"rknn_matmul_create_{n}_shape")] == names
