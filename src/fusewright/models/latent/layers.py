"""The decode step of an MLA layer, and what it needs of the layer's parts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright import mla, moe
from fusewright.mla.absorb.api import absorb
from fusewright.models import structure
from fusewright.models.adapters.parts import is_adapted, split

FORMATS = ("native", "fp8", "fp8_block", "mxfp4")
MAX_LATENT, MAX_ROPE = 1024, 256  # of `mla.decode`


class Places(NamedTuple):
    """Where each new token goes, and what each request sees, as `mla`'s operators take them."""

    slots: Tensor
    lengths: Tensor
    starts: Tensor | None
    positions: Tensor  # rows of `cos_sin`
    cos_sin: Tensor
    page_table: Tensor | None = None


def is_latent(module: nn.Module) -> bool:
    return "kv_a_proj_with_mqa" in module._modules and "kv_b_proj" in module._modules


def unsupported_parts(layer: Any) -> str | None:
    """The step reads the weights of two parts and does not call them. Adapters and hooks may come at any time."""
    expansion, norm = layer.kv_b_proj, layer.kv_a_layernorm
    if type(expansion) is not nn.Linear:
        expansion = split(expansion)[0]
    is_dense = type(expansion) is nn.Linear and type(expansion.weight) is nn.Parameter
    is_ours = type(expansion).__module__.startswith("fusewright.") and not is_adapted(type(expansion))
    if not (is_dense or is_ours) or getattr(expansion, "bias", None) is not None:
        return "its kv_b_proj has an adapter, a bias or weights of another library, which cannot be absorbed"
    if not structure.is_plain_norm(norm):
        return f"its kv_a_layernorm is a {type(norm).__name__}"
    if any(map(structure.is_watched, {layer.kv_b_proj, expansion, norm})):
        return "its kv_b_proj or kv_a_layernorm has a hook"
    return None


def unsupported_sizes(layer: Any) -> str | None:
    if layer.kv_lora_rank > MAX_LATENT or not 0 < layer.qk_rope_head_dim <= MAX_ROPE:
        return f"mla.decode takes up to {MAX_LATENT} latent columns, and 2 to {MAX_ROPE} with RoPE"
    if layer.num_key_value_groups != 1:
        return "its config has fewer KV heads than heads"
    return None


def empty_cache(
    layer: Any, requests: int, capacity: int, format: str, dtype: torch.dtype, device: torch.device | str,
    scale: Tensor | None = None,
) -> mla.LatentCache:  # fmt: skip
    shape = requests, capacity, layer.kv_lora_rank + layer.qk_rope_head_dim
    return mla.LatentCache.empty(shape, format, scale, device=device, latent_dim=layer.kv_lora_rank, dtype=dtype)


def expansion_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """The dense weight of `kv_b_proj` as it is now. A packed one is dequantised, and gets any LoRA adapter.

    No copy is kept, since not every change to a weight can be detected: inference mode and `.data` bump no version.
    """
    projection, term = (layer.kv_b_proj, None) if type(layer.kv_b_proj) is nn.Linear else split(layer.kv_b_proj)
    if not isinstance(projection, moe.Linear):
        return projection.weight.to(dtype)
    rows = torch.arange(projection.out_features, device=projection.codes.device)
    if term is None:
        return moe.embedding(rows, projection.packed, dtype)
    weight = moe.embedding(rows, projection.packed, torch.float32)
    return weight.addmm_(term.b.float(), term.a.float(), alpha=term.scale).to(dtype)


def attend(
    layer: Any, q: Tensor, compressed: Tensor, expansion: Tensor, cache: mla.LatentCache, places: Places, style: str
) -> Tensor:
    """Caches equally many tokens of each request, and returns the input of `o_proj` for them.

    Args:
        q, compressed: [tokens, ...], the outputs of the query's projection and of `kv_a_proj_with_mqa`.
        expansion: the dense weight of `kv_b_proj`, in their dtype.
    """
    tokens, heads, norm = q.shape[0], layer.num_heads, layer.kv_a_layernorm
    latent, plain, rope, value = layer.kv_lora_rank, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
    # An eager step is bound by the host, where one split costs less than two slices.
    q_plain, q_rope = q.view(tokens, heads, plain + rope).split_with_sizes((plain, rope), 2)
    for_keys, for_values = expansion.view(heads, plain + value, latent).split_with_sizes((plain, value), 1)
    absorbed = q.new_empty(tokens, heads, latent + rope)
    absorbed_latent, absorbed_rope = absorbed.split_with_sizes((latent, rope), 2)
    new_latent, new_key = compressed.split_with_sizes((latent, rope), 1)
    mla.rope_append(
        cache, q_rope, new_latent, new_key, places.slots, places.positions, places.cos_sin,
        style=style, norm_weight=norm.weight, eps=norm.variance_epsilon, q_out=absorbed_rope,
    )  # fmt: skip
    absorb(q_plain, for_keys.mT, absorbed_latent)
    mixed = mla.decode(
        absorbed.view(places.lengths.shape[0], -1, heads, latent + rope), cache, places.lengths,
        sm_scale=layer.scaling, starts=places.starts, page_table=places.page_table,
    )  # fmt: skip
    return absorb(mixed.flatten(0, 1), for_values, q.new_empty(tokens, heads, value)).flatten(1)
