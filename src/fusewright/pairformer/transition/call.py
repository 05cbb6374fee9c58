"""The transition's weights, and the operators' typed calls."""

from typing import NamedTuple

import torch
from torch import Tensor


class TransitionWeights(NamedTuple):
    """As `nn.Linear` and `nn.LayerNorm` hold them, for C channels and a hidden width H."""

    up: Tensor  # [H, C]
    out: Tensor  # [C, H]
    gate: Tensor | None = None  # [H, C]. With it the activation is SwiGLU, and without it ReLU
    up_bias: Tensor | None = None
    out_bias: Tensor | None = None
    gate_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None


class Forward(NamedTuple):
    x: Tensor  # [rows, channels]
    mask: Tensor | None  # [rows]
    up: Tensor  # from here to the options: the fields of `TransitionWeights`
    out: Tensor
    gate: Tensor | None
    up_bias: Tensor | None
    out_bias: Tensor | None
    gate_bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    dtype: torch.dtype  # of the products' operands
    full: bool  # whether products in fp32 keep all their bits
    residual: bool
    out_dtype: torch.dtype


class Gradients(NamedTuple):
    """It gives the activation, and the gradients of the two projections that go into it. ReLU's second is empty."""

    x: Tensor
    d_update: Tensor  # the gradient of the last projection, in `dtype`
    up: Tensor
    out: Tensor
    gate: Tensor | None
    up_bias: Tensor | None
    gate_bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    dtype: torch.dtype
    full: bool
