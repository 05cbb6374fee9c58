"""Finds the triangle layers of protein models, and fuses their multiplicative updates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fusewright.models.patching import devices, edits
from fusewright.models.patching.kind import Site
from fusewright.runtime import backends
from fusewright.trimul import TriangleMultiplication
from fusewright.trimul.layouts import LAYOUTS, is_plain
from fusewright.trimul.module import unsupported_parts
from fusewright.trimul.update.api import is_residue_mask


def is_update(module: nn.Module) -> bool:
    parts = {name for name, _ in module.named_children()}
    return any(layout.children <= parts for layout in LAYOUTS) or "TriangleMul" in type(module).__name__


def unsupported(site: Site) -> str | None:
    return edits.why_not_wrap(site.module) or TriangleMultiplication.obstacle(site.module)


def _intact(module: nn.Module, fused: Any) -> bool:
    """The fused layer only reads parameters, so it would miss an adapter or a hook that came after the patch."""
    parts = module._modules
    for name, part in fused._modules.items():
        if part is not parts[name] or part is None or not is_plain(part):
            return False
    return unsupported_parts(fused) is None


def _takes_mask(mask: torch.Tensor, pair: torch.Tensor) -> bool:
    """The stock layer has a gradient for a mask, and broadcasts one that the fused layer refuses."""
    return not mask.requires_grad and mask.dim() >= 2 and not is_residue_mask(mask, pair)


def _serves(tensors: list[torch.Tensor]) -> bool:
    """They are the pair and any mask, in either order."""
    most = max([tensor.dim() for tensor in tensors], default=0)
    if most == 0:
        return False
    pair = tensors[0] if tensors[0].dim() == most else tensors[-1]
    if pair.dtype == torch.float64 or not all([_takes_mask(each, pair) for each in tensors if each is not pair]):
        return False
    return bool(backends.forced()) or devices.has_kernels(pair.device)


def _forward(module: Any, stock: Callable[..., torch.Tensor], *arguments: Any, **named: Any) -> torch.Tensor:
    fused = module._fusewright_fused
    tensors = [each for each in (*arguments, *named.values()) if isinstance(each, torch.Tensor)]
    if _serves(tensors) and _intact(module, fused):
        return fused._call(arguments, named)
    return stock(*arguments, **named)


def apply(site: Site) -> None:
    fused = TriangleMultiplication.from_module(site.module, precision=site.options["triangle_precision"])
    edits.assign(site.module, "_fusewright_fused", fused)
    edits.wrap(site.module, "forward", _forward)
