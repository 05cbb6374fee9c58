"""The operators' typed calls."""

from typing import NamedTuple

from torch import Tensor


class Forward(NamedTuple):
    values: Tensor  # [rows, width]. Operands and the result have its dtype
    logits: Tensor  # of the gate, like `values`
    gate_bias: Tensor | None
    out: Tensor  # [channels, width]
    out_bias: Tensor | None
    full: bool  # whether products in fp32 keep all their bits


class Gradients(NamedTuple):
    """It gives the gradients of the values and the logits, and the gated values."""

    values: Tensor
    logits: Tensor
    gate_bias: Tensor | None
    out: Tensor
    d_result: Tensor
    full: bool
