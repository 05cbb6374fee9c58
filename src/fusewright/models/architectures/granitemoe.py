"""Granite with experts, whose weights are the softmax of the chosen logits."""

from fusewright.models.architectures import granite
from fusewright.models.architectures._architecture import Architecture, Experts, Fused, OneByOne
from fusewright.models.architectures._parts import TINY

OPTIONS = dict(
    num_local_experts=8, num_experts_per_tok=2, intermediate_size=64, tie_word_embeddings=True, attention_bias=False
)

ARCHITECTURE = Architecture(
    "Granite 3 MoE",
    tiny=TINY | granite.MULTIPLIERS | OPTIONS,
    assemble=lambda model: granite.assemble(model, ffn="block_sparse_moe"),
    renames=((".gate.", ".router.layer."),),
    layouts=(Fused(gate_up="input_linear.weight", down="output_linear.weight"), Fused(), OneByOne()),
    experts=Experts(lambda config: dict(scoring="top_k_softmax"), router="router"),
)
