"""Qwen3 with experts, in all layers or some."""

from typing import Any

from fusewright.models.architectures import qwen3
from fusewright.models.architectures._architecture import Architecture, Experts, Settings
from fusewright.models.architectures._parts import TINY, head_dim

EXPERTS = Experts(lambda config: dict(renormalize=bool(config.norm_topk_prob)))
SIZES = TINY | dict(head_dim=64, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, decoder_sparse_step=1)


def write(config: Any) -> Settings:
    return dict(num_experts=config.num_experts, head_dim=head_dim(config))


ARCHITECTURE = Architecture(
    "Qwen3-MoE, Qwen3-Coder",
    tiny=SIZES | dict(norm_topk_prob=True, mlp_only_layers=[0], use_sliding_window=True, sliding_window=5),
    assemble=qwen3.assemble,
    slides="all",
    experts=EXPERTS,
    write=write,
    mlx_assumes=dict(use_sliding_window=False, rope_scaling=None),
)
