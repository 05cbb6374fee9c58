"""Looking into a LoRA layer, for code that reads weights. It needs no PEFT."""

from typing import Any, NamedTuple

from torch import Tensor, nn

FROZEN_EXPERTS = "accepted: an adapter that leaves out the routed experts, which are frozen"


class LowRank(NamedTuple):
    """Adds `scale × dropout(x) @ a.T @ b.T`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: nn.Module


def is_adapted(kind: type) -> bool:
    """Whether it is `lora.Linear`."""
    return hasattr(kind, "low_rank")


def split(layer: Any) -> tuple[Any, LowRank | None]:
    """The packed layer under a plain LoRA adapter, and what that adds now. Any other layer comes back whole."""
    if not is_adapted(type(layer)):
        return layer, None
    term = layer.low_rank()
    return (layer, None) if term is None and not layer.is_idle else (layer.base_layer, term)
