"""Finds transformers' gated delta nets, and runs all that lies between their projections on `gdn`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.models.layers import delta
from fusewright.models.patching import devices, edits
from fusewright.models.patching.documents import mixers
from fusewright.models.patching.kind import Site
from fusewright.runtime import backends, checks

ARGUMENTS = "hidden_states", "cache", "attention_mask"
PARTS = "_fusewright_parts"  # on a layer: the classes that its convolution and its norm had when it was patched


def matches(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


def unsupported(site: Site) -> str | None:
    return delta.why_unsupported(site.module) or edits.why_not_wrap(site.module)


def _is_hooked(module: nn.Module) -> bool:
    """As when its weights are fetched from elsewhere for each call."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


def serves(layer: Any, hidden: Tensor) -> bool:
    device, forced = hidden.device, backends.forced()
    if (type(layer.conv1d), type(layer.norm)) != vars(layer).get(PARTS) or hidden.numel() == 0:
        return False
    if _is_hooked(layer.conv1d) or _is_hooked(layer.norm) or not (forced or devices.has_kernels(device)):
        return False
    is_cast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_cast else hidden.dtype
    return dtype in (checks.FLOAT_DTYPES if forced == "reference" else checks.HALF_DTYPES)


def _is_plain(cache: Any, index: int) -> bool:
    """Not one that records its past, to be rolled back."""
    layers = getattr(cache, "layers", ())
    held = layers[index] if index < len(layers) else None
    return type(held).__name__ == "LinearAttentionLayer" and not held.record_past  # type: ignore[union-attr]


def _through_cache(layer: Any, inputs: delta.Inputs, cache: Any) -> Tensor:
    """transformers keeps one more input of the convolution than it reads, and has the state as [K, V]."""
    index, conv_state, state = layer.layer_idx, None, None
    held = cache.layers[index]
    if cache.has_previous_state(index):
        conv_state, state = held.conv_states[0][..., 1:], held.recurrent_states[0].mT
        if torch.is_grad_enabled():  # the backward needs them as they are now
            conv_state, state = conv_state.clone(), state.clone()
        elif inputs.z.shape[1] == 1 and state.dtype == torch.float32:
            if hasattr(cache, "increase_count"):
                cache.increase_count(index, 0)
            return delta.advance(layer, inputs, conv_state, state)
        state = state.float()
    out, _, state = delta.mix(layer, inputs, conv_state, state, None)
    mixed = [each.flatten(2) for each in inputs.mixed]
    flat = mixed[0] if len(mixed) == 1 else torch.cat(mixed, 2)
    cache.update_conv_state(flat.mT, index, conv_kernel_size=layer.conv_kernel_size)
    cache.update_recurrent_state(state.mT, index)  # the cache takes these strides, which suit `advance`
    return out


def forward(layer: Any, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    given = dict(zip(ARGUMENTS, arguments, strict=False)) | named
    hidden, padding = given["hidden_states"], given.get("attention_mask")
    cache = given.get("cache_params") if given.get("cache") is None else given["cache"]
    documents, offsets = given.get(mixers.KEYWORD), given.get("cu_seq_lens_q")
    if isinstance(documents, mixers.Lengths):
        cache, offsets = None, documents.offsets
    elif offsets is not None and len(offsets) == len(hidden) + 1 and cache is not None:
        offsets = None  # each row is one document
    elif (documents is not None and offsets is None) or (offsets is not None and cache is not None):
        return stock(*arguments, **named)
    if not serves(layer, hidden) or not (cache is None or _is_plain(cache, layer.layer_idx)):
        return stock(*arguments, **named)

    x = hidden if padding is None else (hidden * padding[:, :, None]).to(hidden.dtype)
    if offsets is not None:
        x, offsets = x.flatten(0, 1)[None], offsets.to(x.device)
    inputs = delta.inputs_of(layer, [projection(x) for projection in delta.projections(layer)])
    out = delta.mix(layer, inputs, None, None, offsets)[0] if cache is None else _through_cache(layer, inputs, cache)
    return layer.out_proj(out.view(*hidden.shape[:2], -1))


def apply(site: Site) -> None:
    layer: Any = site.module
    edits.assign(layer, PARTS, (type(layer.conv1d), type(layer.norm)))
    edits.assign(layer, mixers.TAKES_DOCUMENTS, serves)
    edits.wrap(layer, "forward", forward)
