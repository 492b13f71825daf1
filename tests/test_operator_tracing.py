"""The operators under opcheck, torch.compile, torch.export and autograd."""

import pytest
import torch
from operands import operand
from torch._dynamo.testing import CompileCounterWithBackend

from torch_rknn import layout

ops = torch.ops.rknn
HALF, INT8, UINT8 = torch.float16, torch.int8, torch.uint8
K, N = 70, 21


def samples():
    """The operator, its arguments and its keywords."""
    a, b, byte, nibble = (
        operand((2, 5, K), HALF),
        operand((K, N), HALF),
        operand((K, N), INT8),
        operand((K, N), "int4"),
    )
    unsigned, zero, scale = operand((5, K), UINT8), torch.tensor(7, dtype=UINT8), torch.rand(N) / 999
    native = layout.to_native(a, "A", "rk3566")
    groups = {"bits": 4, "group_size": 32}
    return [
        (ops.matmul, (a, b), {}),
        (ops.matmul, (a[0, 0], b[:, 0]), {"trans_b": True}),
        (ops.matmul, (a[:, None].float(), operand((3, N, K), torch.float32)), {"trans_b": True}),
        (ops.matmul, (a[0, 0], operand((3, K, N), INT8)), {"b_scale": scale, "out_dtype": torch.float32}),
        (ops.matmul, (byte.T, ops.pack_b(nibble, b_bits=4)), {"b_shape": (K, N)}),
        (ops.matmul, (native, b), {"ac_layout": 1}),
        (ops.qmatmul, (unsigned, byte), {"a_zero_point": zero, "scale": scale, "out_zero_point": zero}),
        (ops.qmatmul, (unsigned, ops.pack_b(byte)), {"b_shape": (N, K), "trans_b": True, "out_max": 9.0}),
        (ops.pack_b, (b,), {"trans_b": True}),
        (ops.pack_b, (unsigned,), {}),
        (ops.pack_b, (nibble,), {"b_bits": 4}),
        (ops.unpack_b, (ops.pack_b(b), (N, K), HALF), {"trans_b": True}),
        (ops.quantize, (b.T, scale, zero), {"axis": 0}),
        (ops.quantize, (b, torch.rand(K, 1)), groups),
        (ops.dequantize, (byte, scale), {"dtype": HALF}),
        (ops.dequantize, (byte, torch.rand(K, 2)), {**groups, "length": 2 * N - 1}),
        (ops._to_tiles, (nibble, 64, 32, 32, 8192, True), {}),
        (ops._from_tiles, (native, 5, K, 0, False, False), {}),
    ]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("op", "args", "options"), samples(), ids=lambda value: getattr(value, "__name__", "")
)
def test_opcheck(op, args, options):
    torch.library.opcheck(op.default, args, options)


class EveryOperator(torch.nn.Module):
    """Mixes them with ATen's elementwise operators."""

    def __init__(self):
        super().__init__()
        self.register_buffer("packed", ops.pack_b(operand((K, N), INT8)))
        self.register_buffer("scale", torch.rand(N) / 500)
        self.register_buffer("step", torch.tensor(0.03))
        self.register_buffer("zero", torch.tensor(120, dtype=UINT8))

    def forward(self, x, w):
        q = ops.quantize(x, self.step, self.zero)
        y = ops.qmatmul(
            q, self.packed, b_shape=(K, N), a_zero_point=self.zero, scale=self.scale, out_dtype=INT8
        )
        packed = ops.pack_b(w)
        native = ops.matmul(
            layout.to_native(x, "A", "rk3588"), packed, b_shape=w.shape, ac_layout=layout.NATIVE
        )
        z = layout.from_native(native, "C", "rk3588", shape=(x.shape[-2], w.shape[1]))
        again = ops.unpack_b(packed, w.shape, HALF)
        scores = ops.matmul(x, x, trans_b=True, out_dtype=torch.float32)
        real = ops.dequantize(y, self.step)
        mixed = torch.where(real > 0, real, torch.div(real, 0.25, rounding_mode="floor")) + scores.mean(
            -1, True
        )
        return (
            mixed,
            z,
            layout.from_native(layout.to_native(again, "B", "rk3562"), "B", "rk3562", shape=w.shape),
        )


def inputs(batch, rows, columns):
    return operand((batch, rows, K), HALF), operand((K, columns), HALF)


SIZES = [(3, 5, 40), (2, 9, 40), (4, 33, 100)]


@pytest.mark.cpu_only
def test_one_compiled_graph_serves_every_size():
    model, counter = EveryOperator(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for sizes in SIZES:
        example = inputs(*sizes)
        torch.testing.assert_close(compiled(*example), model(*example))
    assert counter.frame_count == 1


@pytest.mark.cpu_only
@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_sizes_dynamic(strict, tmp_path):
    model, dynamic = EveryOperator(), torch.export.Dim.DYNAMIC
    shapes = [{0: dynamic, 1: dynamic}, {1: dynamic}]
    torch.export.save(
        torch.export.export(model, inputs(*SIZES[0]), dynamic_shapes=shapes, strict=strict),
        tmp_path / "m.pt2",
    )
    exported = torch.export.load(tmp_path / "m.pt2").module()
    for sizes in SIZES:
        example = inputs(*sizes)
        torch.testing.assert_close(exported(*example), model(*example), rtol=0, atol=0)


@pytest.mark.cpu_only
def test_sizes_that_depend_on_data():
    def select(a, b, keep):
        return (
            ops.matmul(a[keep], b),
            ops.matmul(b.T, a[keep.repeat(2)[: len(a)]].T),
            ops.matmul(a[keep].T, a[:2]),
        )

    example = operand((4, K), INT8), operand((K, N), INT8), torch.tensor([True, False, True, False])
    compiled = torch.compile(select, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*example), select(*example))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.matmul(x, x),
        lambda x: ops.matmul(x.half(), x.half()),
        lambda x: ops.matmul(x.detach().half(), x.char(), b_scale=x[0]),
        lambda x: ops.qmatmul(x.char(), x.char(), scale=x[0]),
        lambda x: ops.dequantize(x.char(), x[0]),
        lambda x: layout.to_native(x, "C", "rk3588"),
    ],
)
def test_forward_works_and_saves_nothing_and_backward_raises(function, backend):
    x = torch.randn(4, 4, requires_grad=True)
    with torch.no_grad():
        expected = function(x)
    result = (torch.compile(function, backend=backend, fullgraph=True) if backend else function)(x)
    assert torch.equal(result, expected)
    assert not result.grad_fn.saved_tensors
    with pytest.raises(RuntimeError, match=r"rknn::\w+ is for inference and has no backward pass"):
        result.sum().backward()
