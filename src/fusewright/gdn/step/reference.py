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
    rows, slots = live_rows(call.slots, len(call.z))
    state, out, taps = call.states[slots], call.qkv.new_zeros(call.z.shape), call.conv_weight.shape[1]
    (_, heads, value_dim, key_dim), dtype = state.shape, state.dtype

    history = torch.cat([call.conv_states[slots].to(dtype), call.qkv[rows].mT.to(dtype)], 2)
    sums = (history.unfold(2, taps, 1) * call.conv_weight[:, None]).sum(3).mT
    mixed = functional.silu(sums if call.conv_bias is None else sums + call.conv_bias)
    q, k = mixed[..., : -heads * value_dim].unflatten(2, (2, call.key_heads, key_dim)).unbind(2)
    v = mixed[..., -heads * value_dim :].unflatten(2, (heads, value_dim))

    g = log_decay(call.a[rows].to(dtype), call.a_log, call.dt_bias)
    beta = call.max_beta * call.b[rows].to(dtype).sigmoid()
    found = advance(q, k, v, g, beta, state, call.scale, l2norm=True)
    out[rows] = gated_norm(found, call.z[rows], call.norm_weight, call.eps, call.gate).to(out.dtype)
    call.states[slots] = state
    call.conv_states[slots] = history[..., 1 - taps :].to(call.conv_states.dtype)
    return [out]
