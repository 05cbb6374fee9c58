"""The registry: each file here describes the `model_type` that it is named for, and no other type is opened.

A wrong guess about a model gives plausible text and no error, so nothing is inferred for a type that has no file.
"""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from fusewright.models.architectures._architecture import CONVOLUTION, Architecture, Experts, Fused, OneByOne
from fusewright.runtime import checks

__all__ = ["CONVOLUTION", "Architecture", "Experts", "Fused", "OneByOne", "find", "get", "registry"]


@functools.cache
def registry() -> Mapping[str, Architecture]:
    """Every architecture, by the `model_type` of its checkpoints."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
    return {name: importlib.import_module(f"{__name__}.{name}").ARCHITECTURE for name in names}


def get(model_type: object) -> Architecture:
    """For a checkpoint. Raises for a type that has no file."""
    checks.option("model_type", model_type, tuple(registry()))
    return registry()[str(model_type)]


def find(model_type: str) -> Architecture | None:
    """For a model in memory. None if the type has no file, or if its checkpoints only run as another type."""
    architecture = registry().get(model_type)
    return None if architecture is None or architecture.runs_as else architecture
