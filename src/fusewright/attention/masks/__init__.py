"""Builders of interval masks."""

from fusewright.attention.masks.families import (
    band,
    causal,
    causal_blockwise,
    causal_document,
    document,
    full,
    global_sliding_window,
    prefix_lm_causal,
    prefix_lm_document,
    qk_sparse,
    random_eviction,
    shared_question,
    sliding_window,
)

__all__ = [
    "band",
    "causal",
    "causal_blockwise",
    "causal_document",
    "document",
    "full",
    "global_sliding_window",
    "prefix_lm_causal",
    "prefix_lm_document",
    "qk_sparse",
    "random_eviction",
    "shared_question",
    "sliding_window",
]
