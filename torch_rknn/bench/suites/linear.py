"""`torch_rknn.Linear` from Python, fp32 in and out, beside other libraries and the hardware's limits."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import torch_rknn
from torch_rknn.bench import Comparison, Figure, Options, Result, Skipped, race, seconds_taken
from torch_rknn.bench.limits import Limit, arithmetic_limit, dram_limit
from torch_rknn.bench.suites import _linear_peers as peers
from torch_rknn.bench.suites._linear_peers import Contender

PARTS = ("peers", "sweep", "call", "swap")
ON_EACH_ENGINE = True

# (k, n), from SmolLM2, Qwen2.5, TinyLlama and Llama 3; then a vocabulary head, and two odd sizes.
_SHAPES = [(576, 576), (576, 1536), (2560, 960), (896, 4864), (2048, 2048), (8960, 1536), (2048, 5632)]
_SHAPES += [(4096, 4096), (4096, 14336), (14336, 4096), (960, 49152), (1000, 3001), (4304, 1152)]
_QUICK_SHAPES = [(576, 1536), (2560, 960), (2048, 2048)]
_SWEEP_SHAPES = [(64, 64), (257, 100), (576, 192), (576, 1536), (4096, 32), (32, 4096), (2048, 2048)]
_SWEEP_ROWS = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 32, 33, 64, 100, 128, 256, 512, 1024, 4096]
_FEW_ROWS = 16  # up to here a model is decoding, and finds no weight in a cache


@dataclass(frozen=True)
class _Peer:
    name: str
    forms: Sequence[Callable[[Tensor], Contender | None]]  # the fastest counts
    targets: Mapping[int, float]  # by row count


def _targets(one: float, eight: float, many: float) -> dict[int, float]:
    return {1: one, 8: eight, 128: many, 512: many}


_PEERS = {
    "w4a8": [_Peer("MatMulNBits 4-bit", [peers.matmul_4bits], _targets(1.3, 2, 2.3))],
    "w8a8": [
        _Peer("MatMulNBits 8-bit", [peers.matmul_8bits], _targets(1.2, 1.8, 2.3)),
        _Peer("best dynamic int8", [peers.torch_dynamic, peers.onnx_dynamic], _targets(1.05, 0.9, 0.9)),
    ],
    "fp16": [_Peer("FBGEMM fp16", [peers.fbgemm_fp16], _targets(1.05, 0.9, 0.9))],
    "w8a16": [_Peer("torch int8pack_mm", [peers.int8pack], _targets(1.5, 1.5, 1.8))],
    "w4a16": [_Peer("torch int4pack_mm", [peers.int4pack], _targets(1.5, 1.5, 1.8))],
}
_ONNX_FORMS = [peers.matmul_4bits, peers.matmul_8bits, peers.onnx_dynamic]


def run(options: Options) -> Iterator[Result]:
    schemes = list(options.schemes or _PEERS)
    if options.wants("peers"):
        yield from _against_peers(schemes, options)
    if options.wants("sweep"):
        yield from _against_fp32(schemes, options)
    if options.wants("call"):
        yield from _call_cost(schemes)
    if options.wants("swap") and (options.parts or not options.quick):
        yield from _swap_time(schemes)


def _weight(k: int, n: int) -> Tensor:
    return torch.empty(n, k).uniform_(-0.05, 0.05)


def _against_peers(schemes: Sequence[str], options: Options) -> Iterator[Result]:
    absent = [] if find_spec("onnx") and find_spec("onnxruntime") else _ONNX_FORMS
    if absent:
        yield Skipped("ONNX Runtime's peers", "onnx and onnxruntime are not both installed")
    rates: dict[Limit, list[float]] = defaultdict(list)
    for k, n in options.shapes or (_QUICK_SHAPES if options.quick else _SHAPES):
        weight = _weight(k, n)
        for scheme in schemes:
            forms = [form for peer in _PEERS[scheme] for form in peer.forms if form not in absent]
            contenders: dict[object, Contender] = {form: c for form in forms if (c := form(weight))}
            contenders["ours"] = peers.ours(weight, scheme)
            limits = [dram_limit(), arithmetic_limit(scheme == "fp16")]
            for m in options.rows or ((1, 8, 128) if options.quick else (1, 8, 128, 512)):
                seconds = _race_layers(contenders, limits, torch.randn(m, k), weight, options.quick)
                for limit in limits:
                    rates[limit].append(limit.amount / seconds[limit])
                yield from _comparisons(scheme, (m, k, n), contenders["ours"], limits, seconds)
    for limit, samples in rates.items():
        yield Figure(limit.name, statistics.median(samples) / 1e9, limit.unit)


def _race_layers(
    contenders: Mapping[object, Contender], limits: Sequence[Limit], x: Tensor, weight: Tensor, quick: bool
) -> dict[object, float]:
    """Seconds for one layer of each contender, and for one call of each limit."""
    copies = {key: c.uncached_copies if len(x) <= _FEW_ROWS else 1 for key, c in contenders.items()}
    calls = {key: contender.bind(x, copies[key]) for key, contender in contenders.items()}
    expected = x[:1] @ weight.T
    for key, call in calls.items():
        error = torch.dist(torch.as_tensor(call())[:1], expected) / expected.norm()
        if not error < 0.3:  # 4 bits lose about a tenth
            raise RuntimeError(f"{key} is wrong by {error:.0%} on a weight of shape {list(weight.shape)}")
    long_calls = len(x) * weight.numel() > 1 << 32
    seconds = race(calls | {limit: limit.call for limit in limits}, rounds=3 if quick or long_calls else 7)
    return {key: value / copies.get(key, 1) for key, value in seconds.items()}


def _comparisons(
    scheme: str,
    problem: tuple[int, int, int],
    ours: Contender,
    limits: Sequence[Limit],
    seconds: Mapping[object, float],
) -> Iterator[Comparison]:
    m, k, n = problem
    rows = "1 row" if m == 1 else f"{m} rows" if m < 128 else "128+ rows"
    operations = 2 * m * k * n
    compare = partial(
        Comparison,
        f"{scheme}, {rows}",
        f"{m}x{k}x{n}",
        seconds=seconds["ours"],
        work=operations / 1e9,
        unit="GOPS",
    )
    for peer in _PEERS[scheme]:
        if times := [seconds[form] for form in peer.forms if form in seconds]:
            yield compare(peer.name, peer_seconds=min(times), target=peer.targets.get(m))
    digits = 2 if scheme.endswith("a16") else 1  # each is an int8 product
    needs = (ours.weight_bytes if m <= _FEW_ROWS else 0, digits * operations)
    floors = [seconds[limit] * need / limit.amount for limit, need in zip(limits, needs, strict=True)]
    yield compare("hardware limit", peer_seconds=max(floors))


def _against_fp32(schemes: Sequence[str], options: Options) -> Iterator[Result]:
    """Weights stay in cache here, which is fp32's best case."""
    for k, n in options.shapes or (_SWEEP_SHAPES[1:4:2] if options.quick else _SWEEP_SHAPES):
        weight = _weight(k, n)
        layers = {scheme: peers.ours(weight, scheme) for scheme in schemes}
        layers["fp32"] = peers.torch_fp32(weight)
        for m in options.rows or (_SWEEP_ROWS[::3] if options.quick else _SWEEP_ROWS):
            x = torch.randn(m, k)
            calls = {name: layer.bind(x, 1) for name, layer in layers.items()}
            seconds = race(calls, rounds=3 if options.quick else 5, turn_seconds=0.003)
            for scheme in schemes:
                yield Comparison(
                    f"{scheme}, sweep",
                    f"{m}x{k}x{n}",
                    "torch fp32",
                    seconds[scheme],
                    seconds["fp32"],
                    target=1,
                    every_case=True,
                    work=2 * m * k * n / 1e9,
                    unit="GOPS",
                )


def _call_cost(schemes: Sequence[str]) -> Iterator[Result]:
    layer, x = nn.Linear(64, 64), torch.randn(1, 64)
    layers = {scheme: torch_rknn.Linear.from_float(layer, scheme) for scheme in schemes} | {"fp32": layer}
    seconds = race({name: partial(layer, x) for name, layer in layers.items()}, rounds=9)
    for scheme in schemes:
        yield Comparison(
            "call on 64x64", scheme, "nn.Linear", seconds[scheme], seconds["fp32"], target=1, every_case=True
        )


def _swap_time(schemes: Sequence[str]) -> Iterator[Result]:
    """On the Linear layers of SmolLM2-360M."""
    block = [(960, 960), (960, 320), (960, 320), (960, 960), (960, 2560), (960, 2560), (2560, 960)]
    shapes = [*block * 32, (960, 49152)]
    weights = {shape: _weight(*shape) for shape in set(shapes)}
    for scheme in schemes:
        model = nn.ModuleList(peers.float_layer(weights[shape].clone()) for shape in shapes)
        seconds = seconds_taken(partial(torch_rknn.swap_linear, model, scheme, progress=False))
        yield Figure(f"swapping 360M parameters to {scheme}", seconds, "s", at_most=10)
