"""GQA decode on a CPU, by SDPA's kernel on each request's live keys.

The query heads of one KV head go in as that head's rows, so the cache is read once and not once for each of them.
Neighbours of one length share a call. Others do not, since SDPA would read their padding, and NaN there would spread.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.attention import kv_cache
from fusewright.attention.decode import reference
from fusewright.attention.decode.api import Decode
from fusewright.runtime import internals


def unsupported(call: Decode) -> str | None:
    if not call.q.numel() or call.soft_cap or call.k_scale is not None or call.v_scale is not None:
        return "it is empty, or has a soft cap or scales"
    if any(each.stride(3) != 1 for each in (call.k_cache, call.v_cache)):
        return "the cache's heads are not contiguous"
    return None if internals.cpu_attention() else "PyTorch's kernel is missing"


def _in_place(cache: Tensor, page: int, pages: int, first: int, count: int) -> Tensor:
    """[pages, KV heads, count, D]. Only keys that pass the end of a ring are copied."""
    (_, size, heads, dim), (page_stride, row_stride, head_stride, _) = cache.shape, cache.stride()
    if first + count > size:
        parts = (first, size - first), (0, first + count - size)
        return torch.cat([_in_place(cache, page, pages, *part) for part in parts], 2)
    start = cache.storage_offset() + page * page_stride + first * row_stride
    return cache.as_strided((pages, heads, count, dim), (page_stride, head_stride, row_stride, 1), start)


def _keys_and_values(call: Decode, request: int, requests: int, first: int, count: int) -> list[Tensor]:
    """`first` is the place of the first key among a request's tokens."""
    caches, table, size = (call.k_cache, call.v_cache), call.page_table, call.k_cache.shape[1]
    if table is None or (requests == 1 and table.shape[1] == 1):
        page = request if table is None else int(table[request, 0])
        return [_in_place(cache, page, requests, first, count) for cache in caches]
    columns = torch.arange(first // size, (first + count - 1) // size + 1, device="cpu") % table.shape[1]
    pages, live = table[request : request + requests, columns], slice(first % size, first % size + count)
    return [kv_cache.as_stored(each)[pages].view(each.dtype).flatten(1, 2)[:, live].transpose(1, 2) for each in caches]


def build(call: Decode) -> Callable[[Decode], Sequence[Tensor]]:
    kernel: Any = internals.cpu_attention()
    (requests, queries, heads, dim), kv_heads = call.q.shape, call.k_cache.shape[2]
    group, reach, capacity, is_fp8 = heads // kv_heads, call.reach, call.capacity, call.k_cache.dtype != call.q.dtype

    def attend(call: Decode, q: Tensor, request: int, length: int) -> tuple[Tensor, Tensor]:
        if not (count := min(length, reach)):
            return torch.zeros_like(q), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
        first = 0 if queries == 1 and count == capacity else (length - count) % capacity  # one query takes any order
        k, v = _keys_and_values(call, request, len(q), first, count)
        k, v, mask = *((k.to(q.dtype), v.to(q.dtype)) if is_fp8 else (k, v)), None
        if queries > 1:
            seen = q.new_ones(queries, count, dtype=torch.bool).tril(count - queries + call.lookahead)
            seen = seen.triu(count - queries - call.window + 1)
            mask = q.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf).repeat(group, 1)
        return kernel(q, k, v, attn_mask=mask, scale=call.sm_scale)

    def run(call: Decode) -> Sequence[Tensor]:
        lengths, parts, start = call.lengths.tolist(), [], 0
        if queries > 1 and any(0 < length < queries for length in lengths):
            return reference.results(call)
        q = (call.q if queries == 1 else call.q.transpose(1, 2)).contiguous().view(requests, kv_heads, -1, dim)
        for length, alike in itertools.groupby(lengths):
            end = start + len([*alike])
            parts.append(attend(call, q if end - start == requests else q[start:end], start, length))
            start = end
        out, lse = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        if not lse.all():  # the kernel may take a few scores that are all NaN for hidden ones, and give an LSE of 0
            return reference.results(call)
        if queries > 1:
            out = out.reshape(requests, heads, queries, dim).transpose(1, 2)
        out, lse = out.contiguous().resize_(call.q.shape), lse.contiguous().resize_(requests, heads, queries)
        if call.sinks is not None:
            lse, before = torch.logaddexp(lse, call.sinks.float()[:, None]), lse
            out.mul_((before - lse.masked_fill(lse == -torch.inf, 0)).exp_().mT[..., None])
        if call.out is None:
            return out, lse
        call.out.copy_(out)
        return (lse,)

    return run
