"""Projects the time to first token on RK3588. No board is involved.

Real decoder layers run on this machine's CPU, while each run, sync and binding of the stand-in sleeps for as
long as the cost model says. The overlap is real, the NPU is modelled, and the host is this one.
"""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType

import torch

import torch_rknn
from torch_rknn import npu
from torch_rknn.bench import Figure, Options, Result, Skipped, race
from torch_rknn.compile import backend

_TOKENS = 128
_TIMED_LAYERS = 4
_CORES = 3
_RUN_MICROSECONDS = 25
_CACHE_GBPS = 10


@dataclass(frozen=True)
class _Model:
    name: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    published_ms: int  # Rockchip's closed runtime, W8A8, 128 tokens: benchmark.md of airockchip/rknn-llm

    @property
    def products(self) -> list[tuple[int, int]]:
        width, mlp, kv = self.width, self.mlp_width, self.width // self.heads * self.kv_heads
        return [*2 * [(width, width), (width, kv), (width, mlp)], (mlp, width)]


_MODELS = (
    _Model("TinyLlama", 22, 2048, 5632, 32, 4, 32000, 244),
    _Model("Qwen2.5-1.5B", 28, 1536, 8960, 12, 2, 151936, 378),
)


def project(standin: ModuleType, options: Options) -> Iterator[Result]:
    if importlib.util.find_spec("transformers") is None:
        yield Skipped("npu projection", "transformers is not installed")
        return
    for model in _MODELS:
        yield Figure(f"{model.name}, first token published by Rockchip for w8a8", model.published_ms, "ms")
        for scheme in options.schemes or ("w8a8", "w4a8"):
            for term, seconds in _terms(standin, model, scheme, options.quick).items():
                yield Figure(f"{model.name} {scheme}, RK3588 projection: {term}", seconds * 1e3, "ms")


def _terms(standin: ModuleType, model: _Model, scheme: str, quick: bool) -> dict[str, float]:
    plans = [npu.plan_linear(_TOKENS, k, n, scheme, "rk3588") for k, n in model.products]
    runs, arithmetic, caches, *_ = map(sum, zip(*(plan.terms for plan in plans), strict=True))
    head = npu.plan_linear(1, model.width, model.vocabulary, "w8a8", "rk3588")
    head_seconds = min(head.cpu_seconds, head.npu_seconds)
    gops = sum(2e-9 * _TOKENS * k * n for k, n in model.products) / (_CORES * arithmetic)

    layers = _zero_layers(model, scheme)
    inputs = torch.zeros(1, _TOKENS, model.width)
    linears = [m for m in layers.modules() if isinstance(m, torch_rknn.Linear)]
    rows = {m.in_features: torch.zeros(_TOKENS, m.in_features) for m in linears}
    passes = {"eager": lambda: layers(inputs_embeds=inputs, use_cache=False)}
    if not quick:
        compiled = torch.compile(layers, backend=backend, dynamic=False)
        passes["compiled"] = lambda: compiled(inputs_embeds=inputs, use_cache=False)

    def timed(call: Callable[[], object], paced: bool) -> Callable[[], object]:
        pace = {"run_us": _RUN_MICROSECONDS, "gops": round(gops), "cache_gbps": _CACHE_GBPS}
        return lambda: (standin.configure(**(pace if paced else dict.fromkeys(pace, 0))), call())

    calls = {(mode, paced): timed(call, paced) for mode, call in passes.items() for paced in (True, False)}
    calls["products", False] = timed(lambda: [m(rows[m.in_features]) for m in linears], False)
    times = {
        key: t * model.layers / _TIMED_LAYERS for key, t in race(calls, rounds=5 if quick else 11).items()
    }
    terms = {
        "NPU arithmetic and fixed costs (model)": model.layers * (arithmetic + runs),
        "cache syncs and bindings (model)": model.layers * caches,
        "output head (model)": head_seconds,
        "prologue, epilogue and expansion (this CPU)": times["products", False],
    }
    for mode in passes:
        host, total = times[mode, False], times[mode, True] + head_seconds
        terms[f"other operators, {mode} (this CPU)"] = host - times["products", False]
        terms[f"FIRST TOKEN, {mode}"] = total
        terms[f"FIRST TOKEN, {mode}, on a host half as fast"] = total + host
    return terms


def _zero_layers(model: _Model, scheme: str) -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        vocab_size=32,
        hidden_size=model.width,
        intermediate_size=model.mlp_width,
        num_hidden_layers=_TIMED_LAYERS,
        num_attention_heads=model.heads,
        num_key_value_heads=model.kv_heads,
    )
    with torch.device("meta"):
        layers = LlamaModel(config)
    layers.to_empty(device="cpu")
    for tensor in (*layers.parameters(), *layers.buffers()):
        tensor.zero_()
    return torch_rknn.swap_linear(layers.eval(), scheme, progress=False)
