"""Qwen3.5's language model with experts, which always renormalises its routing weights."""

from dataclasses import replace

from fusewright.models.architectures import qwen3_5_text
from fusewright.models.architectures._architecture import Experts, Fused, OneByOne

EXPERTS = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=64)

ARCHITECTURE = replace(
    qwen3_5_text.ARCHITECTURE,
    title="Qwen3.5-MoE",
    tiny=qwen3_5_text.SIZES | EXPERTS,
    fixed=dict(norm_topk_prob=(True,)),
    layouts=(Fused(), OneByOne()),
    experts=Experts(),
)
