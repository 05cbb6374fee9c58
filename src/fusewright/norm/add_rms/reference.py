"""The residual sum and RMSNorm in plain PyTorch: the specification, and the CPU path."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """Normalises in fp32. It rounds both before and after the weight, but only after one with an offset."""
    wide = x.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        unit = (weight.float() + offset) * unit if offset else weight * unit.to(x.dtype)
    return unit.to(x.dtype)


def add_rms(
    residual: Tensor | None, update: Tensor, extra: Tensor | None, weight: Tensor | None, update_weight: Tensor | None,
    scale: Tensor | None, eps: float, multiplier: float, offset: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total = update if extra is None else update + extra
    total = (total if update_weight is None else rms_norm(total, update_weight, eps, offset)) * multiplier
    total = total if residual is None else residual + total
    total = (total if scale is None else total * scale).to(update.dtype).contiguous()
    return total, rms_norm(total, weight, eps, offset)
