"""DeepSeek-V3: V2 with sigmoid scores, and a bias by which experts are chosen."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures import deepseek_v2
from fusewright.models.architectures._architecture import Architecture, Experts, Settings

FIXED = dict(moe_layer_freq=(1,), scoring_func=("sigmoid",), topk_method=("noaux_tc",))


def assemble(model: Any) -> layers.Decoder:
    return deepseek_v2.assemble(model, "interleaved_to_halves" if model.config.rope_interleave else "halves")


def routing(config: Any) -> dict[str, Any]:
    return dict(
        scoring="sigmoid", renormalize=bool(config.norm_topk_prob), scale=config.routed_scaling_factor,
        groups=config.n_group or 1, top_groups=config.topk_group or 1,
    )  # fmt: skip


def mlx_ignores(config: Any) -> Settings:
    """mlx-lm does not renormalise the weight of a single expert."""
    return dict(norm_topk_prob=True) if config.norm_topk_prob and config.num_experts_per_tok == 1 else {}


ARCHITECTURE = Architecture(
    "DeepSeek-V3 and R1, Moonlight",
    tiny=deepseek_v2.SIZES | dict(q_lora_rank=64, topk_method="noaux_tc", norm_topk_prob=True, rope_interleave=False),
    assemble=assemble,
    fixed=FIXED,
    experts=Experts(routing, dense_router=True),
    mlx_assumes=dict(rope_interleave=True),
    mlx_ropes=("linear", "dynamic", "yarn", "llama3"),
    mlx_ignores=mlx_ignores,
    splits_latent=True,
    can_tie=False,
)
