"""The norm and its projections in plain PyTorch."""

import torch
from torch import Tensor

from fusewright.pairformer import rows
from fusewright.pairformer.projection.call import WIDE, Forward, Gradients, wide_of


def forward(call: Forward) -> list[Tensor]:
    x = rows.normalised(rows.wide(call.x, call.dtype), call.norm_weight, call.norm_bias, call.eps)
    wide = [rows.linear(x, weight) for weight in wide_of(call)] or [x.new_empty(0) for _ in WIDE]
    narrow = rows.linear(x, call.narrow).T.clone(memory_format=torch.contiguous_format)
    return [each.to(call.dtype) for each in (narrow, *wide)]


def backward(call: Gradients) -> list[Tensor]:
    x = rows.wide(call.x, call.dtype).contiguous()
    d_normed = torch.zeros_like(x)
    for weight, d_result in zip([call.narrow, *call.wide], [call.d_narrow, *call.d_wide], strict=True):
        if weight is not None and d_result is not None:
            d_normed += rows.linear(d_result.to(x.dtype).contiguous(), weight.T)
    centred = x - x.mean(1, keepdim=True)
    factor = (centred.square().mean(1, keepdim=True) + call.eps).rsqrt()
    unit = centred * factor
    d_unit = d_normed if call.norm_weight is None else d_normed * call.norm_weight.to(x.dtype)
    d_x = factor * (d_unit - d_unit.mean(1, keepdim=True) - unit * (d_unit * unit).mean(1, keepdim=True))
    normed = rows.normalised(x, call.norm_weight, call.norm_bias, call.eps)
    return [d_x.to(call.x.dtype), normed.to(call.dtype), torch.stack([(d_normed * unit).sum(0), d_normed.sum(0)])]
