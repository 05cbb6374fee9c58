"""The Pairformer of AlphaFold 3 and its relatives. Its triangle multiplication is `trimul`."""

from fusewright.pairformer.attention.api import triangle_attention

__all__ = ["triangle_attention"]
