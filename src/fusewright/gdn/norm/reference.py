"""The gated RMSNorm in plain PyTorch: the specification, and the CPU path."""

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.gdn.recurrent.reference import wide

GATES = "silu", "sigmoid"


def activated(x: Tensor, activation: str) -> Tensor:
    return functional.silu(x) if activation == "silu" else x.sigmoid() if activation == "sigmoid" else x


def slope(x: Tensor, activation: str) -> Tensor:
    """The derivative of `activated`."""
    s = x.sigmoid()
    return (
        s * (1 + x * (1 - s))
        if activation == "silu"
        else s * (1 - s)
        if activation == "sigmoid"
        else torch.ones_like(x)
    )


def _factor(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def gated_norm(x: Tensor, z: Tensor, weight: Tensor | None, eps: float, gate: str) -> Tensor:
    normalized = wide(x) if weight is None else wide(x) * _factor(wide(x), eps) * wide(weight)
    return (normalized * activated(wide(z), gate)).to(x.dtype).contiguous()


def gradients(x: Tensor, z: Tensor, weight: Tensor | None, d_out: Tensor, eps: float, gate: str) -> list[Tensor]:
    """Those of x, z and the weight."""
    d_x, d_z, d_weight = wide(d_out) * activated(wide(z), gate), wide(d_out) * slope(wide(z), gate), x.new_empty(0)
    if weight is None:
        d_z = d_z * x
    else:
        factor = _factor(wide(x), eps)
        unit, d_unit = x * factor, d_x * weight
        d_z, d_weight = d_z * unit * weight, (d_x * unit).reshape(-1, len(weight)).sum(0).to(weight.dtype)
        d_x = factor * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))
    return [d_x.to(x.dtype).contiguous(), d_z.to(z.dtype).contiguous(), d_weight]
