"""Qwen3-Next: gated delta nets with some gated attention, and experts. It runs its own forward."""

from typing import Any

from fusewright.models.architectures import qwen3_moe
from fusewright.models.architectures._architecture import Architecture, Settings

LINEAR = dict(
    full_attention_interval=2, linear_num_value_heads=4, linear_num_key_heads=2, linear_key_head_dim=32,
    linear_value_head_dim=32, linear_conv_kernel_dim=4,
)  # fmt: skip
OPTIONS = dict(norm_topk_prob=False, mlp_only_layers=[], partial_rotary_factor=0.25, shared_expert_intermediate_size=64)


def write(config: Any) -> Settings:
    return dict(full_attention_interval=[*config.layer_types, "full_attention"].index("full_attention") + 1)


ARCHITECTURE = Architecture(
    "Qwen3-Next",
    tiny=qwen3_moe.SIZES | LINEAR | OPTIONS,
    layer_types=("linear_attention",),
    experts=qwen3_moe.EXPERTS,
    write=write,
    offset_norms=("_layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight"),
)
