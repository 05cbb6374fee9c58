"""Fused GPU operators for PyTorch, written in Triton and Gluon."""

import importlib
from typing import TYPE_CHECKING

from fusewright import attention, gdn, mla, moe, norm, pairformer, rope, trimul  # noqa: F401  norm has no public name
from fusewright.runtime.backends import Dispatch, backend, trace
from fusewright.runtime.dry_run import warmup

__version__ = "0.1.0"
__all__ = [
    "Dispatch",
    "__version__",
    "attention",
    "backend",
    "compat",
    "distributed",
    "gdn",
    "mla",
    "models",
    "moe",
    "pairformer",
    "rope",
    "trace",
    "trimul",
    "warmup",
]

# The families above register every operator. These three would double the time of an import, so they wait until used.
if TYPE_CHECKING:
    from fusewright import compat, distributed, models
else:

    def __getattr__(name: str) -> object:
        if name in ("compat", "distributed", "models"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
