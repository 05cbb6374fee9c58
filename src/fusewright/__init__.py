"""Fused GPU operators for PyTorch, written in Triton and Gluon."""

from fusewright import attention, compat, distributed, mla, models, moe, rope, trimul
from fusewright.runtime.backends import Dispatch, backend, trace

__version__ = "0.1.0"
__all__ = [
    "Dispatch",
    "__version__",
    "attention",
    "backend",
    "compat",
    "distributed",
    "mla",
    "models",
    "moe",
    "rope",
    "trace",
    "trimul",
]
