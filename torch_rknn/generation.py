"""A token loop for causal language models, without the costs of `generate` and of Dynamo."""

import inspect
import itertools
import logging
import operator
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_rknn.compile.tracing import Trace, Untraceable
from torch_rknn.kv_cache import Memory, cache_over
from torch_rknn.sampling import Sampling

__all__ = ["Generator", "Rates", "Sampling"]

_PREFILL_CHUNK = 512  # tokens at once, which bounds the activations' memory
_GREEDY = Sampling()
_log = logging.getLogger(__name__)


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


def _state_of(model: torch.nn.Module) -> list[Any]:
    """All that a trace takes for granted. Tensors may change their values, but not their layout."""
    state: list[Any] = []
    for module in model.modules():
        attributes = vars(module)
        state += type(module), *attributes.values(), *module._modules.values()
        state += *module._parameters.values(), *module._buffers.values()
    return state


def _layouts_of(state: list[Any]) -> list[Any]:
    return [(x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else None for x in state]


class _TracedForward:
    """Runs `forward(ids, filled, *memory)` from traces: usually one for prompts and one for single tokens."""

    def __init__(self, model: torch.nn.Module, forward: Callable[..., Tensor]) -> None:
        self.compile_seconds = 0.0
        self._model, self._forward = model, forward
        self._state: list[Any] = []
        self._layouts: list[Any] = []
        self._traces: list[Trace] = []
        self._is_traceable = self._has_hooks = False
        self._latest: tuple[dict[str, int], Trace | None] = ({}, None)

    def follow_model(self) -> None:
        state = _state_of(self._model)
        layouts = _layouts_of(state)
        if layouts != self._layouts or not all(map(operator.is_, state, self._state)):
            self._state, self._layouts, self._traces, self._is_traceable = state, layouts, [], True
        self._latest = ({}, None)
        self._has_hooks = any(m._forward_hooks or m._forward_pre_hooks for m in self._model.modules())

    def __call__(self, ids: Tensor, filled: Tensor, *memory: Tensor) -> Tensor:
        sizes = {"capacity": memory[0].shape[2]} | ({"length": ids.shape[1]} if ids.shape[1] > 1 else {})
        if sizes != self._latest[0] and self._is_traceable and not self._has_hooks:
            known = next((trace for trace in self._traces if trace.fits(sizes)), None)
            self._latest = sizes, known or self._trace(sizes, ids, filled, *memory)
        trace = self._latest[1]
        return trace(sizes, ids, filled, *memory) if trace else self._forward(ids, filled, *memory)

    def _trace(self, sizes: dict[str, int], *tensors: Tensor) -> Trace | None:
        shapes: list[Any] = [(1, "length" if "length" in sizes else 1), ()]
        shapes += [(*tensor.shape[:2], "capacity", tensor.shape[3]) for tensor in tensors[2:]]
        start = time.perf_counter()
        try:
            self._traces.append(Trace(self._model, self._forward, tensors, shapes, sizes))
        except Untraceable as error:
            _log.warning("%s runs uncompiled: %s", type(self._model).__name__, error)
            self._is_traceable = False
        self.compile_seconds += time.perf_counter() - start
        return self._traces[-1] if self._is_traceable else None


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
        self._token, self._filled = torch.zeros(1, 1, dtype=torch.int64), torch.tensor(0)
        with torch.no_grad():
            probe = model(input_ids=self._token, use_cache=True).get("cache")
        is_plain = model._can_compile_fullgraph and Memory.can_replace(probe)
        self._memory = Memory(probe) if is_plain else None
        self._compiled = _TracedForward(model, self._forward) if compile and is_plain else None
        self._own_cache: Any = None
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
        reusable = zip(self._seen if self._memory else [], prompt[:-1], strict=False)
        start = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], reusable))
        self._seen, self._own_cache = prompt[:start], None
        if self._compiled:
            self._compiled.follow_model()
        chunk = len(prompt)
        if self._memory:
            self._memory.reserve(len(prompt))
            chunk = _PREFILL_CHUNK
        for first in range(start, len(prompt), chunk):
            logits = self._advance(prompt[first : first + chunk])
        self.rates.prompt_tokens = len(prompt) - start
        return logits

    def _advance(self, tokens: list[int]) -> Tensor:
        """The logits that follow `tokens`, which join the cache."""
        ids = torch.tensor([tokens]) if len(tokens) > 1 else self._token.fill_(tokens[0])
        if self._memory is None:
            outputs = self.model(input_ids=ids, cache=self._own_cache, use_cache=True, **self._extras)
            self._own_cache = outputs["cache"]
            return outputs.logits[0, -1].float()
        self._memory.reserve(len(self._seen) + len(tokens))
        forward = self._compiled or self._forward
        logits = forward(ids, self._filled.fill_(len(self._seen)), *self._memory.tensors)
        self._seen += tokens
        return logits

    def _forward(self, ids: Tensor, filled: Tensor, *memory: Tensor) -> Tensor:
        outputs = self.model(input_ids=ids, cache=cache_over(filled, memory), use_cache=True, **self._extras)
        return outputs.logits[0, -1].float()
