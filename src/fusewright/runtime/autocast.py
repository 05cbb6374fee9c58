"""Autocast for our operators, which follow it as a matrix product does."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.runtime import checks, internals


def dtype_for(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What a tensor of `dtype` on `device` becomes."""
    kind = device.type
    if dtype in checks.FLOAT_DTYPES and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def disabled_on_cpu(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a backend in PyTorch, whose own steps autocast must leave alone."""

    def run(call: Any) -> Any:
        if not internals.may_autocast():
            return function(call)
        with torch.autocast("cpu", enabled=False):
            return function(call)

    return run


def cast(tensor: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_compiling() and not internals.may_autocast():
        return tensor
    dtype = dtype_for(tensor.dtype, tensor.device)
    return tensor if dtype == tensor.dtype else tensor.to(dtype)
