"""Mixtral: Mistral with experts."""

from fusewright.models.architectures import llama
from fusewright.models.architectures._architecture import Architecture, Experts, Fused, OneByOne
from fusewright.models.architectures._parts import TINY

RENAMES = ((".mlp.", ".block_sparse_moe."),)
LAYOUTS = OneByOne(gate="w1", up="w3", down="w2"), OneByOne(), Fused()

ARCHITECTURE = Architecture(
    "Mixtral",
    tiny=TINY | dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=64, sliding_window=5),
    assemble=llama.assemble,
    slides="all",
    renames=RENAMES,
    layouts=LAYOUTS,
    experts=Experts(),
    mlx_assumes=dict(sliding_window=None, rope_scaling=None),
    reads_traditional=True,
)
