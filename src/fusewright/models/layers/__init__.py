"""The layers that architectures are made of."""

from fusewright.models.layers.sparse import DenseRouter, SparseBlock
from fusewright.models.layers.weights import DenseTable, SplitLatent, TiedHead, UnfusedExperts, dense_weight, table

__all__ = ["DenseRouter", "DenseTable", "SparseBlock", "SplitLatent", "TiedHead", "UnfusedExperts", "dense_weight", "table"]
