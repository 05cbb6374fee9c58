"""A packed linear layer plus a low-rank term, with its gradients written out.

Each low-rank product adds to the large one in place. Autograd would write it, scale it and add it, in three passes
over the activations, and would first copy them to an fp32 adapter's dtype.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright import moe
from fusewright.moe.gemm.api import linear_gradient
from fusewright.runtime import autocast


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _product(
    x: Tensor, weight: moe.PackedWeight, bias: Tensor | None, inner: Tensor, b: Tensor, scale: float
) -> Tensor:
    out = moe.linear(x, weight, bias)
    _rows(out).addmm_(inner, b.T, alpha=scale)
    return out


class _Gradients(torch.autograd.Function):
    """Saves all that the backward pass needs, and returns a stand-in for the result, which has no memory.

    Gradient checkpointing stops recomputing at the last tensor that is saved, so it skips a block's last large product.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, a: Tensor, b: Tensor, known: Any) -> Tensor:
        ctx.weight, ctx.scale, saved = known
        ctx.is_dropped, ctx.shape = dropped is not None, x.shape
        ctx.save_for_backward(x if dropped is None else dropped, *saved)
        return x.new_empty(()).expand(*x.shape[:-1], len(b))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (source, inner, a, b), needed, gradient = ctx.saved_tensors, ctx.needs_input_grad, _rows(gradient)
        with torch.autocast(gradient.device.type, enabled=False):
            to_inner = torch.addmm(inner, gradient, b, beta=0, alpha=ctx.scale)
            to_x = linear_gradient(gradient, ctx.weight).view(ctx.shape) if needed[0] else None
            if to_x is not None and not ctx.is_dropped:
                _rows(to_x).addmm_(to_inner, a)
            to_dropped = (to_inner @ a).view(ctx.shape) if needed[1] else None
            to_a = to_inner.T @ _rows(source) if needed[2] else None
            to_b = torch.addmm(b, gradient.T, inner, beta=0, alpha=ctx.scale) if needed[3] else None
        return to_x, to_dropped, to_a, to_b, None


class _Result(torch.autograd.Function):
    """Computes the result, and hands its gradient to the stand-in."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, known: Any) -> Tensor:
        return _product(*known)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def adapted_linear(
    x: Tensor, weight: moe.PackedWeight, bias: Tensor | None, a: Tensor, b: Tensor, scale: float,
    dropped: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`moe.linear(x, weight, bias) + scale × dropped @ a.T @ b.T`, all in the dtype of x, or in that of autocast.

    Args:
        a, b: [rank, K] and [N, rank], in any floating-point dtype.
        dropped: x after dropout. By default x.
    """
    x, dropped = autocast.cast(x), None if dropped is None else autocast.cast(dropped)
    cast_a, cast_b = a.detach().to(x.dtype), b.detach().to(x.dtype)
    inner = _rows((x if dropped is None else dropped).detach()) @ cast_a.T
    known = x.detach(), weight, bias, inner, cast_b, scale
    if not torch.is_grad_enabled():
        return _product(*known)
    return _Result.apply(_Gradients.apply(x, dropped, a, b, (weight, scale, (inner, cast_a, cast_b))), known)
