"""The operators' typed calls, and the order of their results in memory."""

from typing import NamedTuple

from torch import Tensor


class Forward(NamedTuple):
    q: Tensor  # [batch, rows, heads, queries, dim]
    k: Tensor  # [batch, rows, heads, keys, dim]
    v: Tensor
    bias: Tensor  # [batch, 1, heads, queries, keys]
    mask: Tensor | None  # [batch, rows, 1, 1, keys], where the first two may be 1
    scale: float
    full: bool  # whether products of fp32 tensors keep all their bits
    by_columns: bool  # whether the results are stored [batch, tokens, rows, heads, dim], and not with rows first


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    mask: Tensor | None
    out: Tensor  # this and d_out are in the stored order
    lse: Tensor  # [batch, rows, heads, queries]
    d_out: Tensor
    scale: float
    full: bool
    by_columns: bool


Call = Forward | Gradients


def width_of(call: Call) -> int:
    """The head dim, padded to a tile's side."""
    return max(16, 1 << (call.q.shape[4] - 1).bit_length())


def as_stored(tensor: Tensor, by_columns: bool) -> Tensor:
    """A view of [batch, rows, heads, tokens, dim] with its dimensions in the order in which results are stored."""
    return tensor.permute(0, 3, 1, 2, 4) if by_columns else tensor.transpose(2, 3)


def as_given(tensor: Tensor, by_columns: bool) -> Tensor:
    """The inverse of `as_stored`."""
    return tensor.permute(0, 2, 3, 1, 4) if by_columns else tensor.transpose(2, 3)
