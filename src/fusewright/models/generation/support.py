"""Whether a model can take the fused step, and whether its step can be captured."""

from typing import Any

from torch import nn

from fusewright.models import structure
from fusewright.models.checkpoints.architectures import ARCHITECTURES
from fusewright.models.checkpoints.layers import SparseBlock
from fusewright.models.latent import layers as latent
from fusewright.runtime import checks

# Their forwards differ only in what the fused step reads from their modules and configs.
FAMILIES = ("Llama", "Qwen3", "Qwen3Moe", "Mixtral", "GraniteMoe", "DeepseekV2", "DeepseekV3")
MOST_HEAD_DIM, MOST_GROUP = 256, 64


def feed_forward(layer: Any) -> nn.Module:
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def _is_known(module: nn.Module, role: str) -> bool:
    return structure.stock_name(module) in [family + role for family in FAMILIES]


def _shared_obstacle(model: Any) -> str | None:
    """Neither the fused step nor a graph runs the Python that these need at each token."""
    if "dynamic" in (kind := model.config.rope_parameters["rope_type"]) or kind == "longrope":
        return f"its {kind} RoPE changes with the length"
    if any(map(structure.is_watched, model.modules())):
        return "a module has a hook or a replaced forward"
    if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
        return "it is on several devices"
    return None


def _attention_obstacle(attention: Any, tokens: int) -> str | None:
    if latent.is_latent(attention):
        return latent.obstacle(attention)
    if not _is_known(attention, "Attention"):
        return f"the fused step does not know the forward of its {type(attention).__name__}"
    window = getattr(attention, "sliding_window", getattr(attention.config, "sliding_window", None))
    if window is not None and window < tokens:
        return f"it has a sliding window of {window} tokens"
    if attention.head_dim > MOST_HEAD_DIM or attention.num_key_value_groups > MOST_GROUP:
        return f"its heads are wider than {MOST_HEAD_DIM}, or more than {MOST_GROUP} share their keys"
    return None


def fusion_obstacle(model: Any, dtype: object, tokens: int) -> str | None:
    """Why `model` must run its own forward, for requests of up to `tokens` tokens."""
    if not (_is_known(model, "ForCausalLM") and _is_known(model.model, "Model")):
        return f"the fused step does not know the forward of this {type(model).__name__}"
    if dtype not in checks.HALF_DTYPES:
        return f"it is in {dtype}, and not in bf16 or fp16"
    for name, module in model.model.named_modules():
        if name.endswith("norm") and not structure.is_plain_norm(module):
            return f"its {name} is a {type(module).__name__}"
    for index, layer in enumerate(model.model.layers):
        if not _is_known(layer, "DecoderLayer"):
            return f"the fused step does not know the forward of its {type(layer).__name__}"
        if reason := _attention_obstacle(layer.self_attn, tokens):
            return reason
        if layer.self_attn.layer_idx != index:  # by which the prefill finds a layer's cache
            return f"its layer {index} has the layer_idx {layer.self_attn.layer_idx}"
    return _shared_obstacle(model)


def can_capture(model: Any, fused: bool) -> bool:
    """transformers' own experts, sliding caches and masks other than SDPA's may all depend on the host."""
    from fusewright.models.patching.absorbed import STATE

    if model.config.model_type not in ARCHITECTURES or structure.stock_name(model) is None:
        return False
    if any(hasattr(module, "experts") and not isinstance(module, SparseBlock) for module in model.modules()):
        return False
    if fused:
        return True
    if any(getattr(module, STATE).format != "native" for module in model.modules() if hasattr(module, STATE)):
        return False  # a patch quantises only a dynamic cache
    is_plain = model.config._attn_implementation.endswith("sdpa") and not getattr(model.config, "sliding_window", None)
    return is_plain and _shared_obstacle(model) is None
