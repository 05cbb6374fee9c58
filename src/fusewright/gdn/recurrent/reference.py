"""The gated delta rule on a pool of states in plain PyTorch: the specification, and the CPU path."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.gdn.chunk import reference as chunk

if TYPE_CHECKING:
    from fusewright.gdn.recurrent.api import Recurrent


def wide(x: Tensor) -> Tensor:
    """In fp32, unless it is in fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def advance(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, scale: float, l2norm: bool
) -> Tensor:
    """Overwrites `state` [B, HV, V, K], and gives the output in its dtype."""
    q, k, v, g, beta = (each.to(state.dtype) for each in (q, k, v, g, beta))
    if l2norm:
        q, k = chunk.l2norm(q), chunk.l2norm(k)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None, :] for x in (q * scale, k))
    out = state.new_empty(v.shape)
    for t in range(v.shape[1]):
        state *= g[:, t, :, None, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - (state * k[:, t]).sum(-1))
        state.addcmul_(update[..., None], k[:, t])
        out[:, t] = (state * q[:, t]).sum(-1)
    return out


def live_rows(slots: Tensor | None, batch: int) -> tuple[Tensor | slice, Tensor | slice]:
    """The rows of the batch that are not padding, and their slots."""
    if slots is None:
        return slice(batch), slice(batch)
    rows = (slots >= 0).nonzero()[:, 0]
    return rows, slots[rows]


def recurrent(call: "Recurrent") -> list[Tensor]:
    rows, slots = live_rows(call.slots, len(call.v))
    state, out = call.states[slots], call.v.new_zeros(call.v.shape)
    q, k, v, g, beta = (each[rows] for each in (call.q, call.k, call.v, call.g, call.beta))
    out[rows] = advance(q, k, v, g, beta, state, call.scale, call.l2norm).to(out.dtype)
    call.states[slots] = state
    return [out]
