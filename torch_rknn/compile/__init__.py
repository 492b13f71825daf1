"""The `rknn` backend of torch.compile. docs/compile.md describes it.

Dynamo's graph -> partition (lowering each call to steps) -> patterns -> products -> program -> assembly.
"""

import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from torch_rknn.compile.assembly import Assembly, Summary
from torch_rknn.compile.lowering import changes_metadata
from torch_rknn.compile.partition import Partition
from torch_rknn.compile.weights import refresh
from torch_rknn.schemes import find_scheme

__all__ = ["Summary", "backend", "refresh", "summaries"]

summaries: deque[Summary] = deque(maxlen=64)
"""What became of the latest graphs, oldest first."""

_DEFAULTS = {"scheme": "fp16", "fuse": True}
_warned = WeakIdKeyDictionary()


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` names Inductor's presets, and changes nothing here."""
    settings: dict[str, Any] = {**_DEFAULTS, **(options or {})}
    if unknown := settings.keys() - _DEFAULTS.keys():
        raise ValueError(f"expected the options {', '.join(_DEFAULTS)}; got {', '.join(sorted(unknown))}")
    scheme = find_scheme(settings["scheme"]).name
    if any(map(_is_subclass, example_inputs)) or any(map(_changes_metadata, graph.graph.nodes)):
        summaries.append(Summary())
        summaries[-1].left_to_aten["the whole graph"] = 1
        return graph.forward
    partition = Partition(graph.graph, example_inputs, scheme)
    _warn_of_gradients([partition.parameters[buffer] for buffer in partition.left_for_gradients])
    assembly = Assembly(graph, partition, settings["fuse"], {})
    summaries.append(assembly.summary)
    return assembly.module().forward


def _is_subclass(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter)


def _changes_metadata(node: Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    return node.op.startswith("call") and changes_metadata(name, node.kwargs)


def _warn_of_gradients(weights: Sequence[torch.Tensor]) -> None:
    """Once for a model, however often it is compiled again."""
    if weights and not any(weight in _warned for weight in weights):
        warnings.warn(
            "the rknn backend leaves layers that need gradients to ATen: for inference, "
            "call the model under torch.no_grad()",
            stacklevel=1,
        )
    _warned.update((weight, True) for weight in weights)
