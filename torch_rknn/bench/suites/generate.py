"""Whole models under the compile backend, beside llama.cpp, eager mode and Inductor."""

import copy
import functools
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

import torch_rknn
from torch_rknn.bench import Comparison, Figure, Options, Result, Skipped, llama_cpp, race, seconds_taken
from torch_rknn.bench.limits import dram_limit
from torch_rknn.bench.llama_cpp import Times
from torch_rknn.compile import backend
from torch_rknn.generation import Generator
from torch_rknn.swap import release_free_memory

PARTS = ("llama_cpp", "eager", "shapes", "encoders", "first_token", "memory", "inductor")

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT, NEW = 128, 64
TARGETS = {"w4a8": (2.5, 1.5), "w8a8": (2.2, 1.3)}  # prefill and decode, through `generate`
QWEN_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}

Contender = Callable[[], Times]


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.ticks: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.ticks.append(time.perf_counter())

    def end(self) -> None:
        pass


def _generating(model: Any, prompt: int, new: int, batch: int = 1, cache: str = "dynamic") -> Contender:
    ids = torch.randint(3, 1000, (batch, prompt))
    # An end token that never comes. `min_new_tokens` would add two passes over the vocabulary to each token.
    never = model.config.vocab_size
    settings = {"max_new_tokens": new + 1, "eos_token_id": never, "do_sample": False, "pad_token_id": 0}

    def generate() -> Times:
        clock, start = _Clock(), time.perf_counter()
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, cache_implementation=cache, streamer=clock, **settings)
        return Times(clock.ticks[1] - start, (clock.ticks[-1] - clock.ticks[1]) / new)

    return generate


def _streaming(model: Any, prompt: int, new: int) -> Contender:
    generator, ids = Generator(model), torch.randint(3, 1000, (prompt,)).tolist()

    def stream() -> Times:
        generator.reset()
        list(generator.stream(ids, new + 1, stop=()))
        return Times(generator.rates.prefill_seconds, 1 / generator.rates.decode)

    return stream


def _race(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Times]:
    """Medians of interleaved turns, after one that compiles."""
    turns = [{name: contender() for name, contender in contenders.items()} for _ in range(rounds + 1)][1:]
    return {
        name: Times(
            statistics.median(turn[name].prefill for turn in turns),
            statistics.median(turn[name].decode for turn in turns),
        )
        for name in contenders
    }


def _compare(
    group: str,
    case: str,
    peer: str,
    times: tuple[Times, Times],
    tokens: tuple[int, int] = (PROMPT, 1),
    targets: tuple[float | None, float | None] = (None, None),
) -> Iterator[Result]:
    for phase, work, target in zip(("prefill", "decode"), tokens, targets, strict=True):
        ours, theirs = (getattr(side, phase) for side in times)
        yield Comparison(f"{group}, {phase}", case, peer, ours, theirs, target, True, work, "tokens/s")


def _load(name: str, scheme: str) -> Any:
    return torch_rknn.swap_linear(transformers.AutoModelForCausalLM.from_pretrained(name), scheme)


def _compiled(model: Any) -> Any:
    """A compiled model on the same layers. Dynamo forgets the others, which would count against its limit."""
    torch._dynamo.reset()
    twin = copy.copy(model)
    twin.compile(backend=backend)
    return twin


def _checkpoint(name: str) -> Path:
    patterns = ["*.json", "*.safetensors", "*.txt", "*.model"]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))


def _beside_llama_cpp(name: str, scheme: str, rounds: int) -> Iterator[Result]:
    peer_file = llama_cpp.convert(_checkpoint(name), scheme)
    model = _load(name, scheme)
    compiled = _compiled(model)
    ours = {
        "generate, static cache": _generating(compiled, PROMPT, NEW, cache="static"),
        "generate, dynamic cache": _generating(compiled, PROMPT, NEW),
        "Generator": _streaming(model, PROMPT, NEW),
    }
    peer = f"llama.cpp {llama_cpp.FORMATS[scheme]}"
    times = _race({**ours, peer: lambda: llama_cpp.measure(peer_file, PROMPT, NEW)}, rounds)
    for way in ours:
        prefill, decode = TARGETS[scheme]
        targets = (prefill, 2.0 if (way, scheme) == ("Generator", "w4a8") else decode)
        yield from _compare(f"{scheme} {way}", name, peer, (times[way], times[peer]), targets=targets)
    limit = dram_limit()
    streamed = torch_rknn.report(model).bytes / limit.amount * race({"dram": limit.call})["dram"]
    yield Comparison(f"{scheme} Generator, decode", name, limit.name, times["Generator"].decode, streamed)


def _beside_quantize_dynamic(name: str, rounds: int) -> Iterator[Result]:
    floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    models = {
        "ours": _load(name, "w4a8"),
        "peer": torch.ao.quantization.quantize_dynamic(floats, inplace=True),
    }
    times = _race({key: _generating(model, PROMPT, 16) for key, model in models.items()}, rounds)
    yield from _compare(
        "eager w4a8", name, "quantize_dynamic", (times["ours"], times["peer"]), targets=(1, 1)
    )


def _random_qwen() -> Any:
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config.from_dict(QWEN_1_5B)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 20).bfloat16() * 0.02  # drawing every weight would take longer than the run
    for tensor in (*model.parameters(), *model.buffers()):
        for part in tensor.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    return model.eval()


def _other_shapes(name: str, scheme: str, rounds: int) -> Iterator[Result]:
    usual = functools.cache(lambda: _load(name, scheme))
    cases: dict[str, tuple[Callable[[], Any], int, int]] = {
        "random Qwen 1.5B": (lambda: torch_rknn.swap_linear(_random_qwen(), scheme), PROMPT, 1),
        "GPT-2": (lambda: _load("openai-community/gpt2", scheme), PROMPT, 1),
        "2000-token context": (usual, 2000, 1),
        "batch of 8": (usual, PROMPT, 8),
    }
    for case, (make, prompt, batch) in cases.items():
        model = make()
        contenders = {"eager": _generating(model, prompt, 16, batch)}
        contenders["compiled"] = _generating(_compiled(model), prompt, 16, batch, "static")
        times = _race(contenders, rounds)
        pair, tokens = (times["compiled"], times["eager"]), (prompt * batch, batch)
        yield from _compare(f"compiled {scheme}", case, "eager", pair, tokens, (1, 1))


def _encoders(rounds: int) -> Iterator[Result]:
    def sentences(batch: int, length: int) -> Callable[[Any], object]:
        ids, mask = torch.randint(1000, 2000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
        mask[1::2, length // 2 :] = 0
        return lambda model: model(input_ids=ids, attention_mask=mask)

    minilm = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    audio, lengths = torch.randn(1, 80, 3000), {"max_new_tokens": 32, "min_new_tokens": 32}
    cases = {
        "all-MiniLM-L6-v2, 1 x 16": (minilm, sentences(1, 16)),
        "all-MiniLM-L6-v2, 16 x 128": (minilm, sentences(16, 128)),
        "whisper-tiny, 30 s to 32 tokens": (
            whisper,
            lambda model: model.generate(audio, language="en", **lengths),
        ),
    }
    for case, (floats, call) in cases.items():
        for scheme in (None, "w8a8"):
            eager = torch_rknn.swap_linear(copy.deepcopy(floats), scheme) if scheme else floats
            compiled = _compiled(copy.deepcopy(eager))
            if floats.config.is_encoder_decoder:
                compiled.get_encoder().compile(backend=backend)
            calls = {"compiled": functools.partial(call, compiled), "eager": functools.partial(call, eager)}
            times = race(calls, rounds=rounds, turn_seconds=0.05)
            group = f"compiled {scheme or 'float model'}, whole call"
            yield Comparison(group, case, "eager", times["compiled"], times["eager"], 1, every_case=True)


_NEW_PROCESS = """
import sys, time, torch, torch_rknn, transformers
from torch_rknn.generation import Generator

class Clock:
    def put(self, tokens): print(time.monotonic())
    def end(self): pass

name, way, ids = sys.argv[1], sys.argv[2], torch.randint(3, 1000, (1, int(sys.argv[3])))
model = torch_rknn.swap_linear(transformers.AutoModelForCausalLM.from_pretrained(name), "w4a8")
if way == "generate":
    model.compile(backend="rknn")
    model.generate(ids, max_new_tokens=2, eos_token_id=None, cache_implementation="static", streamer=Clock())
else:
    for token in Generator(model).stream(ids[0], 2, stop=()):
        Clock().put(token)
"""


def _first_token(name: str) -> Iterator[Result]:
    """Nothing is kept on disk, so a warm start is a cold one. The second token has a graph of its own."""
    for way in ("generate", "Generator"):
        start, command = time.monotonic(), [sys.executable, "-c", _NEW_PROCESS, name, way, str(PROMPT)]
        *_, first, second = subprocess.run(command, check=True, capture_output=True).stdout.split()
        yield Figure(f"new process to the first token, {way}", float(first) - start, "s", at_most=20)
        yield Figure(f"new process to the second token, {way}", float(second) - start, "s")


def _four_layers(name: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=4)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _anonymous_bytes() -> int:
    gc.collect()
    release_free_memory()  # or a freed cache may count
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def _memory(name: str) -> Iterator[Result]:
    """The cache is static, or as large as the first run left it, so all growth is something else's."""
    model = torch_rknn.swap_linear(_four_layers(name), "w4a8")
    ways = {
        "generate": _generating(_compiled(model), 8, 1000, cache="static"),
        "Generator": _streaming(model, 8, 1000),
    }
    for way, thousand_tokens in ways.items():
        thousand_tokens()
        before = _anonymous_bytes()
        for _ in range(10):
            thousand_tokens()
        yield Figure(
            f"memory growth over 10,000 tokens, {way}", (_anonymous_bytes() - before) / 1e6, "MB", at_most=10
        )


def _beside_inductor(name: str, rounds: int) -> Iterator[Result]:
    model = torch_rknn.swap_linear(_four_layers(name), "w4a8")
    ours, peer, case = _compiled(model), copy.copy(model), "four layers"
    peer.compile()
    contenders = {
        "ours": _generating(ours, PROMPT, NEW, cache="static"),
        "peer": _generating(peer, PROMPT, NEW, cache="static"),
    }
    with tempfile.TemporaryDirectory() as empty, torch._inductor.utils.fresh_cache(dir=empty):
        yield Comparison(
            "compile time",
            case,
            "Inductor",
            seconds_taken(contenders["ours"]),
            seconds_taken(contenders["peer"]),
        )
        times = _race(contenders, rounds)
    yield from _compare("replay", case, "Inductor", (times["ours"], times["peer"]))


def run(options: Options) -> Iterator[Result]:
    name, rounds = options.model or MODEL, 2 if options.quick else 5
    schemes = options.schemes or (["w4a8"] if options.quick else list(TARGETS))

    def wants(part: str) -> bool:
        return options.wants(part) and (bool(options.parts) or not options.quick)

    for scheme in (scheme for scheme in schemes if scheme in TARGETS and options.wants("llama_cpp")):
        try:
            yield from _beside_llama_cpp(name, scheme, rounds)
        except llama_cpp.Unavailable as error:
            yield Skipped(f"{scheme} beside llama.cpp", str(error))
    parts = {
        "eager": lambda: _beside_quantize_dynamic(name, rounds),
        "shapes": lambda: _other_shapes(name, schemes[0], 1 if options.quick else 3),
        "encoders": lambda: _encoders(rounds),
        "first_token": lambda: _first_token(name),
        "memory": lambda: _memory(name),
        "inductor": lambda: _beside_inductor(name, rounds),
    }
    for part in filter(wants, parts):
        yield from parts[part]()
