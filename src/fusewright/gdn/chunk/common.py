"""What the kernels of every backend share: where a sequence lies, and its gates. Importing this needs Triton.

The device functions make no tensor of their own, so Gluon kernels call them too, in any layout.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk import reference
from fusewright.gdn.chunk.api import Call, sequences_of
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div

LOG2_E = tl.constexpr(math.log2(math.e))
L2NORM_EPS = tl.constexpr(reference.L2NORM_EPS)
MIN_LOG_DECAY = tl.constexpr(reference.MIN_LOG_DECAY)
BATCH_STRIDE_UNIT = tl.constexpr(16)  # a gate's batch stride comes times this, so that no length compiles anew
ZEROED_AT_ONCE = tl.constexpr(2048)


class Gates(NamedTuple):
    """A kernel's argument. The last three may be None."""

    g: Any
    beta: Any
    g_strides: Any
    beta_strides: Any
    a_log: Any
    dt_bias: Any
    max_beta: Any


class Span(NamedTuple):
    """A sequence: the tokens from `start` up to `end` in one row of the batch."""

    batch: Any
    start: Any
    end: Any
    is_valid: Any  # false if cu_seqlens had to be clamped


def gates_of(plan: Plan, call: Call) -> Gates:
    strides = [(t.stride(0) * BATCH_STRIDE_UNIT.value, *t.stride()[1:]) for t in (call.g, call.beta)]
    a_log, dt_bias = (t if t is None else plan.contiguous(t) for t in (call.a_log, call.dt_bias))
    return Gates(call.g, call.beta, strides[0], strides[1], a_log, dt_bias, call.max_beta or None)


def boundaries_of(plan: Plan, call: Call) -> Tensor | None:
    return None if call.cu_seqlens is None else plan.contiguous(call.cu_seqlens)


def chunk_slots(call: Call, chunk: int) -> int:
    """How many numbers `locate_chunk` has. With cu_seqlens, some of them have no chunk."""
    batch, tokens = call.q.shape[:2]
    return batch * ceil_div(tokens, chunk) if call.cu_seqlens is None else tokens // chunk + sequences_of(call)


@triton.jit
def _clamped(boundary, least, most):
    return tl.minimum(tl.maximum(boundary, least), most).to(tl.int32)


@triton.jit
def span_of(cu_seqlens, sequence, tokens):
    if cu_seqlens is None:
        span = Span(sequence, tokens * 0, tokens, tokens >= 0)
    else:
        given_start, given_end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
        start = _clamped(given_start, 0, tokens)
        end = _clamped(given_end, start, tokens)
        span = Span(sequence * 0, start, end, (start == given_start) & (end == given_end))
    return span


@triton.jit
def locate_chunk(cu_seqlens, slot, sequences, tokens, CHUNK: tl.constexpr):
    """The span of a chunk's sequence, and the chunk's first token, which is past the span's end if there is no chunk.

    The chunks of packed sequence n have the slots from cu_seqlens[n] // CHUNK + n on, which needs no prefix sum.
    """
    if cu_seqlens is None:
        chunks = (tokens + CHUNK - 1) // CHUNK
        span, first = span_of(cu_seqlens, slot // chunks, tokens), slot % chunks * CHUNK
    else:
        low, high = sequences * 0, sequences
        while high - low > 1:
            middle = (low + high) // 2
            is_later = _clamped(tl.load(cu_seqlens + middle), 0, tokens) // CHUNK + middle > slot
            low, high = tl.where(is_later, low, middle), tl.where(is_later, middle, high)
        span = span_of(cu_seqlens, low, tokens)
        index = slot - span.start // CHUNK - low
        first = tl.where(index < 0, span.end, span.start + index * CHUNK)
    return span, first


@triton.jit
def _load_gate(tensor, strides, batch, head, tokens, present):
    start = batch.to(tl.int64) * (strides[0] // BATCH_STRIDE_UNIT) + head.to(tl.int64) * strides[2]
    return tl.load(tensor + start + tokens.to(tl.int64) * strides[1], present, 0.0)


@triton.jit
def load_gates(gates, batch, head, tokens, present):
    """g and beta as they are stored."""
    g = _load_gate(gates.g, gates.g_strides, batch, head, tokens, present)
    return g, _load_gate(gates.beta, gates.beta_strides, batch, head, tokens, present)


@triton.jit
def softplus(x):
    """The series keeps a small result's relative accuracy, which log(1 + e) loses."""
    e = tl.exp(-tl.abs(x))
    series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * 0.25)))
    return tl.where(x > 0.0, x, 0.0) + tl.where(e < 0.05, series, tl.log(1.0 + e))


@triton.jit
def activate_gates(gates, head, g, beta, present):
    """The clamped natural log of the decay, and beta, in fp32. Both are 0 where there is no token."""
    g, beta = g.to(tl.float32), beta.to(tl.float32)
    if gates.a_log is not None:
        if gates.dt_bias is not None:
            g += tl.load(gates.dt_bias + head).to(tl.float32)
        g = -tl.exp(tl.load(gates.a_log + head).to(tl.float32)) * softplus(g)
    if gates.max_beta is not None:
        beta = gates.max_beta / (1.0 + tl.exp(-beta))
    g = tl.where(g < MIN_LOG_DECAY, MIN_LOG_DECAY, g)  # unlike a maximum, this keeps a NaN
    return tl.where(present, g, 0.0), tl.where(present, beta, 0.0)


@triton.jit
def inverse_norm(sum_of_squares):
    return tl.rsqrt(sum_of_squares + L2NORM_EPS)


@triton.jit
def _zero_range(flat, start, end):
    for first in range(start + tl.program_id(0) * ZEROED_AT_ONCE, end, tl.num_programs(0) * ZEROED_AT_ONCE):
        places = first + tl.arange(0, ZEROED_AT_ONCE)
        tl.store(flat + places, 0.0, places < end)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def gdn_zero_padding(tensors, widths, cu_seqlens, sequences, tokens, PDL: tl.constexpr):
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    start = _clamped(tl.load(cu_seqlens), 0, tokens).to(tl.int64)
    end = _clamped(tl.load(cu_seqlens + sequences), 0, tokens).to(tl.int64)
    for place in tl.static_range(len(tensors)):
        _zero_range(tensors[place], start * 0, start * widths[place])
        _zero_range(tensors[place], end * widths[place], tokens.to(tl.int64) * widths[place])


def zero_padding(plan: Plan, cu_seqlens: Tensor | None, *tensors: Tensor) -> None:
    """Adds a step that zeroes the tokens in no sequence, in contiguous tensors [1, tokens, ...]."""
    if cu_seqlens is not None and tensors[0].numel():
        plan.launch(
            gdn_zero_padding,
            (plan.target.num_sms,),
            tensors=tensors,
            widths=tuple(tensor[0, 0].numel() for tensor in tensors),
            cu_seqlens=cu_seqlens,
            sequences=len(cu_seqlens) - 1,
            tokens=tensors[0].shape[1],
            PDL=plan.target.has_pdl,
            pdl=plan.target.has_pdl,
        )
