"""The gate and the output projection in plain PyTorch."""

from torch import Tensor

from fusewright.pairformer import rows
from fusewright.pairformer.gate.call import Forward, Gradients


def _gate(call: Forward | Gradients) -> Tensor:
    logits = rows.wide(call.logits, call.values.dtype).contiguous()
    return (logits if call.gate_bias is None else logits + call.gate_bias.to(logits.dtype)).sigmoid()


def forward(call: Forward) -> list[Tensor]:
    return [rows.linear(_gate(call) * call.values, call.out, call.out_bias).to(call.values.dtype)]


def backward(call: Gradients) -> list[Tensor]:
    gate = _gate(call)
    d_values = gate * rows.linear(call.d_result.to(gate.dtype), call.out.T)
    return [each.to(call.values.dtype) for each in (d_values, d_values * call.values * (1 - gate), gate * call.values)]
