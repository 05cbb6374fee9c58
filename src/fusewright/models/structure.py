"""What code that runs a model's layers in its own way must know about them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _is_foreign(function: Callable[..., Any]) -> bool:
    """transformers' own hooks only collect outputs on request, and `patch` keeps what a module computes."""
    origin = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not origin.startswith(("transformers.", "fusewright."))


def is_watched(module: nn.Module) -> bool:
    """Whether someone has hooked or replaced the module's forward, so that it must be called."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    replaced = vars(module).get("forward")
    return any(map(_is_foreign, hooks)) or (replaced is not None and _is_foreign(replaced))


def stock_name(module: nn.Module) -> str | None:
    """The name of transformers' class whose forward the module has, if it has one's."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    return owner.__name__ if owner.__module__.startswith("transformers.models.") else None


def is_plain_norm(module: nn.Module) -> bool:
    """Whether it is an RMSNorm that can be computed from its `weight` and `variance_epsilon`."""
    return (stock_name(module) or "").endswith("RMSNorm") and hasattr(module, "variance_epsilon")


def angle_table(embeddings: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """What a rotary embedding returns, complex or as cos and sin twice over, as rows [cos | sin]."""
    if isinstance(embeddings, Tensor):
        return torch.cat((embeddings.real, embeddings.imag), -1).flatten(0, -2)
    return torch.cat([each[..., : each.shape[-1] // 2] for each in embeddings], -1).flatten(0, -2)
