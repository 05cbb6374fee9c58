"""FlashAttention 2's two training calls, and its call for decoding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from fusewright import attention
from fusewright.attention.decode.api import DECODE, UNLIMITED, Decode, outputs
from fusewright.attention.flash.api import check_tensors
from fusewright.attention.flash.config import MAX_DIM
from fusewright.attention.masks.ranges import OPEN, Window
from fusewright.runtime import checks

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

WindowSize = Sequence[int | torch.Tensor] | torch.Tensor


def _window(window_size: WindowSize) -> Window:
    """A tensor on a GPU is waited for, as in FlashAttention."""
    if isinstance(window_size, torch.Tensor):
        window_size = window_size.tolist()
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; accepted: (left, right)")
    sides: list[Any] = [side.tolist() if isinstance(side, torch.Tensor) else side for side in window_size]
    left, right = sides
    checks.integer("window_size[0]", left, -1)
    checks.integer("window_size[1]", right, -1)
    return None if left < 0 else left, None if right < 0 else right


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: attention.IntervalMask | None, scale: float | None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """Head dims are padded with zeros to multiples of 8."""
    check_tensors(q, k, v)
    scale, value_dim = max(q.shape[3], 1) ** -0.5 if scale is None else scale, v.shape[3]
    for name, tensor in ("q", q), ("v", v):
        checks.integer(f"{name}'s head dim", tensor.shape[3], 1, MAX_DIM)
    q, k, v = (pad(tensor, (0, -tensor.shape[3] % 8)) if tensor.shape[3] % 8 else tensor for tensor in (q, k, v))
    out, lse = attention.attention(q, k, v, mask, sm_scale=scale, return_lse=True, **options)
    return out[..., :value_dim].contiguous() if value_dim % 8 else out, lse


def _results(out: torch.Tensor, lse: torch.Tensor, return_attn_probs: bool) -> Any:
    return (out, lse.masked_fill(lse == -torch.inf, torch.inf), out.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over q [B, Sq, H, D], k [B, Sk, KV heads, D] and v [B, Sk, KV heads, Dv]. Dropout and ALiBi raise.

    `window_size` is how many keys a query sees before and after its own, with -1 for no limit. It may be a
    tensor. Head dims are any number up to 256.

    Returns:
        out [B, Sq, H, Dv]. With `return_attn_probs`, also the LSE [B, H, Sq] and an empty tensor, as FlashAttention
        gives without dropout. As there, a query that sees no key has an LSE of +inf.
    """
    checks.option("dropout_p", dropout_p, (0.0,))
    checks.unsupported(alibi_slopes=alibi_slopes)
    check_tensors(q, k, v)
    mask, window = None, _window(window_size)
    if window != OPEN:
        mask = attention.masks.band(k.shape[1], window, causal=causal, seqlen_q=q.shape[1], device=q.device)
    out, lse = _attend(
        q, k, v, mask, softmax_scale, causal=causal, deterministic=deterministic, soft_cap=softcap or None
    )
    return _results(out, lse, return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
) -> Any:
    """As `flash_attn_func`, for sequences end to end: q is [tokens, H, D], and the LSE [H, tokens].

    The offsets are [sequences + 1], and the two maxima are unused. Each call prepares its mask anew; layers can share
    one from `IntervalMask.from_cu_seqlens`.
    """
    checks.option("dropout_p", dropout_p, (0.0,))
    checks.unsupported(alibi_slopes=alibi_slopes, block_table=block_table)
    checks.tensors(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    for name, tensor in ("q", q), ("k", k), ("v", v):
        checks.shape(name, tensor, "tokens", "heads", "head_dim")
    checks.shape("cu_seqlens_q", cu_seqlens_q, "sequences + 1")
    checks.shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0])
    checks.same_device(q=q, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    mask = attention.IntervalMask.from_cu_seqlens(
        cu_seqlens_q, q.shape[0], causal=causal, window=_window(window_size), cu_seqlens_k=cu_seqlens_k,
        seqlen_k=k.shape[0],
    )  # fmt: skip
    out, lse = _attend(
        q[None], k[None], v[None], mask, softmax_scale, deterministic=deterministic, soft_cap=softcap or None
    )
    return _results(out.squeeze(0), lse.squeeze(0), return_attn_probs)


def _angles(positions: torch.Tensor, cos: torch.Tensor | None, sin: torch.Tensor | None) -> dict[str, Any]:
    """`attention.append`'s arguments for a rotation, with only the rows that it needs, and -1 for a bad position."""
    if cos is None or sin is None:
        return {}
    positions = positions.flatten()
    rows = positions.clamp(0, len(cos) - 1)
    own = torch.where(rows == positions, torch.arange(len(rows), device=rows.device), -1)
    return dict(positions=own, cos_sin=torch.cat([cos[rows], sin[rows]], 1))


def _append(
    call: Decode, k: torch.Tensor, v: torch.Tensor, cos: torch.Tensor | None, sin: torch.Tensor | None, style: str,
    in_order: bool,
) -> Decode:  # fmt: skip
    """Writes k and v after each request's tokens, and gives the call to make. `in_order`: q's positions advance."""
    (requests, queries), (_, page_size, *head_shape) = call.q.shape[:2], call.k_cache.shape
    checks.shape("k", k, requests, "tokens", *head_shape)
    checks.shape("v", v, *k.shape)
    tokens, before, q = k.shape[1], call.lengths[:, None].long(), call.q.flatten(0, 1)
    checks.integer("the number of tokens in k", tokens, 0, call.capacity)
    if not torch.compiler.is_compiling() and (q.is_cpu or checks.indices_wanted()):
        checks.within("cache_seqlens", before, 0, call.capacity - tokens)
        if cos is not None:
            last = before + max(tokens, queries if in_order else 1) - 1
            checks.within("cache_seqlens plus the new tokens, as rows of rotary_cos,", last, 0, len(cos) - 1)
    if requests and tokens:
        positions = before + torch.arange(tokens, device=q.device)
        places = positions.clamp(0, call.capacity - 1)
        if call.page_table is None:
            pages = torch.arange(requests, device=q.device)[:, None]
        else:
            pages = call.page_table.gather(1, places // page_size).long()
        slots = torch.where(places == positions, pages * page_size + places % page_size, -1).flatten()
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        is_joint = tokens == queries and (in_order or tokens == 1)
        new_q = attention.append(
            q if is_joint else k[:, :0], k, v, call.k_cache, call.v_cache, slots, style=style,
            **_angles(positions, cos, sin),
        )  # fmt: skip
        q, cos = (new_q, None) if is_joint else (q, cos)
    if cos is not None and len(q):
        positions = before + torch.arange(queries, device=q.device) * int(in_order)
        q = attention.append(q, None, None, None, None, None, style=style, **_angles(positions, cos, sin))
    lengths = torch.where(call.lengths < 0, call.lengths, call.lengths + tokens)
    return call._replace(q=q.view(call.q.shape), lengths=lengths)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention from q [B, Sq, H, D] to caches [B or pages, tokens, KV heads, D]. Left padding and ALiBi raise.

    Any k and v [B, new tokens, KV heads, D] are first written after each request's `cache_seqlens` tokens. With them,
    `rotary_cos` and `rotary_sin` [positions, pairs] rotate k and q from that position on; without `causal` or a window,
    every query is at that position. Pages have any size, and `num_splits` is unused. There is no gradient.

    Returns:
        out [B, Sq, H, D], and with `return_softmax_lse` the LSE [B, H, Sq], which is +inf for a query that sees no key.
    """
    checks.unsupported(cache_leftpad=cache_leftpad, alibi_slopes=alibi_slopes)
    checks.tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    optional = dict(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_batch_idx=cache_batch_idx)
    checks.optional_tensors(**optional, block_table=block_table)
    checks.same_device(q=q, **optional, block_table=block_table)
    checks.shape("q", q, "batch", "queries", "heads", "head_dim")
    checks.shape("k_cache", k_cache, "pages", "tokens", "kv_heads", q.shape[3])
    checks.tensor("block_table", block_table, checks.INDEX_DTYPES, len(q), "pages")
    checks.tensor("cache_batch_idx", cache_batch_idx, checks.INDEX_DTYPES, len(q))
    checks.number("softcap", softcap)
    scale = max(q.shape[3], 1) ** -0.5 if softmax_scale is None else softmax_scale
    checks.number("softmax_scale", scale)
    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        checks.tensors(k=k, v=v)
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is None; accepted with k and v: the tokens that each request has cached")
    if rotary_cos is not None or rotary_sin is not None:
        checks.tensors(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        assert rotary_cos is not None and rotary_sin is not None
        checks.shape("rotary_cos", rotary_cos, "positions", "pairs")
        checks.shape("rotary_sin", rotary_sin, *rotary_cos.shape)
        checks.integer("the number of rows of rotary_cos", len(rotary_cos), 1)
        checks.integer("the number of columns of rotary_cos", rotary_cos.shape[1], 1, q.shape[3] // 2)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx is given; accepted with a block_table: None")
        block_table = cache_batch_idx[:, None]
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if not isinstance(cache_seqlens, torch.Tensor):
        checks.integer("cache_seqlens", cache_seqlens, 0, UNLIMITED)
        cache_seqlens = q.new_full((len(q),), cache_seqlens, dtype=torch.int32)
    checks.tensor("cache_seqlens", cache_seqlens, checks.INDEX_DTYPES, len(q))

    left, right = (UNLIMITED if side is None else min(int(side), UNLIMITED - 1) for side in _window(window_size))
    call = Decode(
        q, k_cache, v_cache, cache_seqlens, block_table, sinks=None, k_scale=None, v_scale=None, out=None,
        sm_scale=float(scale), soft_cap=float(softcap), window=min(left + 1, UNLIMITED),
        lookahead=0 if causal else right, ring=False,
    )  # fmt: skip
    if k is not None and v is not None:
        outputs(call)  # its checks, before anything is written
        style = "interleaved" if rotary_interleaved else "halves"
        call = _append(call, k, v, rotary_cos, rotary_sin, style, bool(causal) or min(left, right) < UNLIMITED)
    if not return_softmax_lse:
        return DECODE(call, 1)[0]
    out, lse = DECODE(call)
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)
