"""The MLA decode call of AMD's AITER."""

import torch

from fusewright import mla
from fusewright.mla.call import MOST_SPLITS
from fusewright.runtime import checks

__all__ = ["mla_decode_fwd"]


def _cache(
    kv_buffer: torch.Tensor, page_size: int, kv_scale: torch.Tensor | float | None, latent_dim: int
) -> mla.LatentCache:
    checks.integer("page_size", page_size, 1)
    checks.dtype("kv_buffer", kv_buffer, (*checks.HALF_DTYPES, torch.float8_e4m3fn))
    checks.shape("kv_buffer", kv_buffer, "pages", "page_size", 1, "width")
    if kv_buffer.shape[1] != page_size:
        raise ValueError(f"page_size is {page_size}; accepted: that of kv_buffer, which is {kv_buffer.shape[1]}")
    if kv_buffer.dtype == torch.float8_e4m3fn:
        return mla.LatentCache(kv_buffer[:, :, 0], "fp8", kv_scale, latent_dim)
    return mla.LatentCache(kv_buffer[:, :, 0], "native", latent_dim=latent_dim)


def mla_decode_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    o: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor | None,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: object = None,
    work_meta_data: object = None,
    work_indptr: object = None,
    work_info_set: object = None,
    reduce_indptr: object = None,
    reduce_final_map: object = None,
    reduce_partial_map: object = None,
    q_scale: torch.Tensor | float | None = None,
    kv_scale: torch.Tensor | float | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: object = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Decodes ragged requests from a paged cache into `o`. AITER's scheduling metadata is accepted and unused.

    Args:
        q: [T, H, width] in bf16, fp16 or float8_e4m3fn. Request b has tokens [qo_indptr[b], qo_indptr[b + 1]).
        kv_buffer: [pages, page_size, 1, width] in the same choice of dtypes.
        o: [T, H, latent_dim], bf16 or fp16.
        kv_indices: request b has the pages kv_indices[kv_indptr[b] : kv_indptr[b + 1]].
        kv_last_page_lens: [B], the tokens in each request's last page. Not read when `page_size` is 1.
        max_seqlen_q: a hint for speed only.
        sm_scale: the default is width^-0.5.
        logit_cap: above 0, scaled scores become logit_cap × tanh(score / logit_cap).
        num_kv_splits: at most this many pieces for each request, on average. None or 0 sets no limit.
        q_scale, kv_scale: one fp32 number each, 1 by default. Each is read only if its tensor is FP8.

    Returns:
        (o, LSE [T, H] in fp32 if `return_lse`, else None). AITER's first result is its buffer of partial outputs.
    """
    checks.tensors(q=q, kv_buffer=kv_buffer, o=o, kv_indices=kv_indices)
    checks.shape("q", q, "query tokens", "heads", "width")
    checks.shape("o", o, q.shape[0], q.shape[1], "latent_dim")
    checks.dtype("o", o, checks.HALF_DTYPES)
    checks.same_device(q=q, o=o)
    cache = _cache(kv_buffer, page_size, kv_scale, o.shape[2])
    checks.option("nhead_kv", nhead_kv, (1,))
    checks.option("return_logits", return_logits, (False,))
    checks.option("cp_world_size", cp_world_size, (1,))
    checks.option("cp_rank", cp_rank, (0,))
    checks.number("logit_cap", logit_cap)
    if num_kv_splits is not None:
        checks.integer("num_kv_splits", num_kv_splits, 0)
    if page_size > 1:
        checks.tensors(kv_last_page_lens=kv_last_page_lens)

    out, lse = mla.decode_ragged(
        q,
        cache,
        qo_indptr,
        kv_indptr,
        sm_scale=cache.width**-0.5 if sm_scale is None else sm_scale,
        max_seqlen_q=max_seqlen_q,
        kv_indices=kv_indices,
        last_page_lengths=kv_last_page_lens if page_size > 1 else None,
        causal=causal,
        q_scale=q_scale if q.dtype == torch.float8_e4m3fn else None,
        soft_cap=None if logit_cap <= 0 else logit_cap,
        return_lse=True,
        num_splits=min(num_kv_splits, MOST_SPLITS) if num_kv_splits else None,
    )
    return o.copy_(out), lse if return_lse else None
