"""GQA decode in plain PyTorch: the specification."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.attention import kv_cache

if TYPE_CHECKING:
    from fusewright.attention.decode.api import Decode


def locate(call: "Decode") -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The page, row, position and liveness of each request's keys, from the first that it sees: [B, keys] each."""
    lengths, page_size = call.lengths.long()[:, None], max(call.k_cache.shape[1], 1)
    count = min(call.reach, call.capacity)
    if lengths.is_cpu and len(lengths):  # where reading them costs no wait
        count = min(count, int(lengths.max()))
    positions = (lengths - call.reach).clamp(min=0) + torch.arange(count, device=lengths.device)
    places = positions % max(call.capacity, 1)
    if call.page_table is None:
        pages = torch.arange(len(lengths), device=lengths.device)[:, None].expand_as(places)
    else:
        pages = call.page_table.long().gather(1, places // page_size)
    return pages, places % page_size, positions, positions < lengths


def visible(call: "Decode", positions: Tensor, live: Tensor) -> Tensor:
    """[B, Sq, keys]: which of the keys at these positions each query sees."""
    own = call.lengths[:, None] + torch.arange(-call.q.shape[1], 0, device=positions.device)
    ahead = positions[:, None] - own[:, :, None]
    return live[:, None] & (ahead > -call.window) & (ahead <= call.lookahead)


def _read(cache: Tensor, scale: Tensor | None, pages: Tensor, rows: Tensor, live: Tensor, like: Tensor) -> Tensor:
    values = kv_cache.as_stored(cache)[pages * live, rows].view(cache.dtype).to(like.dtype)
    return (values if scale is None else values * scale.reshape(-1, 1)).masked_fill(~live[:, :, None, None], 0)


def decode(call: "Decode") -> tuple[Tensor, Tensor]:
    """It computes in fp32, or in fp64 for an fp64 q."""
    pages, rows, positions, live = locate(call)
    q = call.q.to(torch.promote_types(call.q.dtype, torch.float32)).unflatten(2, (call.k_cache.shape[2], -1))
    keys = _read(call.k_cache, call.k_scale, pages, rows, live, q)
    values = _read(call.v_cache, call.v_scale, pages, rows, live, q)
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q, keys) * call.sm_scale
    if call.soft_cap:
        scores = call.soft_cap * torch.tanh(scores / call.soft_cap)
    scores = scores.masked_fill(~visible(call, positions, live)[:, None, None], -torch.inf)
    lse = scores.logsumexp(-1)
    if call.sinks is not None:
        lse = torch.logaddexp(lse, call.sinks.to(lse.dtype).reshape(*q.shape[2:4], 1))
    weights = torch.exp(scores - lse.masked_fill(lse == -torch.inf, 0)[..., None])
    out = torch.einsum("bhgqk,bkhd->bqhgd", weights, values).flatten(2, 3)
    return out.to(call.q.dtype).contiguous(), lse.flatten(1, 2).contiguous()


def results(call: "Decode") -> list[Tensor]:
    """The operator's results, which leave out an output that was given."""
    out, lse = decode(call)
    if call.out is None:
        return [out, lse]
    call.out.copy_(out)
    return [lse]
