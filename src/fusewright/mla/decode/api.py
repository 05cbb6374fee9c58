"""MLA decode: attention in DeepSeek's absorbed form, where all heads share one cached row per token."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.device.split_kv_config import Batch
from fusewright.formats import fp8
from fusewright.mla.cache import LatentCache
from fusewright.mla.decode import reference
from fusewright.runtime import checks
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output
from fusewright.runtime.sizes import ceil_div

QUERY_DTYPES = (*checks.HALF_DTYPES, *fp8.DTYPES)
MAX_TOKENS = 2**30  # that one request, or one ragged batch, can address
MAX_QUERY_ROWS = 2**30  # query tokens times heads, over the batch
MAX_SPLITS = 256
MAX_LATENT, MAX_ROPE = 1024, 256


class Decode(NamedTuple):
    """One call, batched or ragged."""

    q: Tensor
    data: Tensor
    rope: Tensor | None
    scale: Tensor | None
    q_scale: Tensor | None
    table: Tensor | None  # page_table, or kv_indices
    lengths: Tensor  # lengths, or kv_indptr
    starts: Tensor | None
    qo_indptr: Tensor | None  # given if and only if the call is ragged
    last_page_lengths: Tensor | None
    format: str
    latent_dim: int
    sm_scale: float
    soft_cap: float  # 0 for none
    causal: bool
    return_lse: bool
    batch_invariant: bool
    num_splits: int  # 0 leaves it to the cost model
    max_seqlen_q: int  # 0 for no hint

    @property
    def cache(self) -> LatentCache:
        return LatentCache(self.data, self.format, self.scale, self.latent_dim, rope=self.rope)

    @property
    def ragged(self) -> bool:
        return self.qo_indptr is not None

    @property
    def requests(self) -> int:
        return self.lengths.shape[0] - self.ragged

    @property
    def page_size(self) -> int:
        return self.data.shape[1] if self.table is not None and self.data.dim() == 3 else 1

    @property
    def capacity(self) -> int:
        """How many tokens a request can address."""
        if self.table is None:
            return self.data.shape[-2]
        return self.table.shape[-1] * self.page_size if self.data.shape[0] else 0

    @property
    def out_dtype(self) -> torch.dtype:
        return self.q.dtype if self.q.dtype in checks.HALF_DTYPES else torch.bfloat16

    @property
    def is_mixed(self) -> bool:
        """Whether the queries and the keys are of different 16-bit types."""
        return self.out_dtype != {"native": self.data.dtype, "fp8": self.out_dtype}.get(self.format, torch.bfloat16)

    @property
    def batch(self) -> Batch:
        q, requests = self.q, self.requests
        tokens = (self.max_seqlen_q or ceil_div(len(q), max(1, requests))) if self.ragged else q.shape[1]
        options = self.ragged, self.batch_invariant, self.num_splits
        return Batch(requests, self.capacity, tokens * q.shape[-2], self.latent_dim, *options)


def _index_names(call: Decode) -> dict[str, Tensor]:
    table, lengths = ("kv_indices", "kv_indptr") if call.ragged else ("page_table", "lengths")
    named = {table: call.table, lengths: call.lengths, "starts": call.starts}
    named |= {"qo_indptr": call.qo_indptr, "last_page_lengths": call.last_page_lengths}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def _check_batched(call: Decode, cache: LatentCache) -> None:
    checks.shape("q", call.q, "batch", "query tokens", "heads", cache.width)
    batch = call.q.shape[0]
    if len(cache.shape) != 3 or (call.table is None and cache.shape[0] < batch):
        accepted = "pages, page_size" if call.table is not None else f"{batch} or more, tokens"
        raise ValueError(f"cache has shape {list(cache.shape)}; accepted: [{accepted}, {cache.width}]")
    checks.shape("lengths", call.lengths, batch)
    if call.starts is not None:
        checks.shape("starts", call.starts, batch)
    if call.table is not None:
        checks.shape("page_table", call.table, batch, "pages of a request")


def _check_ragged(call: Decode, qo_indptr: Tensor, cache: LatentCache) -> None:
    checks.shape("q", call.q, "query tokens", "heads", cache.width)
    if qo_indptr.dim() != 1 or qo_indptr.shape[0] == 0:
        raise ValueError(f"qo_indptr has shape {list(qo_indptr.shape)}; accepted: [requests + 1]")
    checks.shape("kv_indptr", call.lengths, qo_indptr.shape[0])
    if call.table is not None:
        checks.shape("kv_indices", call.table, "entries")
    paged = len(cache.shape) == 3 and call.table is not None
    if not (len(cache.shape) == 2 or paged and (cache.shape[1] == 1 or call.last_page_lengths is not None)):
        raise ValueError(
            f"cache has shape {list(cache.shape)}; accepted: [tokens, {cache.width}], "
            f"or [pages, page_size, {cache.width}] with kv_indices and last_page_lengths"
        )
    if call.last_page_lengths is not None:
        checks.shape("last_page_lengths", call.last_page_lengths, call.requests)


def outputs(call: Decode) -> list[Output]:
    cache, indices = call.cache, _index_names(call)
    checks.same_device(q=call.q, cache=call.data, q_scale=call.q_scale, **indices)
    checks.dtype("q", call.q, QUERY_DTYPES)
    for name, tensor in indices.items():
        checks.dtype(name, tensor, checks.INDEX_DTYPES)
    if call.qo_indptr is None:
        _check_batched(call, cache)
    else:
        _check_ragged(call, call.qo_indptr, cache)
    if call.q_scale is not None:
        checks.dtype("q_scale", call.q_scale, (torch.float32,))
        checks.option("the number of elements in q_scale", call.q_scale.numel(), (1,))

    checks.integer("the cache's page size", call.page_size, 1)
    checks.integer("the cache's latent_dim", cache.latent_dim, 1, MAX_LATENT)
    checks.integer("the cache's RoPE width", cache.rope_dim, 0, MAX_ROPE)
    checks.integer("the number of tokens that a request can address", call.capacity, 0, MAX_TOKENS)
    checks.integer("the number of query tokens times heads", math.prod(call.q.shape[:-1]), 0, MAX_QUERY_ROWS)
    # Kernels take both in fp32, and multiply them by small constants.
    if not abs(call.sm_scale) <= 1e30:
        raise ValueError(f"sm_scale is {call.sm_scale}; accepted: -1e30 to 1e30")
    if call.soft_cap != 0 and not 1e-30 <= call.soft_cap <= 1e30:
        raise ValueError(f"soft_cap is {call.soft_cap}; accepted: 1e-30 to 1e30, or None or 0 for no cap")
    rows = call.q.shape[:-1]
    out = Output((*rows, call.latent_dim), call.out_dtype)
    return [out, Output(rows, torch.float32)] if call.return_lse else [out]


def _check_indptr(name: str, indptr: Tensor, most: int) -> None:
    checks.within(name, indptr, 0, most)
    if (indptr.diff() < 0).any():
        raise ValueError(f"{name} decreases; accepted: offsets in ascending order")


def check_indices(call: Decode) -> None:
    """Reads the indices, which synchronises. Table entries that no request uses may hold anything."""
    page_size, table = call.page_size, call.table
    if call.qo_indptr is None:
        checks.within("lengths", call.lengths, 0, call.capacity)
        starts = torch.zeros_like(call.lengths) if call.starts is None else call.starts
        if ((starts < 0) | (starts > call.lengths)).any():
            raise ValueError("starts holds a value outside its request; accepted: 0 to the request's length")
        if table is not None:
            first_tokens = torch.arange(table.shape[1], device=table.device) * page_size
            used = first_tokens.maximum(starts[:, None]) < (first_tokens + page_size).minimum(call.lengths[:, None])
            checks.within("page_table", table[used], 0, len(call.data) - 1)
        return

    checks.within("the first entry of qo_indptr", call.qo_indptr[:1], 0, 0)
    _check_indptr("qo_indptr", call.qo_indptr, len(call.q))
    _check_indptr("kv_indptr", call.lengths, call.capacity // page_size)
    if call.last_page_lengths is not None:
        checks.within("last_page_lengths", call.last_page_lengths, 0, page_size)
    if table is not None:
        checks.within("kv_indices", table[call.lengths[0] : call.lengths[-1]], 0, len(call.data) - 1)


_decode = Operator(
    "mla_decode", Decode, outputs, reference.decode,
    package=__package__, label="mla.decode", results=None, check_indices=check_indices,
)  # fmt: skip


def _checked_scales(
    cache: LatentCache, sm_scale: float, q_scale: float | Tensor | None, soft_cap: float | None, num_splits: int | None
) -> tuple[float, Tensor | None]:
    """Checks the options' types on every call, since a plan's key cannot tell True from 1. Folds a float `q_scale`."""
    if type(cache) is not LatentCache:
        checks.instance("cache", cache, LatentCache, "an mla.LatentCache")
    if type(sm_scale) is not float:
        checks.number("sm_scale", sm_scale)
    if q_scale is not None and not isinstance(q_scale, Tensor):
        checks.number("q_scale", q_scale)
        if not -math.inf < q_scale < math.inf:
            raise ValueError(f"q_scale is {q_scale}; accepted: a finite number")
        sm_scale, q_scale = sm_scale * q_scale, None
    if soft_cap is not None:
        checks.number("soft_cap", soft_cap)
    if num_splits is not None:
        checks.integer("num_splits", num_splits, 1, MAX_SPLITS)
    return sm_scale, q_scale


def decode(
    q: Tensor,
    cache: LatentCache,
    lengths: Tensor,
    *,
    sm_scale: float,
    page_table: Tensor | None = None,
    starts: Tensor | None = None,
    causal: bool = True,
    q_scale: float | Tensor | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    num_splits: int | None = None,
) -> Any:
    """Attends from each request's newest tokens to its cached rows. Keys are whole rows; values, their latent part.

    Args:
        q: [B, Sq, H, width] in bf16, fp16, float8_e4m3fn or float8_e4m3fnuz.
        cache: [pages, page_size, width]. With no `page_table`, page b is request b's.
        lengths: [B], where each request's tokens end. They include the Sq new ones.
        sm_scale: multiplies the scores. Models differ, so there is no default.
        page_table: the block table, [B, most pages of a request]. Entries past a request's end are never read.
        starts: [B], where each request's tokens begin, for left padding.
        causal: the last query sees the last key, and each earlier query one key fewer.
        q_scale: a float or a one-element fp32 tensor; the query is q × q_scale.
        soft_cap: scaled scores become soft_cap × tanh(score / soft_cap).
        return_lse: also return the log of each softmax's denominator.
        batch_invariant: give each request the same bits whatever else is in the batch.
        num_splits: cut each request into at most this many KV splits, instead of balancing the batch.

    Returns:
        out [B, Sq, H, latent_dim] in q's dtype (bf16 for an FP8 q), and on request LSE [B, Sq, H] in fp32.
        A query that sees no key gives 0 and −inf. A length, start or page outside its tensor raises on the CPU, and
        gives NaN for that request on a GPU (FUSEWRIGHT_CHECK=1 raises there too).
    """
    if starts is not None or not (page_table is None or isinstance(page_table, Tensor)):
        checks.optional_tensors(page_table=page_table, starts=starts)
    sm_scale, q_scale = _checked_scales(cache, sm_scale, q_scale, soft_cap, num_splits)
    call = Decode(  # keywords would double the time that this takes
        q, cache.data, cache.rope, cache.scale, q_scale, page_table, lengths, starts, None, None,
        cache.format, cache.latent_dim, sm_scale, soft_cap or 0.0,
        bool(causal), bool(return_lse), bool(batch_invariant), num_splits or 0, 0,
    )  # fmt: skip
    return tuple(_decode(call)) if return_lse else _decode(call)[0]


def decode_ragged(
    q: Tensor,
    cache: LatentCache,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    *,
    sm_scale: float,
    max_seqlen_q: int | None = None,
    kv_indices: Tensor | None = None,
    last_page_lengths: Tensor | None = None,
    causal: bool = True,
    q_scale: float | Tensor | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    num_splits: int | None = None,
) -> Any:
    """`decode` for requests that lie end to end, each with its own number of query tokens.

    Args:
        q: [T, H, width]. Request b has tokens [qo_indptr[b], qo_indptr[b + 1]); later tokens see no key.
        cache: [tokens, width]. Request b has rows [kv_indptr[b], kv_indptr[b + 1]).
        qo_indptr: [B + 1], ascending from 0.
        kv_indptr: [B + 1].
        max_seqlen_q: the most query tokens of a request. A hint for speed only; the default is T / B.
        kv_indices: if given, `kv_indptr` points into this list of cache rows. For a cache
            [pages, page_size, width] it lists pages.
        last_page_lengths: [B], the tokens in each request's last page, for pages of more than one token.
        num_splits: use at most this many KV splits for each request, on average.

    Returns:
        out [T, H, latent_dim], and on request LSE [T, H]. The other arguments are those of `decode`.
    """
    checks.tensors(q=q, qo_indptr=qo_indptr, kv_indptr=kv_indptr)
    checks.optional_tensors(kv_indices=kv_indices, last_page_lengths=last_page_lengths)
    sm_scale, q_scale = _checked_scales(cache, sm_scale, q_scale, soft_cap, num_splits)
    if max_seqlen_q is not None:
        checks.integer("max_seqlen_q", max_seqlen_q, 0)
    call = Decode(
        q=q, q_scale=q_scale, sm_scale=sm_scale, soft_cap=soft_cap or 0.0, causal=bool(causal),
        data=cache.data, rope=cache.rope, scale=cache.scale, format=cache.format, latent_dim=cache.latent_dim,
        table=kv_indices, lengths=kv_indptr, starts=None, qo_indptr=qo_indptr, last_page_lengths=last_page_lengths,
        return_lse=bool(return_lse), batch_invariant=False, num_splits=num_splits or 0, max_seqlen_q=max_seqlen_q or 0,
    )  # fmt: skip
    return tuple(_decode(call)) if return_lse else _decode(call)[0]
