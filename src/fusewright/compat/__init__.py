"""The calls of other tools, served by fusewright's kernels."""

from fusewright.compat import aiter, flash_mla, gpumode, ixformer

__all__ = ["aiter", "flash_mla", "gpumode", "ixformer"]
