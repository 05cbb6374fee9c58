"""Whether a model can take the fused step or a padded batch, and whether its step can be captured."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fusewright.models import architectures, structure
from fusewright.models.layers import Decoder, LatentAttention, SparseBlock, Unsupported
from fusewright.runtime import checks

# The names of the attention functions that compute plain softmax attention, with or without `patch`.
PLAIN_ATTENTION = re.compile(r"(fusewright_)?(eager|sdpa|flex_attention)|.*flash[-_]att.*")


def is_encoder(model: Any) -> bool:
    """BERT and its kin are causal only with `is_decoder`. Others, such as GPT-NeoX, have the setting and ignore it."""
    sources = (structure.source(vars(kind).get("__init__")) for kind in type(model).__mro__)
    return not getattr(model.config, "is_decoder", True) and any("not config.is_decoder" in each for each in sources)


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for each kind of layer, and none for a model without RoPE."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in (settings, *settings.values()) if isinstance(each, dict) and "rope_type" in each]


def _changing_rope(config: Any) -> str | None:
    kinds = (each["rope_type"] for each in rope_settings(config))
    return next((kind for kind in kinds if "dynamic" in kind or kind == "longrope"), None)


def _cache_layers(config: Any) -> list[Any]:
    from transformers import DynamicCache

    return DynamicCache(config=config).layers


def cache_windows(config: Any) -> list[int]:
    """The tokens that each sliding layer of transformers' cache keeps. Several settings of a config make one slide."""
    return [layer.sliding_window for layer in _cache_layers(config) if getattr(layer, "is_sliding", False)]


def _keeps_only_keys(config: Any) -> bool:
    """Whether the cache holds keys and values, and no recurrent or compressed state."""
    return {type(layer).__name__ for layer in _cache_layers(config)} <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def ignores_padding(model: Any) -> bool:
    """Causal attention with a fixed RoPE does, as do the recurrent layers of the architectures that `load` opens."""
    config = model.config
    if not rope_settings(config) or _changing_rope(config) or not getattr(config, "is_causal", True):
        return False
    if getattr(config, "attention_chunk_size", None) or structure.stock_name(model) is None:
        return False
    # RecurrentGemma keeps its recurrent state in its modules, so only its convolutions show that it has one.
    convolves = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return bool(architectures.find(config.model_type)) or (_keeps_only_keys(config) and not convolves)


def rope_rows(config: Any, shortest: int, tokens: int) -> int | None:
    """The positions up to which RoPE has the frequencies that these requests take, or None for all.

    Raises:
        Unsupported: if they would change between the shortest prompt and `tokens` tokens.
    """
    limits = []
    for rope in rope_settings(config):
        kind, switch = rope["rope_type"], rope.get("original_max_position_embeddings")
        changes = kind == "longrope" and rope["short_factor"] != rope["long_factor"]
        if "dynamic" in kind or (changes and (switch is None or shortest <= switch < tokens)):
            raise Unsupported(f"its {kind} RoPE changes with the length")
        if changes and switch is not None and tokens <= switch:
            limits.append(switch)
    return min(limits, default=None)


def _check_config(config: Any) -> None:
    """transformers reads these settings in its masks, for any model."""
    if not getattr(config, "is_causal", True):
        raise Unsupported("its config turns is_causal off")
    if not PLAIN_ATTENTION.fullmatch(config._attn_implementation):
        raise Unsupported(f"it has an attention function of its own, {config._attn_implementation}")


def _shared_obstacle(modules: Sequence[nn.Module]) -> str | None:
    """Neither the fused step nor a graph runs the Python that these need at each token."""
    if structure.any_watched(modules):
        return "a module has a hook or a replaced forward"
    tensors = [tensor for each in modules for held in (each._parameters, each._buffers) for tensor in held.values()]
    if len({tensor.device for tensor in tensors if tensor is not None}) > 1:
        return "it is on several devices"
    return None


def _described(model: Any) -> Decoder:
    """Every forward that the layers replace must be transformers' own, from the package of the model's config."""
    architecture, home = architectures.find(model.config.model_type), structure.stock_file(model) or ""
    unknown = f"the fused step does not know the forward of this {type(model).__name__}"
    is_stock = home.rpartition(".")[0] == type(model.config).__module__.rpartition(".")[0]
    if architecture is None or not (is_stock and (structure.stock_name(model) or "").endswith("ForCausalLM")):
        raise Unsupported(unknown)
    try:
        decoder = architecture.decoder(model)
    except AttributeError as error:  # a module was replaced by one of another shape
        raise Unsupported(f"{unknown}: {error}") from error
    if decoder is None:
        raise Unsupported(unknown)
    for module in {type(each): each for each in decoder.bypassed()}.values():
        if structure.stock_name(module) is None or structure.stock_file(module) != home:
            raise Unsupported(f"the fused step does not know the forward of its {type(module).__name__}")
    for index, block in enumerate(decoder.blocks):
        if (place := block.mixer.module.layer_idx) != index:  # the stock forward picks masks and RoPEs by place
            raise Unsupported(f"its layer {index} has the layer_idx {place}")
    return decoder


def fused_decoder(model: Any, modules: Sequence[nn.Module], like: torch.Tensor) -> Decoder:
    """The model on our layers.

    Args:
        like: has the dtype and device of the activations.

    Raises:
        Unsupported: with the reason that it must run its own forward.
    """
    decoder = _described(model)
    has_latent = any(isinstance(block.mixer, LatentAttention) for block in decoder.blocks)
    is_exact = like.dtype == torch.float32 and like.device.type == "cpu" and not has_latent
    if like.dtype not in checks.HALF_DTYPES and not is_exact:
        raise Unsupported(f"it is in {like.dtype}, and not in bf16 or fp16")
    _check_config(model.config.get_text_config())
    if reason := _shared_obstacle(modules):
        raise Unsupported(reason)
    return decoder


def can_capture_forward(model: Any, modules: Sequence[nn.Module]) -> bool:
    """transformers' own experts, sliding caches and masks other than SDPA's may all depend on the host."""
    from fusewright.models.patching.absorbed import STATE

    config = model.config
    if architectures.find(config.model_type) is None or structure.stock_name(model) is None:
        return False
    if any(hasattr(module, "experts") and not isinstance(module, SparseBlock) for module in modules):
        return False
    if any(getattr(module, STATE).format != "native" for module in modules if hasattr(module, STATE)):
        return False  # a patch quantises only a dynamic cache
    if getattr(config, "sliding_window", None) or cache_windows(config) or _changing_rope(config):
        return False
    return config._attn_implementation.endswith("sdpa") and _shared_obstacle(modules) is None
