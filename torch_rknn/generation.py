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
from transformers.generation.utils import ALL_CACHE_NAMES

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


class _Snapshot:
    """What a trace takes for granted about a model, and what cached keys and values do."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        tables: list[Any] = [x for m in modules for x in (vars(m), m._modules, m._parameters, m._buffers)]
        self._objects = [*map(type, modules), *itertools.chain.from_iterable(map(dict.values, tables))]
        tensors = [x for table in tables[2::4] + tables[3::4] for x in table.values() if x is not None]
        self._layouts = [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in tensors]
        self._versions = [x._version for x in tensors if not x.is_inference()]
        self.hooks = [key for m in modules for key in (*m._forward_hooks, *m._forward_pre_hooks)]

    def has_structure_of(self, other: "_Snapshot") -> bool:
        return self._layouts == other._layouts and all(map(operator.is_, self._objects, other._objects))

    def has_values_of(self, other: "_Snapshot") -> bool:
        return self.has_structure_of(other) and (self._versions, self.hooks) == (other._versions, other.hooks)


class _TracedForward:
    """Runs `forward(ids, filled, *memory)` from traces: usually one for prompts and one for single tokens."""

    def __init__(self, model: torch.nn.Module, forward: Callable[..., Tensor]) -> None:
        self._model, self._forward = model, forward
        self.traces: list[Trace] = []
        self._is_traceable = True
        self._latest: tuple[dict[str, int], Trace | None] = ({}, None)

    def __call__(self, rates: Rates, ids: Tensor, filled: Tensor, *memory: Tensor) -> Tensor:
        sizes = {"capacity": memory[0].shape[2]} | ({"length": ids.shape[1]} if ids.shape[1] > 1 else {})
        if sizes != self._latest[0] and self._is_traceable:
            start = time.perf_counter()
            known = next((trace for trace in self.traces if trace.fits(sizes)), None)
            self._latest = sizes, known or self._trace(sizes, ids, filled, *memory)
            rates.compile_seconds += 0 if known else time.perf_counter() - start
        trace = self._latest[1]
        return trace(sizes, ids, filled, *memory) if trace else self._forward(ids, filled, *memory)

    def _trace(self, sizes: dict[str, int], *tensors: Tensor) -> Trace | None:
        shapes: list[Any] = [(1, "length" if "length" in sizes else 1), ()]
        shapes += [(*tensor.shape[:2], "capacity", tensor.shape[3]) for tensor in tensors[2:]]
        try:
            self.traces.append(Trace(self._model, self._forward, tensors, shapes, sizes))
        except Untraceable as error:
            _log.warning("%s runs uncompiled: %s", type(self._model).__name__, error)
            self._is_traceable = False
        return self.traces[-1] if self._is_traceable else None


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
        self._memory = self._new_memory()
        self._compiles = compile
        self._snapshot = _Snapshot(model)
        self._traced = _TracedForward(model, self._forward)
        self._own_state: dict[str, Any] = {}
        self._seen: list[int] = []

    def _new_memory(self) -> Memory | None:
        with torch.no_grad():
            probe = self.model(input_ids=self._token.zero_(), use_cache=True).get("cache")
        return Memory(probe) if self.model._can_compile_fullgraph and Memory.can_replace(probe) else None

    def reset(self) -> None:
        """Forgets the cached tokens. Only a write to a weight through `.data` makes that necessary."""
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
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        if outside := [token for token in prompt if not 0 <= token < vocabulary]:
            raise ValueError(f"expected token ids from 0 to {vocabulary - 1}, got {outside[0]}")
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
            compiling, start = rates.compile_seconds, time.perf_counter()
            with torch.no_grad():
                logits = self._prefill(prompt) if token is None else self._advance([token])
            is_first, token = token is None, sampling.pick(logits.numpy(), random, self._seen)
            seconds = time.perf_counter() - start - (rates.compile_seconds - compiling)
            if is_first:
                rates.prefill_seconds = seconds
            else:
                rates.decode_steps += 1
                rates.decode_seconds += seconds
            if token in stop:
                return
            rates.new_tokens += 1
            yield token

    def _follow_model(self) -> None:
        before, self._snapshot = self._snapshot, _Snapshot(self.model)
        if not self._snapshot.has_structure_of(before):
            self._traced, self._memory = _TracedForward(self.model, self._forward), self._new_memory()
        if not self._snapshot.has_values_of(before):
            self.reset()

    def _prefill(self, prompt: list[int]) -> Tensor:
        self._follow_model()
        reusable = zip(self._seen if self._memory else [], prompt[:-1], strict=False)
        start = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], reusable))
        self._seen, self._own_state = prompt[:start], {}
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
        if self._memory is None:
            return self._advance_with_own_state(tokens)
        ids = torch.tensor([tokens]) if len(tokens) > 1 else self._token.fill_(tokens[0])
        self._memory.reserve(len(self._seen) + len(tokens))
        tensors = ids, self._filled.fill_(len(self._seen)), *self._memory.tensors
        is_traced = self._compiles and not self._snapshot.hooks  # a trace would call a hook only once
        logits = self._traced(self.rates, *tensors) if is_traced else self._forward(*tensors)
        self._seen += tokens
        return logits

    def _advance_with_own_state(self, tokens: list[int]) -> Tensor:
        """A model that keeps no state reads the whole text again."""
        self._seen += tokens
        ids = torch.tensor([tokens if self._own_state else self._seen])
        outputs = self.model(input_ids=ids, use_cache=True, **self._own_state, **self._extras)
        self._own_state = {name: outputs[name] for name in ALL_CACHE_NAMES if name in outputs}
        return outputs.logits[0, -1].float()

    def _forward(self, ids: Tensor, filled: Tensor, *memory: Tensor) -> Tensor:
        outputs = self.model(input_ids=ids, cache=cache_over(filled, memory), use_cache=True, **self._extras)
        return outputs.logits[0, -1].float()
