"""The append to a KV cache in plain PyTorch: the specification, and the CPU path."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.attention import kv_cache
from fusewright.formats import fp8
from fusewright.rope.rotate.reference import rotate

if TYPE_CHECKING:
    from fusewright.attention.append.api import Append


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _rotated(call: "Append", x: Tensor, weight: Tensor | None) -> Tensor:
    x = _wide(x)
    if weight is not None:
        x = _unit(x, call.eps) * (weight.to(x.dtype) + call.weight_offset)
    if call.cos_sin is not None and call.positions is not None:
        x = rotate(x, call.positions, call.cos_sin, style=call.style)
    return x


def _write(call: "Append", slots: Tensor, k: Tensor, v: Tensor) -> None:
    assert call.k_cache is not None and call.v_cache is not None
    page_size, kept = max(call.k_cache.shape[1], 1), (slots >= 0).nonzero()[:, 0]
    rows = call.positions if call.ring and call.positions is not None else slots
    places = slots[kept] // page_size, rows[kept] % page_size
    for cache, x, scale in (call.k_cache, k, call.k_scale), (call.v_cache, v, call.v_scale):
        if cache.dtype == kv_cache.FP8:
            x = fp8.encode(x, x.new_ones((), dtype=torch.float32) if scale is None else scale.reshape(-1, 1))
        kv_cache.as_stored(cache)[places] = kv_cache.as_stored(x)[kept]


def append(call: "Append") -> list[Tensor]:
    """It computes in fp32, or in fp64 for an fp64 q."""
    dtype, new_k, new_v = call.q.dtype, call.q.new_empty(0), call.q.new_empty(0)
    q = _rotated(call, call.q, call.q_weight)
    if call.q_scales is not None:
        q = q * call.q_scales[call.positions][:, None, None]
    if call.k is not None and call.v is not None:
        k = _rotated(call, call.k, call.k_weight).to(dtype, memory_format=torch.contiguous_format, copy=True)
        v = _unit(_wide(call.v), call.eps).to(dtype).contiguous() if call.norm_v else call.v
        if call.slots is not None:
            _write(call, call.slots, k, v)
        if call.return_kv:
            new_k, new_v = k, v if call.norm_v else new_v
    return [q.to(dtype, memory_format=torch.contiguous_format, copy=True), new_k, new_v]
