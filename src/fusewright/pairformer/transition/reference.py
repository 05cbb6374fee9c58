"""The transition in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.pairformer import rows
from fusewright.pairformer.transition.call import Forward, Gradients


def _projections(call: Forward | Gradients) -> tuple[Tensor, Tensor | None]:
    x = rows.normalised(rows.wide(call.x, call.dtype), call.norm_weight, call.norm_bias, call.eps)
    return rows.linear(x, call.up, call.up_bias), None if call.gate is None else rows.linear(
        x, call.gate, call.gate_bias
    )


def forward(call: Forward) -> list[Tensor]:
    up, gate = _projections(call)
    update = rows.linear(up.relu() if gate is None else functional.silu(gate) * up, call.out, call.out_bias)
    if call.mask is not None:
        update *= call.mask[:, None]
    return [(update + call.x if call.residual else update).to(call.out_dtype)]


def backward(call: Gradients) -> list[Tensor]:
    up, gate = _projections(call)
    d_hidden = rows.linear(call.d_update.to(up.dtype), call.out.T)
    if gate is None:
        results = up.relu(), torch.where(up <= 0, 0, d_hidden), up.new_empty(0)
    else:
        sigmoid, silu = gate.sigmoid(), functional.silu(gate)
        results = silu * up, d_hidden * silu, d_hidden * up * (sigmoid + silu * (1 - sigmoid))
    return [each.to(call.dtype) for each in results]
