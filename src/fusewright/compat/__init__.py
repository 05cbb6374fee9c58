"""The calls of other tools, served by fusewright's kernels."""

from fusewright.compat import ixformer

__all__ = ["ixformer"]
