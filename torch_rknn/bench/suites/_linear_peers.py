"""The contenders of the Linear suite, each in the fastest form that takes and returns fp32."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn

import torch_rknn
from torch_rknn.bench.limits import uncached_bytes

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Contender:
    """A weight [n, k] in one library's format."""

    weight_bytes: int
    bind: Callable[[Tensor, int], Callable[[], Any]]  # (x, copies) -> a call that applies each copy to x

    @property
    def uncached_copies(self) -> int:
        return math.ceil(uncached_bytes() / self.weight_bytes)


def _from_layers(weight_bytes: int, new_layer: Callable[[], Layer]) -> Contender:
    layers: list[Layer] = []

    def bind(x: Tensor, copies: int) -> Callable[[], Tensor]:
        layers.extend(new_layer() for _ in range(len(layers), copies))
        used = layers[:copies]

        def call() -> Tensor:
            for layer in used:
                y = layer(x)
            return y

        return call

    return Contender(weight_bytes, bind)


def float_layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def ours(weight: Tensor, scheme: str) -> Contender:
    layer = torch_rknn.Linear.from_float(float_layer(weight), scheme)
    return _from_layers(layer.packed.nbytes, lambda: copy.deepcopy(layer))


def torch_fp32(weight: Tensor) -> Contender:
    return _from_layers(weight.nbytes, lambda: float_layer(weight.clone()))


def _quantize(weight: Tensor, bits: int, block: int) -> tuple[Tensor, Tensor]:
    """Signed values [n, blocks, block] and their scales [n, blocks]."""
    blocks = nn.functional.pad(weight, (0, -weight.shape[1] % block)).unflatten(1, (-1, block))
    scales = torch.maximum(blocks.amax(2), -blocks.amin(2)) / (2 ** (bits - 1) - 1)
    return (blocks / scales[..., None]).round_().to(torch.int8), scales


def torch_dynamic(weight: Tensor) -> Contender:
    """FBGEMM on x86, and QNNPACK or oneDNN on Arm."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # quantized tensors are deprecated
        values = torch.quantize_per_tensor(weight, weight.abs().max().item() / 127, 0, torch.qint8)

    def new_layer() -> Layer:
        packed, op = torch.ops.quantized.linear_prepack(values), torch.ops.quantized.linear_dynamic.default
        return lambda x: op(x, packed, True)

    return _from_layers(weight.numel(), new_layer)


def fbgemm_fp16(weight: Tensor) -> Contender | None:
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return None

    def new_layer() -> Layer:
        packed = torch.ops.quantized.linear_prepack_fp16(weight)
        op = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda x: op(x, packed)

    return _from_layers(2 * weight.numel(), new_layer)


# torch's two weight-only kernels are vectorised for bf16 alone, and have no code for ragged edges.
def int8pack(weight: Tensor) -> Contender | None:
    if weight.shape[1] % 16:
        return None
    values, scales = _quantize(weight, 8, weight.shape[1])
    scales = scales.flatten().bfloat16()

    def new_layer() -> Layer:
        own = values.flatten(1).clone()
        return lambda x: torch._weight_int8pack_mm(x.bfloat16(), own, scales).float()

    return _from_layers(values.nbytes, new_layer)


def int4pack(weight: Tensor) -> Contender | None:
    if weight.shape[0] % 16 or weight.shape[1] % 32:
        return None
    values, scales = _quantize(weight, 4, 32)
    packed = torch._convert_weight_to_int4pack_for_cpu((values.flatten(1) + 8).int(), 1)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).bfloat16()

    def new_layer() -> Layer:
        own, own_scales = packed.clone(), scales_and_zeros.clone()
        return lambda x: torch._weight_int4pack_mm_for_cpu(x.bfloat16(), own, 32, own_scales).float()

    return _from_layers(packed.nbytes + scales_and_zeros.nbytes, new_layer)


def _from_onnx(operator: str, constants: Iterable[Tensor], **attributes: int) -> Contender:
    """All copies are nodes of one graph, as a model's layers would be: Python is paid once for them all."""
    from onnx.helper import make_node

    from torch_rknn.bench.onnx_runtime import Graph

    arrays = [constant.contiguous().numpy() for constant in constants]

    @cache
    def graph(copies: int) -> Graph:
        names = [[f"w{i}.{j}" for j in range(len(arrays))] for i in range(copies)]
        nodes = [
            make_node(operator, ["x", *own], [f"y{i}"], None, None, "com.microsoft", None, **attributes)
            for i, own in enumerate(names)
        ]
        # The copies must differ: ONNX Runtime keeps one of each set of equal weights, and that fits a cache.
        initializers = {
            name: numpy.roll(array, i)
            for i, own in enumerate(names)
            for name, array in zip(own, arrays, strict=True)
        }
        return Graph(nodes, {"x": numpy.dtype("float32")}, initializers)

    return Contender(sum(a.nbytes for a in arrays), lambda x, copies: graph(copies).bind(x=x.numpy()))


def _matmul_nbits(weight: Tensor, bits: int, block: int) -> Contender:
    values, scales = _quantize(weight, bits, block)
    codes = values.view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    n, k = weight.shape
    return _from_onnx("MatMulNBits", [codes, scales], K=k, N=n, bits=bits, block_size=block, accuracy_level=4)


matmul_4bits = partial(_matmul_nbits, bits=4, block=32)
matmul_8bits = partial(_matmul_nbits, bits=8, block=128)


def onnx_dynamic(weight: Tensor) -> Contender:
    values, scales = _quantize(weight, 7, weight.shape[1])  # 8 bits would saturate without VNNI
    return _from_onnx("DynamicQuantizeMatMul", [values.flatten(1).T, scales.flatten()])
