"""DeepSeek-V2: latent attention, and experts with a shared one."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures._architecture import Architecture, Experts, Settings
from fusewright.models.architectures._parts import TINY, TINY_YARN, pre_norm_decoder
from fusewright.runtime import checks

SIZES = TINY | dict(
    n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, n_shared_experts=2, first_k_dense_replace=1,
    kv_lora_rank=128, qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=32, n_group=4, topk_group=2,
    routed_scaling_factor=2.5, rope_scaling=TINY_YARN | dict(mscale=0.707, mscale_all_dim=0.707),
    num_key_value_heads=2, rms_norm_eps=1e-6,
)  # fmt: skip


def assemble(model: Any, style: str = "interleaved", **options: Any) -> layers.Decoder:
    rope = layers.Rope(model.model.rotary_emb)
    return pre_norm_decoder(model, lambda stock, index: layers.LatentAttention(stock, rope, style=style), **options)


def routing(config: Any) -> dict[str, Any]:
    checks.option("topk_method", config.topk_method, ("greedy", "group_limited_greedy"))
    grouping = {} if config.topk_method == "greedy" else dict(groups=config.n_group, top_groups=config.topk_group)
    return dict(renormalize=False, scale=config.routed_scaling_factor, **grouping)


def write(config: Any) -> Settings:
    """mlx-lm has only YaRN for this model. With a factor of 1, that is plain RoPE."""
    if config.rope_parameters["rope_type"] != "default":
        return {}
    length = config.max_position_embeddings
    rope = dict(type="yarn", rope_type="yarn", factor=1.0, original_max_position_embeddings=length)
    return dict(rope_scaling=rope, partial_rotary_factor=1.0)  # which plain RoPE did not read


ARCHITECTURE = Architecture(
    "DeepSeek-V2 and its Lite",
    tiny=SIZES | dict(q_lora_rank=None, topk_method="group_limited_greedy", norm_topk_prob=False),
    assemble=assemble,
    fixed=dict(moe_layer_freq=(1,), scoring_func=("softmax",)),
    experts=Experts(routing, dense_router=True),
    write=write,
    mlx_ropes=("yarn",),
    can_tie=False,
)
