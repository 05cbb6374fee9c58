"""The calls of other tools, served by fusewright's kernels."""

from fusewright.compat import aiter, cuequivariance, fla, flash_attn, flash_mla, gpumode, ixformer, paddle

__all__ = ["aiter", "cuequivariance", "fla", "flash_attn", "flash_mla", "gpumode", "ixformer", "paddle"]
