"""The residual sum, RMSNorm and projection in plain PyTorch: the specification, and the CPU path."""

import torch
from torch import Tensor

from fusewright.norm.add_rms.reference import add_rms


def add_rms_linear(
    residual: Tensor, update: Tensor, weight: Tensor, projection: Tensor, bias: Tensor | None, eps: float,
    multiplier: float, dtype: torch.dtype, offset: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    total, out = add_rms(residual, update, None, weight, None, None, eps, multiplier, offset)
    projected = out.float() @ projection.float().T
    return total, out, (projected if bias is None else projected + bias).to(dtype)
