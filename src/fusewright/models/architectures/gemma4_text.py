"""Gemma 4: wider heads in the full layers, and perhaps shared caches, an input for each layer, or experts."""

import re
from typing import Any

from fusewright.models.architectures._architecture import Architecture, Experts, Fused, Settings
from fusewright.models.architectures._gemma4_layers import assemble
from fusewright.models.architectures._parts import TINY

ROPES = dict(
    sliding_attention=dict(rope_type="default", rope_theta=50.0),
    full_attention=dict(rope_type="proportional", rope_theta=500.0, partial_rotary_factor=0.5),
)
DENSE = {name: value for name, value in TINY.items() if name != "rope_theta"} | dict(
    num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=5, head_dim=32,
    global_head_dim=64, num_key_value_heads=2, num_global_key_value_heads=1, attention_k_eq_v=True,
    num_kv_shared_layers=2, use_double_wide_mlp=True, final_logit_softcapping=3.0, rope_parameters=ROPES,
    hidden_size_per_layer_input=0, tie_word_embeddings=True,
)  # fmt: skip
PER_LAYER = dict(hidden_size_per_layer_input=64, vocab_size_per_layer_input=TINY["vocab_size"])
SPARSE = dict(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=64)


def spare(name: str, config: Any) -> bool:
    """The published checkpoints have k and v also in the layers that read another's cache."""
    found = re.match(r"model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.", name)
    return found is not None and int(found[1]) >= config.num_hidden_layers - config.num_kv_shared_layers


def write(config: Any) -> Settings:
    full = config.per_layer_config[config.num_hidden_layers - 1]  # the last layer never slides
    return dict(global_head_dim=full.head_dim, num_global_key_value_heads=full.num_key_value_heads)


ARCHITECTURE = Architecture(
    "Gemma 4",
    tiny=DENSE | PER_LAYER | SPARSE,
    assemble=assemble,
    slides="by layer_types",
    fixed=dict(use_bidirectional_attention=(None, "vision"), rope_traditional=(False, None)),
    spare=spare,
    layouts=(Fused(),),
    experts=Experts(
        routing=None,
        router="router.proj",
        activation_setting="hidden_activation",
        mlx_renames=((".experts.", ".experts.switch_glu."),),
    ),
    write=write,
    mlx_ropes=(*Architecture.mlx_ropes, "proportional"),
)
