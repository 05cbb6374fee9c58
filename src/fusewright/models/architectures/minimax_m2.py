"""MiniMax-M2: one norm over all of a token's queries and one over its keys, partial RoPE, and sigmoid experts."""

from typing import Any

from fusewright.models.architectures import mixtral, qwen3
from fusewright.models.architectures._architecture import Architecture, Experts, Settings
from fusewright.models.architectures._parts import TINY

OPTIONS = dict(
    head_dim=64, rotary_dim=32, num_key_value_heads=2, num_attention_heads=4, num_local_experts=8,
    num_experts_per_tok=2, intermediate_size=64, shared_intermediate_size=0, partial_rotary_factor=0.5,
)  # fmt: skip
FIXED: dict[str, tuple[object, ...]] = dict(
    scoring_func=("sigmoid",), use_qk_norm=(True,), qk_norm_type=("per_layer",), use_routing_bias=(True,),
    shared_intermediate_size=(0, None),
)  # fmt: skip


def read(settings: Settings) -> Settings:
    """The published config has only `rotary_dim`. Older releases of transformers ignore it, and turn whole heads."""
    if settings.get("rotary_dim") is None or settings.get("partial_rotary_factor") is not None:
        return settings
    return settings | dict(partial_rotary_factor=settings["rotary_dim"] / (settings.get("head_dim") or 128))


def write(config: Any) -> Settings:
    rotated = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))
    return dict(rotary_dim=rotated, shared_intermediate_size=0)


ARCHITECTURE = Architecture(
    "MiniMax-M2",
    tiny=TINY | OPTIONS,
    assemble=qwen3.assemble,  # a norm spans all heads if its weight does
    fixed=FIXED,
    read=read,
    renames=mixtral.RENAMES,
    layouts=mixtral.LAYOUTS,
    experts=Experts(lambda config: dict(scoring="sigmoid")),
    write=write,
    mlx_assumes=dict(rope_scaling=None),
)
