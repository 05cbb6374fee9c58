"""The layers that architectures are made of.

`sparse` and `weights` are modules that `load` puts into transformers' model. The others read such a model's weights,
own their state, and serve `generate`'s prefill and its step.
"""

from fusewright.models.layers.attention import Attention
from fusewright.models.layers.batch import Unsupported
from fusewright.models.layers.decoder import Block, Decoder, PerLayerGate, PerLayerInputs
from fusewright.models.layers.delta import DeltaNet
from fusewright.models.layers.ffn import ACTIVATIONS, MLP, MLPAndExperts, MoE, feed_forward
from fusewright.models.layers.latent import LatentAttention
from fusewright.models.layers.norm import Norm
from fusewright.models.layers.rope import Rope
from fusewright.models.layers.sparse import DenseRouter, SparseBlock
from fusewright.models.layers.weights import DenseTable, SplitLatent, TiedHead, UnfusedExperts, dense_weight, table

__all__ = [
    "ACTIVATIONS", "MLP", "Attention", "Block", "Decoder", "DeltaNet", "DenseRouter", "DenseTable", "LatentAttention",
    "MLPAndExperts", "MoE", "Norm", "PerLayerGate", "PerLayerInputs", "Rope", "SparseBlock", "SplitLatent", "TiedHead",
    "UnfusedExperts", "Unsupported", "dense_weight", "feed_forward", "table",
]  # fmt: skip
