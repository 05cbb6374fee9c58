"""The forward of a patched MLA layer. Importing this needs transformers.

It puts a `LatentHistory` in the layer's slot of a dynamic KV cache. The stock forward can use that too, so each call
takes the absorbed form only if that is right for it.
"""

import inspect
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from fusewright.models import structure
from fusewright.models.latent import layers, scales
from fusewright.models.latent.history import LatentHistory
from fusewright.models.patching import devices, thresholds
from fusewright.models.patching.latent_layers import rope_style
from fusewright.runtime import backends, checks

STATE, STEP = "_fusewright_absorbed", "_fusewright_step"

_logger = logging.getLogger("fusewright.models")


class State:
    """What a layer keeps between calls. `parent` is the decoder layer that holds it."""

    def __init__(self, layer: Any, parent: Any, format: str) -> None:
        self.format, self.parent = format, parent
        self.parameters = tuple(inspect.signature(inspect.unwrap(type(layer).forward)).parameters)[1:]


class _Step(NamedTuple):
    """What the first layer of a forward works out for the others. It is kept on the cache."""

    mask: object
    embeddings: object
    sizes: tuple[object, ...]
    places: layers.Places | None


def _new_history(layer: Any, hidden: Tensor, embeddings: Any) -> LatentHistory:
    state, scale = vars(layer)[STATE], None
    if state.format == "fp8":
        if reason := scales.unsupported(state.parent):
            raise ValueError(f"mla_cache is 'fp8', which layer {layer.layer_idx} cannot take: {reason}")
        scale = scales.fp8_scale(layer, state.parent.input_layernorm, structure.angle_table(embeddings), hidden.dtype)
    rows = layers.empty_cache(layer, 0, 0, state.format, hidden.dtype, hidden.device, scale)
    return LatentHistory(rows, hidden.dtype)


def _history(layer: Any, cache: Any, hidden: Tensor, embeddings: Any) -> LatentHistory | str:
    """The layer's part of the cache, which is taken over with any tokens that it holds; or why it cannot be."""
    held, index = getattr(cache, "layers", None), layer.layer_idx
    if held is None or getattr(cache, "offloading", False) or "Paged" in type(cache).__name__:
        return f"the cache is an offloaded or paged {type(cache).__name__}"
    if index == len(held) and cache.layer_class_to_replicate is DynamicLayer:
        held.append(DynamicLayer())
    old = held[index] if index < len(held) else None
    if isinstance(old, LatentHistory):
        if old.length or old.is_borrowed:
            return old
        old = held[index] = DynamicLayer()  # it was emptied, and the weights that set its scale may have changed since
    if type(old) is not DynamicLayer:
        return f"the cache's layers are of {type(old).__name__}"
    if hidden.dtype not in checks.HALF_DTYPES or torch.is_autocast_enabled(hidden.device.type):
        return "the model is not in bf16 or fp16, or runs under autocast"
    if torch.is_grad_enabled() or layer.training:
        return "the model is training, or gradients are on"
    history = _new_history(layer, hidden, embeddings)
    if old.get_seq_length():
        history.update(old.keys, old.values)  # type: ignore[arg-type]
    held[index] = history
    return history


def _starts(mask: Any, requests: int, length: int) -> Tensor | bool:
    """Where each request begins; True if all do at 0; False if the mask is not left padding. It reads from the GPU."""
    if type(mask) is not Tensor or mask.shape not in ((requests, 1, 1, length), (requests, length)):
        return mask is None
    seen = mask.reshape(requests, length)
    if seen.is_floating_point():
        if mask.dim() == 2:
            return False
        hidden, seen = seen <= torch.finfo(seen.dtype).min, seen == 0
    else:
        hidden, seen = seen == 0, seen != 0
    starts = hidden.sum(1, dtype=torch.int32)
    is_suffix = seen == (torch.arange(length, device=mask.device) >= starts[:, None])
    return starts if is_suffix.all() & seen[:, -1].all() else False


def _places(cache: Any, history: LatentHistory, mask: Any, embeddings: Any) -> layers.Places | None:
    (requests, capacity, _), length, device = history.rows.shape, history.length + 1, history.device
    step, sizes = vars(cache).get(STEP), (requests, capacity, length, device)
    if step is not None and step.mask is mask and step.embeddings is embeddings and step.sizes == sizes:
        return step.places
    starts, places = _starts(mask, requests, length), None
    if starts is not False:
        slots = torch.arange(length - 1, length - 1 + requests * capacity, capacity, device=device)
        lengths = torch.full((requests,), length, dtype=torch.int32, device=device)
        cos_sin = structure.angle_table(embeddings).to(device)  # a row for each request, or one for all
        rows = torch.arange(requests, device=device) if len(cos_sin) == requests else torch.zeros_like(slots)
        places = layers.Places(slots, lengths, None if starts is True else starts.to(device), rows, cos_sin)
    vars(cache)[STEP] = _Step(mask, embeddings, sizes, places)
    return places


def _unsupported_step(layer: Any, hidden: Tensor, history: LatentHistory, given: dict[str, Any]) -> str | None:
    if torch.is_grad_enabled() or layer.training:
        return "the model is training, or gradients are on"
    if hidden.dtype != history.dtype or torch.is_autocast_enabled(hidden.device.type):
        return "its dtype is not the cache's"
    if given.get("output_attentions") or layer.config.output_attentions:
        return "attention weights are asked for"
    if not history.length:
        return "the cache is empty"
    return layers.unsupported_parts(layer)


def _decode(layer: Any, cache: Any, history: LatentHistory, given: dict[str, Any]) -> Tensor | str:
    hidden = given["hidden_states"]
    if reason := _unsupported_step(layer, hidden, history, given):
        return reason
    history.reserve(hidden.shape[0], 1)
    if (places := _places(cache, history, given.get("attention_mask"), given["position_embeddings"])) is None:
        return "its mask is not left padding"
    is_low_rank = layer.q_lora_rank is not None
    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden))) if is_low_rank else layer.q_proj(hidden)
    expansion = layers.expansion_weight(layer, hidden.dtype)
    compressed, style = layer.kv_a_proj_with_mqa(hidden)[:, 0], rope_style(layer)
    out = layers.attend(layer, q[:, 0], compressed, expansion, history.rows, places, style)
    history.length += 1
    return layer.o_proj(out[:, None])


def _is_faster(layer: Any, cache: Any, hidden: Tensor) -> bool:
    held = getattr(cache, "layers", ())
    own = held[layer.layer_idx] if layer.layer_idx < len(held) else None
    length = own.get_seq_length() if isinstance(own, DynamicLayer) else 0  # a static cache's is on the GPU
    return devices.has_kernels(hidden.device) and hidden.shape[0] * length >= thresholds.MIN_CACHED_TOKENS


def forward(layer: Any, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    state = vars(layer)[STATE]
    given = {**dict(zip(state.parameters, arguments, strict=False)), **named}
    cache, hidden = given.get("cache", given.get("past_key_values")), given["hidden_states"]
    if cache is None or torch.compiler.is_compiling():
        return stock(*arguments, **named)
    is_step = hidden.shape[1] == 1
    if state.format == "native" and not (is_step and (_is_faster(layer, cache, hidden) or backends.forced())):
        return stock(*arguments, **named)
    history = _history(layer, cache, hidden, given["position_embeddings"])
    outcome: object = history
    if isinstance(history, str):
        if state.format != "native" and not (torch.is_grad_enabled() or layer.training):
            raise ValueError(f"mla_cache is {state.format!r}; accepted here: 'native', since {history}")
    elif is_step and isinstance(outcome := _decode(layer, cache, history, given), Tensor):
        return outcome, None
    if isinstance(outcome, str):
        _logger.debug("MLA runs its stock forward, because %s", outcome)
    return stock(*arguments, **named)
