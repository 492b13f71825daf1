"""matmul, qmatmul, packing, layouts and quantization, through torch.ops.rknn in inference mode."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torch_rknn import layout
from torch_rknn.bench import Comparison, Figure, Options, Result, Skipped, race
from torch_rknn.placement import place

PARTS = ("fp16", "int8", "qmatmul", "convert", "call")
ON_EACH_ENGINE = True

ops = torch.ops.rknn


@dataclass(frozen=True)
class Product:
    m: int
    k: int
    n: int
    batch: tuple[int, ...] = ()
    transposed: str = ""  # the operands that are stored transposed

    def __str__(self) -> str:
        sizes = "x".join(map(str, (*self.batch, self.m, self.k, self.n)))
        return " ".join([sizes, *(f"{name}.T" for name in self.transposed)])

    def operands(self, a_dtype: torch.dtype, b_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        def operand(name: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
            if name in self.transposed:
                return _random((*self.batch, columns, rows), dtype).mT
            return _random((*self.batch, rows, columns), dtype)

        return operand("a", self.m, self.k, a_dtype), operand("b", self.k, self.n, b_dtype)

    def compared(self, group: str, peer: str, ours: float, theirs: float, target: float) -> Comparison:
        work = 2 * math.prod((*self.batch, self.m, self.k, self.n)) / 1e9
        return Comparison(
            group, str(self), peer, ours, theirs, target=target, every_case=True, work=work, unit="GOPS"
        )


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def _products(options: Options) -> list[Product]:
    if options.rows or options.shapes:
        shapes = options.shapes or [(1024, 1024)]
        return [Product(m, k, n) for k, n in shapes for m in options.rows or (1, 8, 128)]
    products = [
        Product(1, 256, 256),
        Product(64, 64, 64),
        Product(8, 1024, 1024),
        Product(1, 2048, 2048),
        Product(1, 2048, 2048, transposed="b"),
        Product(128, 1024, 1024),
        Product(128, 1024, 1024, transposed="b"),
        Product(128, 1024, 1024, transposed="a"),
        Product(128, 64, 128, (12,), "b"),  # attention's scores
        Product(128, 128, 64, (12,)),  # and its weighted values
        Product(1, 128, 1024, (8,), "b"),
        Product(1, 1024, 128, (8,)),
    ]
    if not options.quick:
        products += [Product(197, 768, 1000), Product(128, 4096, 2048), Product(512, 960, 2560, (), "b")]
    return products


def _fp16(product: Product) -> Iterator[Result]:
    a, b = product.operands(torch.float16, torch.float16)
    ours, theirs = race({0: partial(ops.matmul, a, b), 1: partial(torch.matmul, a, b)}, rounds=3).values()
    group, target = ("fp16 matmul, 64 rows and up", 4) if product.m >= 64 else ("fp16 matmul, few rows", 1)
    yield product.compared(group, "torch.matmul", ours, theirs, target)


def _int8(product: Product) -> Iterator[Result]:
    a, b = product.operands(torch.int8, torch.int8)
    calls: dict[str, Callable[[], object]] = {"ours": partial(ops.matmul, a, b)}
    if product.batch:  # torch._int_mm takes only matrices
        pairs = list(zip(a, b, strict=True))
        calls["torch"] = lambda: [torch._int_mm(*pair) for pair in pairs]
    else:
        calls["torch"] = partial(torch._int_mm, a, b)
        if product.m >= 128:
            calls["packed"] = partial(ops.matmul, a, place(ops.pack_b(b)))
    seconds = race(calls, rounds=15)  # near the peak, the margins are a few percent
    yield product.compared("int8 matmul", "torch._int_mm", seconds["ours"], seconds["torch"], 1)
    if "packed" in seconds:
        yield product.compared("int8 matmul", "our packed B", seconds["ours"], seconds["packed"], 0.8)


def _qmatmul(product: Product) -> Iterator[Result]:
    from onnx import helper

    from torch_rknn.bench.onnx_runtime import Graph

    if product.transposed and not product.batch:  # both sides pack B, and ONNX Runtime has no strided A
        return
    product = replace(product, transposed="")
    a, b = product.operands(torch.uint8, torch.int8)
    b = b[(0,) * len(product.batch)]  # a packed B is one matrix, which the batch shares
    one, zero_point = torch.tensor(1.0), torch.tensor(120, dtype=torch.uint8)
    scale = (torch.rand(product.n) + 1) / (300 * product.k**0.5)
    b_zero_point = torch.zeros(product.n, dtype=torch.int8)
    constants = dict(sa=one, za=zero_point, b=b, sb=scale, zb=b_zero_point, sy=one, zy=zero_point)
    node = helper.make_node("QLinearMatMul", ["a", *constants], ["y"])
    graph = Graph([node], {"a": a.numpy().dtype}, {name: value.numpy() for name, value in constants.items()})
    stage = dict(a_zero_point=zero_point, scale=scale, out_zero_point=zero_point)
    call = partial(ops.qmatmul, a, place(ops.pack_b(b)), **stage)
    exact = ((a.double() - zero_point) @ b.double()).float() * scale
    if not torch.equal(call(), (exact.round() + zero_point).clamp(0, 255).byte()):
        raise RuntimeError(f"qmatmul is not exact at {product}")
    ours, theirs = race({0: call, 1: graph.bind(a=a.numpy())}, rounds=15).values()
    yield product.compared("qmatmul, packed B", "ONNX Runtime QLinearMatMul", ours, theirs, 0.9)


def _conversions(rows: int, columns: int) -> Iterator[tuple[str, str, Callable[..., Tensor], Tensor]]:
    """The group, the case, the call and its input."""
    half, byte = _random((rows, columns), torch.float16), _random((rows, columns), torch.int8)
    for name, b, bits in [("fp16", half, None), ("int8", byte, None), ("int4", byte // 16, 4)]:
        pack = partial(ops.pack_b, b_bits=bits)
        yield "packing", f"pack_b {name}", pack, b
        yield "packing", f"pack_b {name} trans_b", partial(pack, trans_b=True), b
        yield "packing", f"unpack_b {name}", ops.unpack_b, pack(b)
    for role, t in [("A", half), ("A", byte), ("B", half), ("B", byte), ("C", half.float())]:
        name = f"{role} {str(t.dtype).removeprefix('torch.')}"
        to_native = partial(layout.to_native, role=role)
        yield "layout conversion", f"to_native {name}", to_native, t
        yield "layout conversion", f"from_native {name}", partial(layout.from_native, role=role), to_native(t)
    groups = torch.rand(rows, math.ceil(columns / 32)) + 0.01
    cases: list[tuple[str, Tensor, dict[str, object]]] = [
        ("fp32 int8 tensor", half.float(), dict(scale=torch.tensor(0.03), zero_point=torch.tensor(3))),
        ("fp32 int8 channel", half.float(), dict(scale=torch.rand(columns) + 0.01)),
        ("fp16 int8 row", half, dict(scale=torch.rand(rows) + 0.01, axis=0)),
        ("fp32 int4 group", half.float(), dict(scale=groups, group_size=32, bits=4)),
    ]
    for name, real, keywords in cases:
        quantize = partial(ops.quantize, **keywords)
        dequantize = partial(ops.dequantize, dtype=real.dtype, **keywords)
        yield "quantization", f"quantize {name}", quantize, real
        yield "quantization", f"dequantize {name}", dequantize, quantize(real)


def _convert(options: Options) -> Iterator[Result]:
    shapes = [(1000, 1536)] if options.quick else [(256, 1024), (1000, 1536), (4096, 4096)]
    for rows, columns in options.shapes or shapes:
        for group, name, call, source in _conversions(rows, columns):
            larger = max(source, call(source), key=lambda tensor: tensor.nbytes)
            ours, copy = race({0: partial(call, source), 1: larger.clone}, turn_seconds=0.005).values()
            case, work = f"{name} {rows}x{columns}", larger.nbytes / 1e9
            yield Comparison(group, case, "a copy", ours, copy, 0.5, True, work, "GB/s")


def _fixed_costs() -> dict[str, float]:
    """Calls with next to no work. Outside inference mode, ours pass through a guard against backward."""
    a, b = Product(1, 32, 32).operands(torch.int8, torch.int8)
    zero_point = torch.tensor(1, dtype=torch.int8)
    stage = dict(a_zero_point=zero_point, scale=torch.ones(32), out_zero_point=zero_point)
    calls = {
        "torch._int_mm": partial(torch._int_mm, a, b),
        "matmul": partial(ops.matmul, a, b),
        "qmatmul": partial(ops.qmatmul, a, ops.pack_b(b), **stage),
    }
    return race(calls)


@torch.inference_mode()
def run(options: Options) -> Iterator[Result]:
    for part, measure in [("fp16", _fp16), ("int8", _int8), ("qmatmul", _qmatmul)]:
        try:
            for product in _products(options) if options.wants(part) else ():
                yield from measure(product)
        except ModuleNotFoundError as error:
            yield Skipped(part, f"needs {error.name}")
    if options.wants("convert"):
        yield from _convert(options)
    if options.wants("call"):
        with torch.inference_mode(False), torch.no_grad():
            guarded = _fixed_costs()
        for mode, costs in [("inference_mode", _fixed_costs()), ("no_grad", guarded)]:
            for name, seconds in costs.items():
                yield Figure(f"{name} at 1x32x32, {mode}", seconds * 1e6, "us")
