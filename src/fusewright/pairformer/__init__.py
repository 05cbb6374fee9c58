"""The Pairformer of AlphaFold 3 and its relatives. Its triangle multiplication is `trimul`."""

from fusewright.pairformer.attention.api import triangle_attention
from fusewright.pairformer.layer.api import AttentionWeights, triangle_attention_layer
from fusewright.pairformer.projection.api import pair_bias
from fusewright.pairformer.transition.api import pair_transition
from fusewright.pairformer.transition.call import TransitionWeights

__all__ = [
    "AttentionWeights",
    "TransitionWeights",
    "pair_bias",
    "pair_transition",
    "triangle_attention",
    "triangle_attention_layer",
]
