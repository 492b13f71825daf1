"""The forward pass of fused mixture-of-experts weights, as transformers' experts implementation "rknn"."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from torch_rknn.layers.operators import grouped_linear


def _project(experts: Any, name: str, rows: Tensor, ids: Tensor) -> Tensor:
    form = experts._forms[name]
    output = grouped_linear(rows, experts._parameters[name].view(form.count, -1), ids, form.n)
    return output + getattr(experts, f"{name}_bias")[ids].to(output.dtype) if experts.has_bias else output


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    # The choice of implementation is in the config, which layers left in float share.
    if not {up, "down_proj"} <= getattr(experts, "_forms", {}).keys():
        return type(experts).forward.__wrapped__(experts, hidden_states, top_k_index, top_k_weights)

    tokens, top_k = top_k_index.shape
    ids, order = top_k_index.reshape(-1).long().sort(stable=True)
    rows = _project(experts, up, hidden_states[order // top_k], ids)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = _project(experts, "down_proj", rows, ids)
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, ids)
    rows = rows[order.argsort()].view(tokens, top_k, rows.shape[-1])
    return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register("rknn", forward)
