"""Mixture-of-experts layers and plain products on MLX's quantised weights."""

from fusewright.moe.api import experts, indexed_linear, indexed_mlp, linear
from fusewright.moe.weight import PackedWeight

__all__ = ["PackedWeight", "experts", "indexed_linear", "indexed_mlp", "linear"]
