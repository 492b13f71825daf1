"""A token loop for causal language models, without the cost of `generate` and of Dynamo's guards."""

import inspect
import itertools
import time
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_rknn.compile import backend
from torch_rknn.kv_cache import GrowingCache
from torch_rknn.sampling import Sampling

__all__ = ["Generator", "Rates", "Sampling"]

_PREFILL_CHUNK = 512  # tokens at once, which bounds the activations' memory
_GREEDY = Sampling()
_serial = itertools.count()


@dataclass
class Rates:
    """Of one `stream`. The times leave out compiling, and whatever the caller does between tokens."""

    prompt_tokens: int = 0  # those that were computed: the cache may have held the start already
    new_tokens: int = 0
    decode_steps: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0

    @property
    def prefill(self) -> float:
        """Tokens per second."""
        return self.prompt_tokens / self.prefill_seconds if self.prompt_tokens else 0.0

    @property
    def decode(self) -> float:
        """Tokens per second."""
        return self.decode_steps / self.decode_seconds if self.decode_steps else 0.0


def _forward(model: Any, ids: Tensor, cache: Any, extras: dict[str, Any]) -> Tensor:
    return model(input_ids=ids, cache=cache, use_cache=True, **extras).logits[0, -1].float()


class _CompiledForward:
    """`_forward` under torch.compile, remembering the graphs that the latest call ran."""

    def __init__(self) -> None:
        self.compile_seconds = 0.0
        self._compiled = False
        self._calls: list[tuple[Callable[..., Any], tuple[Any, ...], Any, float]] = []
        # Dynamo keeps graphs, and counts them against its limit, by code object.
        code = _forward.__code__.replace(co_name=f"forward_{next(_serial)}")
        self._forward = torch.compile(types.FunctionType(code, globals()), backend=self._backend)

    def _backend(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        run = backend(graph, inputs)
        self._compiled = True

        def recorded(*args: Any) -> Any:
            start = time.perf_counter()
            outputs = run(*args)
            self._calls.append((run, args, outputs, time.perf_counter() - start))
            return outputs

        return recorded

    def __call__(self, *args: Any) -> Tensor:
        self._compiled, self._calls = False, []
        start = time.perf_counter()
        logits = self._forward(*args)
        if self._compiled:
            self.compile_seconds += time.perf_counter() - start - sum(call[3] for call in self._calls)
        return logits

    def shortcut(self, ids: Tensor, logits: Tensor) -> Callable[[], Tensor] | None:
        """Repeats the latest call on the same tensors, if it was one graph from `ids` to `logits`."""
        if len(self._calls) != 1:
            return None
        run, args, outputs, _ = self._calls[0]
        is_whole = any(arg is ids for arg in args) and len(outputs) == 1 and outputs[0] is logits
        return (lambda: run(*args)[0]) if is_whole else None


class Generator:
    """Streams tokens from a transformers causal language model, one sequence at a time.

    Keep one for a conversation: it compiles once, and a prompt that extends the last reuses its cache.
    Models whose state is not plain keys and values (Mamba, hybrids) run eagerly with their own cache.
    """

    def __init__(self, model: Any, compile: bool = True) -> None:
        if model.config.is_encoder_decoder or not model.can_generate():
            raise ValueError(f"expected a causal language model, got {type(model).__name__}")
        self.model = model
        self.rates = Rates()
        keeps_last = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._extras = {"logits_to_keep": 1} if keeps_last else {}
        self._token = torch.zeros(1, 1, dtype=torch.int64)
        with torch.no_grad():
            probe = model(input_ids=self._token, use_cache=True).get("cache")
        is_plain = model._can_compile_fullgraph and GrowingCache.can_replace(probe)
        self._cache = GrowingCache(probe) if is_plain else None
        self._compiled = _CompiledForward() if compile and is_plain else None
        self._own_cache: Any = None
        self._shortcut: Callable[[], Tensor] | None = None
        self._seen: list[int] = []

    def reset(self) -> None:
        """Forgets the cached tokens. Call it after changing the model's weights."""
        self._seen = []

    def stream(
        self,
        prompt_ids: Sequence[int],
        max_new_tokens: int = 256,
        sampling: Sampling = _GREEDY,
        stop: Collection[int] | None = None,
    ) -> Iterator[int]:
        """Yields new token ids, up to and without one in `stop`: by default, the model's end tokens."""
        prompt = [int(token) for token in prompt_ids]
        if not prompt:
            raise ValueError("expected a prompt of at least one token")
        if max_new_tokens < 0:
            raise ValueError(f"expected max_new_tokens of at least 0, got {max_new_tokens}")
        if stop is None:
            stop = np.atleast_1d(self.model.generation_config.eos_token_id).tolist()
        self.rates = Rates()
        return self._stream(prompt, max_new_tokens, sampling, set(stop), self.rates)

    def _stream(
        self, prompt: list[int], count: int, sampling: Sampling, stop: set[int], rates: Rates
    ) -> Iterator[int]:
        random = np.random.default_rng(sampling.seed)
        token = None
        for _ in range(count):
            if rates is not self.rates:
                raise RuntimeError("this stream was abandoned: a Generator serves only its latest")
            compiling, start = self._compile_seconds(), time.perf_counter()
            with torch.no_grad():
                logits = self._prefill(prompt) if token is None else self._advance([token])
            is_first, token = token is None, sampling.pick(logits.numpy(), random)
            compiling = self._compile_seconds() - compiling
            seconds = time.perf_counter() - start - compiling
            rates.compile_seconds += compiling
            if is_first:
                rates.prefill_seconds = seconds
            else:
                rates.decode_steps += 1
                rates.decode_seconds += seconds
            if token in stop:
                return
            rates.new_tokens += 1
            yield token

    def _compile_seconds(self) -> float:
        return self._compiled.compile_seconds if self._compiled else 0.0

    def _prefill(self, prompt: list[int]) -> Tensor:
        reusable = zip(self._seen if self._cache is not None else [], prompt[:-1], strict=False)
        start = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], reusable))
        self._seen, self._own_cache, self._shortcut = prompt[:start], None, None
        chunk = len(prompt)
        if self._cache is not None:
            self._cache.reserve(len(prompt))
            chunk = _PREFILL_CHUNK
        for first in range(start, len(prompt), chunk):
            logits = self._advance(prompt[first : first + chunk])
        self.rates.prompt_tokens = len(prompt) - start
        return logits

    def _advance(self, tokens: list[int]) -> Tensor:
        """The logits that follow `tokens`, which join the cache."""
        ids = self._token.fill_(tokens[0]) if len(tokens) == 1 else torch.tensor([tokens])
        if self._cache is None:
            outputs = self.model(input_ids=ids, cache=self._own_cache, use_cache=True, **self._extras)
            self._own_cache = outputs["cache"]
            return outputs.logits[0, -1].float()
        if self._cache.reserve(len(self._seen) + len(tokens)):
            self._shortcut = None
        self._cache.filled.fill_(len(self._seen))
        if self._shortcut:
            logits = self._shortcut()
        elif not self._compiled:
            logits = _forward(self.model, ids, self._cache, self._extras)
        else:
            # The guards are checked here, so once in each stream and whenever the cache has moved.
            if ids is not self._token:
                torch._dynamo.maybe_mark_dynamic(ids, 1)
            logits = self._compiled(self.model, ids, self._cache, self._extras)
            self._shortcut = self._compiled.shortcut(self._token, logits)
        self._seen += tokens
        return logits
