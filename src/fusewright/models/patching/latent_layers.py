"""Finds transformers' MLA layers, and makes them decode in absorbed form."""

from typing import Any

import torch

from fusewright.models import structure
from fusewright.models.architectures._latent_rope import ROPE_STYLES
from fusewright.models.latent import layers, scales
from fusewright.models.patching import edits
from fusewright.models.patching.kind import Site

PARTS = {
    "q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"
}  # fmt: skip


def rope_style(layer: Any) -> str:
    """It also gives the order of the cached key's columns, which is that of the layer's own forward."""
    fixed = ROPE_STYLES[str(structure.stock_name(layer))]
    return fixed or ("interleaved_to_halves" if layer.config.rope_interleave else "halves")


def _why_not_absorb(layer: Any) -> str | None:
    if extras := sorted({name for name, _ in layer.named_children()} - PARTS):
        return f"it also has {', '.join(extras)}"
    if structure.stock_name(layer) not in ROPE_STYLES:
        return f"{type(layer).__name__} is none of the layers whose forward is known: {', '.join(ROPE_STYLES)}"
    return layers.unsupported_sizes(layer) or layers.unsupported_parts(layer)


def _parent(site: Site) -> torch.nn.Module | None:
    return site.ancestors[0] if site.ancestors else None


def unsupported(site: Site) -> str | None:
    if reason := _why_not_absorb(site.module) or edits.why_not_wrap(site.module):
        return reason
    if str(getattr(site.module.config, "_attn_implementation", None)).endswith("flex_attention"):
        return "padding cannot be read from FlexAttention's masks; set sdpa first"
    try:
        layers.empty_cache(site.module, 0, 0, site.options["mla_cache"], torch.bfloat16, "meta")
    except ValueError as error:
        return f"its widths do not fit the cache's format: {error}"
    return scales.unsupported(_parent(site)) if site.options["mla_cache"] == "fp8" else None


def apply(site: Site) -> None:
    from fusewright.models.patching import absorbed

    edits.assign(site.module, absorbed.STATE, absorbed.State(site.module, _parent(site), site.options["mla_cache"]))
    edits.wrap(site.module, "forward", absorbed.forward)
