"""The decode step of a gated delta net in plain PyTorch: the specification, and the CPU path."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.gdn.chunk.reference import log_decay
from fusewright.gdn.norm.reference import gated_norm
from fusewright.gdn.recurrent.reference import advance, live_rows

if TYPE_CHECKING:
    from fusewright.gdn.step.api import Step


def step(call: "Step") -> list[Tensor]:
    """It computes in the dtype of the states."""
    rows, slots = live_rows(call.slots, len(call.q))
    state, window = call.states[slots], call.conv_states[slots].to(call.states.dtype)
    (_, heads, value_dim, key_dim), dtype = state.shape, state.dtype
    out = call.v.new_zeros(*call.q.shape[:2], heads, value_dim)
    inputs = torch.cat([each[rows].flatten(2) for each in (call.q, call.k, call.v)], 2).to(dtype)
    z = call.z[rows].flatten(2, -2)
    g = log_decay(call.a[rows].flatten(2).to(dtype), call.a_log, call.dt_bias)
    beta = call.max_beta * call.b[rows].flatten(2).to(dtype).sigmoid()

    for t in range(out.shape[1]):
        own: Tensor | slice = slice(None)  # those of the rows that are no padding
        if call.positions is not None:
            positions = call.positions[rows, t]
            state[positions == 0], window[positions == 0] = 0, 0
            own = own if (positions >= 0).all() else positions >= 0
        history = torch.cat([window[own], inputs[own, t, :, None]], 2)
        sums = (history * call.conv_weight).sum(2)[:, None]
        mixed = functional.silu(sums if call.conv_bias is None else sums + call.conv_bias)
        q, k = mixed[..., : -heads * value_dim].unflatten(2, (2, call.q.shape[2], key_dim)).unbind(2)
        v = mixed[..., -heads * value_dim :].unflatten(2, (heads, value_dim))
        advanced, found = state[own], out.new_zeros(len(state), heads, value_dim)
        raw = advance(q, k, v, g[own, t : t + 1], beta[own, t : t + 1], advanced, call.scale, l2norm=True)
        found[own] = gated_norm(raw[:, 0], z[own, t], call.norm_weight, call.eps, call.gate).to(out.dtype)
        state[own], window[own], out[rows, t] = advanced, history[..., 1:], found
    call.states[slots], call.conv_states[slots] = state, window.to(call.conv_states.dtype)
    return [out]
