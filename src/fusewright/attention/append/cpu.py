"""The append of a decode step on a CPU, where the time goes in the number of PyTorch's calls.

q and k are normalised and rotated as one tensor, and the indices are read on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.attention.append.api import Append

MAX_TOKENS = 16  # each has copies of its own


def unsupported(call: Append) -> str | None:
    if not 0 < len(call.q) <= MAX_TOKENS:
        return f"it does not have 1 to {MAX_TOKENS} tokens"
    if call.k_cache is None or call.k_cache.dtype != call.q.dtype or call.return_kv:
        return "it does not just write to a cache of q's dtype"
    if call.norm_v or call.q_scales is not None or (call.q_weight is None) != (call.k_weight is None):
        return "q and k are not treated alike, or v has a norm"
    return None


def _rotate(heads: Tensor, cos_sin: Tensor, style: str) -> None:
    """In place, for fp32 [T, heads, D], and [T, 1, width] or [width]."""
    cos, sin = cos_sin.chunk(2, -1)
    part = heads if cos_sin.shape[-1] == heads.shape[2] else heads[..., : cos_sin.shape[-1]]
    first, second = part.chunk(2, 2) if style == "halves" else (part[..., ::2], part[..., 1::2])
    carried = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    torch.addcmul(carried, second, cos, out=second)


def build(call: Any) -> Callable[[Any], Sequence[Tensor]]:
    (tokens, count, dim), dtype, page_size = call.q.shape, call.q.dtype, max(call.k_cache.shape[1], 1)
    counts = [count, call.k.shape[1]]

    def run(call: Any) -> Sequence[Tensor]:
        heads = torch.cat([call.q, call.k], 1).float()
        positions = None if call.positions is None else call.positions.tolist()
        if call.q_weight is not None:
            heads.mul_(heads.square().sum(2, keepdim=True).div_(dim).add_(call.eps).rsqrt_())
            for part, weight in zip(heads.split_with_sizes(counts, 1), (call.q_weight, call.k_weight), strict=True):
                part.mul_(weight.float() + call.weight_offset if call.weight_offset else weight)
        if call.cos_sin is not None and positions is not None:
            rows = call.cos_sin[positions[0]] if tokens == 1 else call.cos_sin[call.positions][:, None]
            _rotate(heads, rows, call.style)
        q, k = heads.split_with_sizes(counts, 1)
        for token, slot in enumerate(call.slots.tolist()):
            if slot >= 0:
                place = slot // page_size, (positions[token] if call.ring and positions else slot) % page_size
                call.k_cache[place], call.v_cache[place] = k[token], call.v[token]
        q = q.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return q, q.new_empty(0), q.new_empty(0)

    return run
