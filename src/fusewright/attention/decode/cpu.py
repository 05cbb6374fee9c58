"""GQA decode on a CPU, by SDPA's kernel on each request's live keys where they lie.

The query heads of one KV head go in as that head's rows, so the cache is read once and not once for each of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.attention.decode.api import Decode, _reference
from fusewright.runtime import internals


def unsupported(call: Decode) -> str | None:
    if (call.page_table is not None and call.page_table.shape[1] != 1) or call.k_cache.dtype != call.q.dtype:
        return "a request has several pages, or the cache is in FP8"
    if call.q.shape[1] != 1 or not call.q.numel() or call.soft_cap:
        return "it does not have one query for each request, or has a soft cap"
    if call.q.dtype == torch.float32 or any(each.stride(3) != 1 for each in (call.k_cache, call.v_cache)):
        return "it is in fp32, or the cache's heads are not contiguous"
    return None if internals.cpu_attention() else "PyTorch's kernel is missing"


def _live(cache: Tensor, page: int, first: int, count: int) -> Tensor:
    """[1, KV heads, count, D]. Only keys that pass the end of a ring are copied."""
    (_, size, heads, dim), (page_stride, row_stride, head_stride, _) = cache.shape, cache.stride()
    if count == size:  # their order does not matter
        first = 0
    if first + count > size:
        return torch.cat([_live(cache, page, first, size - first), _live(cache, page, 0, first + count - size)], 2)
    start = cache.storage_offset() + page * page_stride + first * row_stride
    return cache.as_strided((1, heads, count, dim), (page_stride, head_stride, row_stride, 1), start)


def build(call: Decode) -> Callable[[Decode], Sequence[Tensor]]:
    attend: Any = internals.cpu_attention()
    (requests, _, heads, dim), (_, size, kv_heads, _), reach = call.q.shape, call.k_cache.shape, call.reach
    grouped = kv_heads, heads // kv_heads

    def one(call: Decode, q: Tensor, page: int, length: int) -> tuple[Tensor, Tensor]:
        if not (count := min(length, reach)):
            return torch.zeros_like(q), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
        place = page, (length - count) % size, count
        return attend(q, _live(call.k_cache, *place), _live(call.v_cache, *place), scale=call.sm_scale)

    def run(call: Decode) -> Sequence[Tensor]:
        q, lengths = call.q.contiguous().view(requests, *grouped, dim), call.lengths.tolist()
        pages = range(requests) if call.page_table is None else call.page_table[:, 0].tolist()
        if requests == 1:
            out, lse = one(call, q, pages[0], lengths[0])
        else:
            parts = [one(call, *each) for each in zip(q.split(1), pages, lengths, strict=True)]
            out, lse = map(torch.cat, zip(*parts, strict=True))
        if not lse.all():  # the kernel may take a few scores that are all NaN for hidden ones, and give an LSE of 0
            return _reference(call)
        out, lse = out.contiguous().resize_(call.q.shape), lse.contiguous().resize_(requests, heads, 1)
        if call.sinks is not None:
            lse, before = torch.logaddexp(lse, call.sinks.float()[:, None]), lse
            out.mul_((before - lse.masked_fill(lse == -torch.inf, 0)).exp_()[:, None])
        if call.out is None:
            return out, lse
        call.out.copy_(out)
        return (lse,)

    return run
