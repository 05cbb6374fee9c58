"""The two training calls of FlashAttention 2."""

from typing import Any

import torch

from fusewright import attention
from fusewright.attention.call import check_tensors
from fusewright.attention.masks.ranges import OPEN, Window
from fusewright.runtime import checks

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def _refuse(dropout_p: float, **tensors: object) -> None:
    checks.option("dropout_p", dropout_p, (0.0,))
    for name, given in tensors.items():
        if given is not None:
            raise ValueError(f"{name} is given; accepted: None, since it is not supported")


def _window(window_size: tuple[int, int]) -> Window:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; accepted: (left, right)")
    left, right = window_size
    checks.integer("window_size[0]", left, -1)
    checks.integer("window_size[1]", right, -1)
    return None if left < 0 else left, None if right < 0 else right


def _results(out: torch.Tensor, lse: torch.Tensor, return_attn_probs: bool) -> Any:
    return (out, lse.masked_fill(lse == -torch.inf, torch.inf), out.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over q [B, Sq, H, D], k [B, Sk, KV heads, D] and v [B, Sk, KV heads, Dv]. Dropout and ALiBi raise.

    `window_size` is how many keys a query sees before and after its own, with -1 for no limit.

    Returns:
        out [B, Sq, H, Dv]. With `return_attn_probs`, also the LSE [B, H, Sq] and an empty tensor, as FlashAttention
        gives without dropout. As there, a query that sees no key has an LSE of +inf.
    """
    _refuse(dropout_p, alibi_slopes=alibi_slopes)
    check_tensors(q, k, v)
    mask, window = None, _window(window_size)
    if window != OPEN:
        mask = attention.masks.band(k.shape[1], window, causal=causal, seqlen_q=q.shape[1], device=q.device)
    out, lse = attention.attention(
        q, k, v, mask, causal=causal, sm_scale=softmax_scale, return_lse=True, deterministic=deterministic,
        soft_cap=softcap or None,
    )  # fmt: skip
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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
) -> Any:
    """As `flash_attn_func`, for sequences end to end: q is [tokens, H, D], and the LSE [H, tokens].

    The offsets are [sequences + 1], and the two maxima are unused. Each call prepares its mask anew; layers can share
    one from `IntervalMask.from_cu_seqlens`. A NaN in one sequence can spoil its neighbours.
    """
    _refuse(dropout_p, alibi_slopes=alibi_slopes, block_table=block_table)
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
    out, lse = attention.attention(
        q[None], k[None], v[None], mask, sm_scale=softmax_scale, return_lse=True, deterministic=deterministic,
        soft_cap=softcap or None,
    )  # fmt: skip
    return _results(out.squeeze(0), lse.squeeze(0), return_attn_probs)
