"""GLM-4-MoE: DeepSeek-V3's experts, with grouped attention that rotates part of a head."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures import deepseek_v3
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import TINY, TINY_YARN, head_dim, pre_norm_decoder

OPTIONS = dict(
    head_dim=64, partial_rotary_factor=0.25, use_qk_norm=True, attention_bias=True, rope_scaling=TINY_YARN,
    n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, n_shared_experts=2, first_k_dense_replace=1,
    n_group=4, topk_group=2, routed_scaling_factor=2.5, norm_topk_prob=False,
)  # fmt: skip


def assemble(model: Any) -> layers.Decoder:
    rope = layers.Rope(model.model.rotary_emb)

    def attention(stock: Any, index: int) -> layers.Attention:
        if not stock.use_qk_norm:
            return layers.Attention(stock, rope)
        return layers.Attention(stock, rope, q_norm=layers.Norm(stock.q_norm), k_norm=layers.Norm(stock.k_norm))

    return pre_norm_decoder(model, attention)


ARCHITECTURE = Architecture(
    "GLM-4.5, 4.6 and 4.7",
    tiny=TINY | OPTIONS,
    assemble=assemble,
    fixed=deepseek_v3.FIXED,
    experts=deepseek_v3.ARCHITECTURE.experts,
    write=lambda config: dict(head_dim=head_dim(config)),
    mlx_assumes=dict(rope_scaling=None),
    mlx_ignores=deepseek_v3.mlx_ignores,
    can_tie=False,
)
