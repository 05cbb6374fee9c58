"""The causal convolution in plain PyTorch: the specification, and the CPU path.

A sequence's *history* is its initial state followed by its tokens. The final state is the end of that.
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusewright.gdn.norm.reference import activated, slope
from fusewright.gdn.recurrent.reference import wide

if TYPE_CHECKING:
    from fusewright.gdn.conv.api import Conv, ConvBackward


def _histories(
    x: Tensor, state: Tensor | None, cu_seqlens: Tensor | None, taps: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For the whole batch, or for each document: its rows of the states, its tokens, and its history."""
    spans = [(slice(None), slice(None))]
    if cu_seqlens is not None:
        spans = [(slice(n, n + 1), slice(*ends)) for n, ends in enumerate(itertools.pairwise(cu_seqlens.tolist()))]
    for rows, tokens in spans:
        own = wide(x[:, tokens])
        before = own.new_zeros(len(x), taps - 1, x.shape[2]) if state is None else state[rows].mT.to(own.dtype)
        yield rows, tokens, torch.cat([before, own], 1)


def _sums(history: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    length = history.shape[1] - weight.shape[1] + 1
    total = history[:, :length] * weight[:, 0]
    for tap in range(1, weight.shape[1]):
        total = total.addcmul(history[:, tap : tap + length], weight[:, tap])
    return total if bias is None else total + bias


def conv(call: "Conv") -> list[Tensor]:
    x, (channels, taps) = call.x.flatten(2), call.weight.shape
    sequences = len(x) if call.cu_seqlens is None else len(call.cu_seqlens) - 1
    out, final = x.new_zeros(x.shape), x.new_empty(sequences, channels, taps - 1)
    for rows, tokens, history in _histories(x, call.initial_state, call.cu_seqlens, taps):
        out[:, tokens] = activated(_sums(history, call.weight, call.bias), call.activation)
        final[rows] = history[:, 1 - taps :].mT
    return [out.view(call.x.shape), final]


def gradients(call: "ConvBackward") -> list[Tensor]:
    """Those of x, the weight, the bias and the initial state. That of a tensor which is not given is empty."""
    x, weight, bias, state, taps = call.x.flatten(2), call.weight, call.bias, call.initial_state, call.weight.shape[1]
    d_x, d_state = x.new_zeros(x.shape), x.new_empty(0) if state is None else state.new_empty(state.shape)
    d_weight, d_bias = wide(x.new_zeros(weight.shape)), wide(x.new_zeros(len(weight)))
    for rows, tokens, history in _histories(x, state, call.cu_seqlens, taps):
        d_sums = call.d_out[:, tokens].flatten(2) * slope(_sums(history, weight, bias), call.activation)
        d_history, length = torch.zeros_like(history), d_sums.shape[1]
        for tap in range(taps):
            d_history[:, tap : tap + length] += d_sums * weight[:, tap]
            d_weight[:, tap] += (d_sums * history[:, tap : tap + length]).sum((0, 1))
        d_bias += d_sums.sum((0, 1))
        if call.d_final is not None:
            d_history[:, 1 - taps :] += call.d_final[rows].mT
        d_x[:, tokens] = d_history[:, taps - 1 :]
        if state is not None:
            d_state[rows] = d_history[:, : taps - 1].mT
    d_bias = x.new_empty(0) if bias is None else d_bias.to(bias.dtype)
    return [d_x.view(call.x.shape), d_weight.to(weight.dtype), d_bias, d_state]
