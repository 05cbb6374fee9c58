"""Attention's forward on a CPU, by SDPA's kernel. That is as fast in fp32 as in 16 bits, and then rounds only once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.attention.flash import reference
from fusewright.attention.flash.api import Attention, Call
from fusewright.attention.masks import reference as masks
from fusewright.runtime import checks, internals


def unsupported(call: Call) -> str | None:
    if not isinstance(call, Attention) or call.q.dtype not in checks.HALF_DTYPES:
        return "it is no forward pass in 16 bits"
    if call.soft_cap or call.q.shape[3] != call.v.shape[3] or not (call.q.numel() and call.k.numel()):
        return "it has a soft cap or two head dims, or is empty"
    return None if internals.cpu_attention() else "PyTorch's kernel is missing"


def _masked(call: Attention, attend: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows at a time, each over the range of keys that they see."""
    (_, heads, queries, _), keys = q.shape, k.shape[2]
    bounds = q.new_zeros((1, 1, keys, 4), dtype=torch.int32) if call.bounds is None else call.bounds
    mask_heads = 1 if bounds.shape[1] == 1 else heads
    out, lse = torch.zeros_like(q), q.new_full(q.shape[:3], -torch.inf)
    step = max(1, min(256, reference.MAX_SCORES // (len(bounds) * mask_heads * keys)))
    for first in range(0, queries, step):
        rows = slice(first, min(first + step, queries))
        visible = masks.visible(bounds, call.causal, queries, torch.arange(rows.start, rows.stop, device=q.device))
        if not len(columns := visible.flatten(0, 2).any(0).nonzero()):
            continue
        seen = slice(int(columns[0]), int(columns[-1]) + 1)
        visible = visible[..., seen].repeat_interleave(mask_heads // bounds.shape[1], 1)
        added = q.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        some_out, some_lse = attend(q[:, :, rows], k[:, :, seen], v[:, :, seen], attn_mask=added, scale=call.sm_scale)
        blind = ~visible.any(3)
        out[:, :, rows], lse[:, :, rows] = (
            some_out.masked_fill(blind[..., None], 0),
            some_lse.masked_fill(blind, -torch.inf),
        )
    return out, lse


def _forward(call: Attention) -> Sequence[Tensor]:
    attend: Any = internals.cpu_attention()
    q, k, v = (each.to(torch.float32, memory_format=torch.contiguous_format).transpose(1, 2) for each in call[:3])
    # The kernel would spread NaN from hidden keys, and it scales the scores after it has put −inf in those.
    if not (q.sum() + k.sum() + v.sum()).isfinite() or not call.sm_scale > 0:
        return reference.forward(call)
    if call.bounds is None and (not call.causal or q.shape[2] == k.shape[2]):
        out, lse = attend(q, k, v, is_causal=call.causal, scale=call.sm_scale)
    else:
        out, lse = _masked(call, attend, q, k, v)
    if call.sinks is not None:
        lse, before = torch.logaddexp(lse, call.sinks.float()[:, None]), lse
        out.mul_((before - lse.masked_fill(lse == -torch.inf, 0)).exp_()[..., None])
    return out.transpose(1, 2).to(call.q.dtype, memory_format=torch.contiguous_format), lse.contiguous()


def build(call: Attention) -> Callable[[Attention], Sequence[Tensor]]:
    return _forward
