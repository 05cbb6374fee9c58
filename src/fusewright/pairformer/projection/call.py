"""The operators' typed calls."""

from typing import NamedTuple

import torch
from torch import Tensor

WIDE = "q", "k", "v", "gate"


class Forward(NamedTuple):
    x: Tensor  # [rows, channels]
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    narrow: Tensor  # [heads, channels]. Its result is [heads, rows]
    q: Tensor | None  # this and the next three are [width, channels], and all or none are given
    k: Tensor | None
    v: Tensor | None
    gate: Tensor | None
    eps: float
    dtype: torch.dtype  # of the products' operands, and of the results
    full: bool  # whether products in fp32 keep all their bits


class Gradients(NamedTuple):
    """It gives x's gradient, the norm's result, and the gradients [2, channels] of the norm's weight and bias."""

    x: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    narrow: Tensor | None
    d_narrow: Tensor | None  # [rows, heads]
    wide: list[Tensor]  # each [width, channels]
    d_wide: list[Tensor]  # each [rows, width]
    eps: float
    dtype: torch.dtype
    full: bool


def wide_of(call: Forward) -> list[Tensor]:
    return [each for each in (call.q, call.k, call.v, call.gate) if each is not None]
