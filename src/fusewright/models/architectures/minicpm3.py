"""MiniCPM3: latent attention and a dense MLP, with a scaled embedding, residual updates and logits."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures import deepseek_v2
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY

FACTORS = dict.fromkeys(("short_factor", "long_factor"), [1 + column / 8 for column in range(16)])
ROPE = FACTORS | dict(type="longrope", original_max_position_embeddings=320, factor=1.0)
OPTIONS = dict(
    num_key_value_heads=2, q_lora_rank=64, kv_lora_rank=128, qk_nope_head_dim=64, qk_rope_head_dim=32, scale_emb=5,
    scale_depth=0.9, dim_model_base=32, attention_bias=True, rope_scaling=ROPE,
)  # fmt: skip


def assemble(model: Any) -> layers.Decoder:
    scale = 1 / model.config.logits_scaling
    return deepseek_v2.assemble(model, "halves", residual_scale="residual_scale", logit_scale=scale)


def read(settings: Settings) -> Settings:
    """The published config leaves out LongRoPE's factor, which older releases of transformers need."""
    rope = settings.get("rope_scaling")
    if not isinstance(rope, dict) or not (length := rope.get("original_max_position_embeddings")):
        return settings
    return settings | dict(rope_scaling=dict(factor=settings.get("max_position_embeddings", 32768) / length) | rope)


def write(config: Any) -> Settings:
    """mlx-lm has only LongRoPE for this model. With factors of 1, that is plain RoPE."""
    if config.rope_parameters["rope_type"] != "default":
        return {}
    ones, length = [1.0] * (config.qk_rope_head_dim // 2), config.max_position_embeddings
    rope = dict(short_factor=ones, long_factor=ones, original_max_position_embeddings=length, factor=1.0)
    return dict(rope_scaling=rope | dict(type="longrope", rope_type="longrope"), partial_rotary_factor=1.0)


ARCHITECTURE = Architecture(
    "MiniCPM3",
    tiny=TINY | OPTIONS,
    assemble=assemble,
    read=read,
    write=write,
    mlx_ropes=("longrope",),
    can_tie=False,  # with a tied head, mlx-lm does not scale the logits
)
