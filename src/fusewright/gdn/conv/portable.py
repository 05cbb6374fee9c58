"""The causal convolution and its backward.

A program has BLOCK_C channels of one *piece*: up to PIECE consecutive tokens of one sequence. It walks along them with
the last inputs in registers, and loads UNROLL tokens at a time. A sequence's first piece, which even an empty one has,
also serves its states. In the backward each piece leaves its part of the weight's and the bias's gradients, and a
second kernel adds up the parts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn import sums
from fusewright.gdn.activations import activated, slope
from fusewright.gdn.chunk.api import MAX_TOKENS
from fusewright.gdn.chunk.common import locate_chunk, zero_padding
from fusewright.gdn.conv.api import Conv, ConvBackward
from fusewright.gdn.recurrent.device import view
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div
from fusewright.runtime.target import Target


@triton.jit
def _locate(piece, cu_seqlens, sequences, tokens, PIECE: tl.constexpr):
    """A piece's sequence, which is negative if it has none; its row of the batch, start and length; and the piece's
    first token in it. Last comes a factor for the results: 1, or NaN if a boundary is outside the tensor.
    """
    if cu_seqlens is None:
        per_row = tl.maximum(tl.cdiv(tokens, PIECE), 1)
        found = piece // per_row, piece // per_row, 0, tokens, piece % per_row * PIECE, 1.0
    else:
        span, first = locate_chunk(cu_seqlens, piece, sequences, tokens, PIECE)
        first -= span.start
        sequence, factor = piece - span.start // PIECE - first // PIECE, tl.where(span.is_valid, 1.0, float("nan"))
        found = sequence, span.batch, span.start, span.end - span.start, first, factor
    return found


@triton.jit
def _tokens_of(source, row, start, channels, DIM: tl.constexpr):
    """Pointers to a sequence's first token, and the stride to the next."""
    first = source[0] + row.to(tl.int64) * source[1] + tl.cast(start, tl.int64) * source[2]
    return first + (channels // DIM).to(tl.int64) * source[3] + channels % DIM, source[2]


@triton.jit
def _token(tokens, at, live):
    return tl.load(tokens[0] + tl.cast(at, tl.int64) * tokens[1], live, other=0.0).to(tl.float32)


@triton.jit
def _history(inputs, state, at, length, channels, live, TAPS: tl.constexpr):
    """The input at a position of the sequence, which for a negative one is in its initial state."""
    found = _token(inputs, at, live & (at >= 0) & (at < length))
    if state is not None:
        found += tl.load(state + channels * (TAPS - 1) + (at + TAPS - 1), live & (at < 0), other=0.0).to(tl.float32)
    return found


@triton.jit
def _weights(weight, bias, channels, live, TAPS: tl.constexpr):
    taps = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight + channels * TAPS + tap, live, other=0.0).to(tl.float32),)
    return taps, 0.0 if bias is None else tl.load(bias + channels, live, other=0.0).to(tl.float32)


@triton.jit
def _weighted(window, taps, total, TAPS: tl.constexpr):
    for tap in tl.static_range(TAPS):
        total += window[tap] * taps[tap]
    return total


@triton.jit(do_not_specialize=["sequences", "tokens"])
def conv_forward(
    x, weight, bias, initial_state, cu_seqlens, out, final_state, sequences, tokens,
    CHANNELS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr, PIECE: tl.constexpr, UNROLL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    channels = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    sequence, row, start, length, first, factor = _locate(
        tl.program_id(0) // BLOCKS, cu_seqlens, sequences, tokens, PIECE
    )
    live, own_state = (channels < CHANNELS) & (sequence >= 0), sequence.to(tl.int64) * (CHANNELS * (TAPS - 1))
    inputs = _tokens_of(x, row, start, channels, DIM)
    state = None if initial_state is None else initial_state + own_state
    taps, offset = _weights(weight, bias, channels, live, TAPS)
    window = ()
    for tap in tl.static_range(TAPS - 1):
        window += (_history(inputs, state, first + (tap - TAPS + 1), length, channels, live, TAPS),)

    outputs, end = out + (row.to(tl.int64) * tokens + start) * CHANNELS + channels, tl.minimum(first + PIECE, length)
    for at in range(first, end, UNROLL):
        loaded = ()
        for ahead in tl.static_range(UNROLL):
            loaded += (_token(inputs, at + ahead, live & (at + ahead < end)),)
        for ahead in tl.static_range(UNROLL):
            recent = window + (loaded[ahead],)  # noqa: RUF005
            found = activated(_weighted(recent, taps, offset, TAPS), ACTIVATION) * factor
            is_due = live & (at + ahead < end)
            tl.store(outputs + tl.cast(at + ahead, tl.int64) * CHANNELS, found.to(out.dtype.element_ty), is_due)
            window = recent[1:]

    if first == 0:
        for column in tl.static_range(TAPS - 1):
            last = _history(inputs, state, length + (column - TAPS + 1), length, channels, live, TAPS) * factor
            tl.store(final_state + own_state + channels * (TAPS - 1) + column, last.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def conv_backward(
    x, weight, bias, initial_state, cu_seqlens, d_out, d_final, d_x, d_initial, parts, sequences, tokens,
    CHANNELS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr, PIECE: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    """An input's gradient is whole TAPS − 1 tokens later, so a program walks that far past its piece."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    piece, channels = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    sequence, row, start, length, first, factor = _locate(piece, cu_seqlens, sequences, tokens, PIECE)
    live, own_state = (channels < CHANNELS) & (sequence >= 0), sequence.to(tl.int64) * (CHANNELS * (TAPS - 1))
    inputs, incoming = _tokens_of(x, row, start, channels, DIM), _tokens_of(d_out, row, start, channels, DIM)
    state = None if initial_state is None else initial_state + own_state
    taps, offset = _weights(weight, bias, channels, live, TAPS)
    zeros = tl.zeros([BLOCK_C], tl.float32)
    window, pending, d_taps, d_bias = (), (), (zeros,), zeros  # `pending` has the gradients so far of `window`
    for tap in tl.static_range(TAPS - 1):
        window += (_history(inputs, state, first + (tap - TAPS + 1), length, channels, live, TAPS),)
        pending += (zeros,)
        d_taps += (zeros,)

    outputs, end = d_x + (row.to(tl.int64) * tokens + start) * CHANNELS + channels, tl.minimum(first + PIECE, length)
    for at in range(first, end + TAPS - 1, UNROLL):
        loaded = ()
        for ahead in tl.static_range(UNROLL):
            is_token = live & (at + ahead < length)
            loaded += ((_token(inputs, at + ahead, is_token), _token(incoming, at + ahead, is_token)),)
        for ahead in tl.static_range(UNROLL):
            recent, d_sum = window + (loaded[ahead][0],), loaded[ahead][1] * factor  # noqa: RUF005
            if ACTIVATION != "none":
                d_sum *= slope(_weighted(recent, taps, offset, TAPS), ACTIVATION)
            own = tl.where(at + ahead < end, d_sum, 0.0)
            grown, d_recent = (), ()
            for tap in tl.static_range(TAPS):
                grown += (d_taps[tap] + own * recent[tap],)
                d_recent += (d_sum * taps[tap] if tap == TAPS - 1 else pending[tap % (TAPS - 1)] + d_sum * taps[tap],)
            window, pending, d_taps, d_bias = recent[1:], d_recent[1:], grown, d_bias + own

            whole, position = d_recent[0], at + (ahead - TAPS + 1)
            if d_final is not None:
                column = at + ahead - length
                in_final = live & (column >= 0) & (column < TAPS - 1)
                whole += tl.load(d_final + own_state + channels * (TAPS - 1) + column, in_final, other=0.0)
            is_due = live & (position >= first) & (position < end)
            tl.store(outputs + tl.cast(position, tl.int64) * CHANNELS, whole.to(d_x.dtype.element_ty), is_due)
            if initial_state is not None and ahead < TAPS - 1:
                target = d_initial + own_state + channels * (TAPS - 1) + ahead
                tl.store(target, whole.to(d_initial.dtype.element_ty), live & (at == 0))

    own_parts = parts + piece.to(tl.int64) * ((TAPS + (bias is not None)) * CHANNELS) + channels
    for row_of_parts in tl.static_range(TAPS):
        tl.store(own_parts + row_of_parts * CHANNELS, d_taps[row_of_parts], channels < CHANNELS)
    if bias is not None:
        tl.store(own_parts + TAPS * CHANNELS, d_bias, channels < CHANNELS)


class Config(NamedTuple):
    block_c: int
    piece: int
    unroll: int  # at least the number of taps less 1
    num_warps: int


def unsupported(call: Conv | ConvBackward, target: Target) -> str | None:
    return f"a row of x has more than {MAX_TOKENS} tokens" if call.x.shape[1] > MAX_TOKENS else None


def choose(call: Conv | ConvBackward, target: Target) -> Config:
    if isinstance(call, Conv):
        return Config(512, 16, 16, 4)
    return Config(512, 128 - (call.weight.shape[1] - 1), 8, 4)


def _by_head(plan: Plan, tensor: Tensor) -> tuple[Any, ...]:
    """With contiguous heads, and its other strides."""
    tensor = tensor if tensor.stride(-1) == 1 else plan.copy(tensor)
    return view(tensor if tensor.dim() == 4 else tensor[:, :, None])[:4]


def build(plan: Plan, call: Conv | ConvBackward, config: Config) -> None:
    (sequences, tokens), (channels, taps) = call.x.shape[:2], call.weight.shape
    pieces = sequences * max(1, ceil_div(tokens, config.piece))
    if call.cu_seqlens is not None:
        sequences = len(call.cu_seqlens) - 1
        pieces = tokens // config.piece + sequences if sequences else 0
    small = {name: getattr(call, name) for name in ("weight", "bias", "initial_state", "cu_seqlens")}
    common: dict[str, Any] = dict(
        {name: None if each is None else plan.contiguous(each) for name, each in small.items()},
        x=_by_head(plan, call.x), sequences=sequences, tokens=tokens,
        CHANNELS=channels, DIM=call.x.shape[-1], TAPS=taps, ACTIVATION=call.activation,
        BLOCK_C=config.block_c, PIECE=config.piece, UNROLL=config.unroll, num_warps=config.num_warps,
    )  # fmt: skip
    zero_padding(plan, common["cu_seqlens"], plan.outputs[0])
    grid = (pieces * ceil_div(channels, config.block_c),)
    if isinstance(call, Conv):
        pdl = plan.target.has_pdl
        plan.launch(conv_forward, grid, pdl=pdl, out=plan.outputs[0], final_state=plan.outputs[1], PDL=pdl, **common)
        return
    d_x, d_weight, d_bias, d_initial = plan.outputs
    parts = plan.empty((pieces, taps + (call.bias is not None), channels), torch.float32)
    plan.launch(
        conv_backward, grid, **common,
        d_out=_by_head(plan, call.d_out), d_final=None if call.d_final is None else plan.contiguous(call.d_final),
        d_x=d_x, d_initial=d_initial, parts=parts,
    )  # fmt: skip
    sums.add_up(plan, parts[:, :taps], d_weight.T)
    if call.bias is not None:
        sums.add_up(plan, parts[:, taps:], d_bias[None])
