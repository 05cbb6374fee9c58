"""The forward in two kernels. docs/design/gdn.md has the formulas.

`gdn_prepare` has a program for each chunk and value head, and makes what does not need the state: a few factors for
each token, and the two lower triangular matrices that turn the chunk's errors E = V − K Sᵀ into its updates and into
its outputs. They share one square of 16-bit words. The outputs' is on and below the diagonal, in the inputs' dtype.
The updates', whose diagonal is 1, is above it, transposed and in fp16.
`gdn_scan` has a program for each sequence, value head and `block_v` rows of the state, which stay in registers while
it goes through the chunks. So no chunk's state is written to memory.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk import common
from fusewright.gdn.chunk.api import Chunk, sequences_of
from fusewright.gdn.chunk.portable.config import Config
from fusewright.gdn.chunk.portable.inverse import invert
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div

FROM_START, TO_END, K_NORMS, Q_NORMS = map(tl.constexpr, range(4))  # the rows of `vectors`
_SIZES = ["sequences", "tokens", "heads", "group"]


class Spec(NamedTuple):
    """What the kernels are compiled for."""

    key_dim: int
    value_dim: int
    chunk: int
    block_k: int
    block_v: int
    l2norm: bool
    pdl: bool


@triton.jit
def _load(tensor, strides, batch, head, rows, present, columns, DIM: tl.constexpr):
    """A tile of one head of a tensor [batch, tokens, heads, DIM], with zeros where there is nothing."""
    start = tensor + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    return tl.load(
        start + rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[3], present & (columns < DIM), 0.0
    )


@triton.jit
def _load_rows(tensor, strides, batch, head, rows, present, columns, DIM: tl.constexpr):
    return _load(tensor, strides, batch, head, rows[:, None], present[:, None], columns[None, :], DIM)


@triton.jit
def _inverse_norms(rows):
    rows = rows.to(tl.float32)
    return common.inverse_norm(tl.sum(rows * rows, 1))


@triton.jit
def _scratch_of(squares, vectors, batch, head, heads, tokens, SPEC: tl.constexpr):
    """Where a head's first token lies in `squares` [B, heads, T, chunk] and `vectors` [B, heads, 2 or 4, T]."""
    start = (batch.to(tl.int64) * heads + head) * tokens
    return squares + start * SPEC.chunk, vectors + start * (4 if SPEC.l2norm else 2)


@triton.jit(do_not_specialize=_SIZES)
def gdn_prepare(
    q, k, q_strides, k_strides, gates, cu_seqlens, squares, vectors, scale, sequences, tokens, heads, group,
    SPEC: tl.constexpr,
):  # fmt: skip
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    head, own, columns = tl.program_id(0) % heads, tl.arange(0, SPEC.chunk), tl.arange(0, SPEC.block_k)
    span, first = common.locate_chunk(cu_seqlens, tl.program_id(0) // heads, sequences, tokens, SPEC.chunk)
    if first < span.end:
        rows, step = first + own, tokens.to(tl.int64)
        present = rows < span.end
        squares, vectors = _scratch_of(squares, vectors, span.batch, head, heads, tokens, SPEC)
        keys = _load_rows(k, k_strides, span.batch, head // group, rows, present, columns, SPEC.key_dim)
        g, beta = common.load_gates(gates, span.batch, head, rows, present)
        g, weights = common.activate_gates(gates, head, g, beta, present)
        sums = tl.cumsum(g * common.LOG2_E, 0)
        queries = _load_rows(q, q_strides, span.batch, head // group, rows, present, columns, SPEC.key_dim)
        k_norms, q_norms = tl.full([SPEC.chunk], 1.0, tl.float32), tl.full([SPEC.chunk], 1.0, tl.float32)
        if SPEC.l2norm:
            k_norms, q_norms = _inverse_norms(keys), _inverse_norms(queries)
            tl.store(vectors + K_NORMS * step + rows, k_norms, present)
            tl.store(vectors + Q_NORMS * step + rows, q_norms, present)
        weights *= k_norms
        total = tl.sum(tl.where(own == SPEC.chunk - 1, sums, 0.0))
        tl.store(vectors + FROM_START * step + rows, tl.exp2(sums), present)
        tl.store(vectors + TO_END * step + rows, weights * tl.exp2(total - sums), present)

        is_lower = own[:, None] >= own[None, :]
        decays = tl.where(is_lower, tl.exp2(sums[:, None] - sums[None, :]) * weights[None, :], 0.0)
        inverse = invert(tl.dot(keys, tl.trans(keys)) * decays * k_norms[:, None]).to(tl.float16)
        scores = tl.dot(queries, tl.trans(keys)) * decays
        peaks = tl.maximum(tl.max(tl.abs(scores), 1), 1e-30)  # each row is scaled into the range of fp16
        to_outputs = tl.dot((scores * (1.0 / peaks)[:, None]).to(tl.float16), inverse)
        to_outputs = (to_outputs * (peaks * q_norms * scale)[:, None]).to(keys.dtype)
        square = tl.where(is_lower, to_outputs.to(tl.int16, bitcast=True), tl.trans(inverse).to(tl.int16, bitcast=True))
        tl.store(squares + rows.to(tl.int64)[:, None] * SPEC.chunk + own[None, :], square, present[:, None])


@triton.jit
def _remainder(matrix):
    """What rounding to bf16 loses."""
    return (matrix.to(tl.float32) - matrix.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _scan_chunk(inputs, scratch, out, place, first, state, scale, LAST: tl.constexpr, SPEC: tl.constexpr):
    """No later token mends the last chunk's rounding errors, so in bf16 its updates get twice the bits."""
    q, k, v, q_strides, k_strides, v_strides = inputs
    squares, vectors = scratch
    span, head, key_head, heads, step, values = place
    own, columns = tl.arange(0, SPEC.chunk), tl.arange(0, SPEC.block_k)
    rows = first + own
    present = rows < span.end if LAST else own >= 0
    queries = _load_rows(q, q_strides, span.batch, key_head, rows, present, columns, SPEC.key_dim)
    keys = _load_rows(k, k_strides, span.batch, key_head, rows, present, columns, SPEC.key_dim)
    if LAST:
        keys_across = tl.trans(keys)
    else:  # Triton would not prefetch a tile that it must read both ways
        keys_across = _load(
            k, k_strides, span.batch, key_head, rows[None, :], present[None, :], columns[:, None], SPEC.key_dim
        )
    given = _load_rows(v, v_strides, span.batch, head, rows, present, values, SPEC.value_dim)
    square = tl.load(squares + rows.to(tl.int64)[:, None] * SPEC.chunk + own[None, :], present[:, None], 0)
    decay = tl.load(vectors + FROM_START * step + tl.minimum(first + SPEC.chunk, span.end) - 1)
    to_end = tl.load(vectors + TO_END * step + rows, present, 0.0)
    k_factors = tl.load(vectors + FROM_START * step + rows, present, 0.0)
    q_factors = k_factors * scale
    if SPEC.l2norm:
        k_factors *= tl.load(vectors + K_NORMS * step + rows, present, 0.0)
        q_factors *= tl.load(vectors + Q_NORMS * step + rows, present, 0.0)

    is_lower = own[:, None] >= own[None, :]
    narrow_state = state.to(keys.dtype)
    errors = (given.to(tl.float32) - tl.dot(keys, narrow_state) * k_factors[:, None]).to(keys.dtype)
    to_outputs = tl.where(is_lower, square, 0).to(tl.int16).to(keys.dtype, bitcast=True)
    result = tl.dot(to_outputs, errors, tl.dot(queries, narrow_state) * q_factors[:, None])
    starts = ((span.batch * step + rows) * heads + head) * SPEC.value_dim
    inside = present[:, None] & (values < SPEC.value_dim)[None, :]
    tl.store(out + starts[:, None] + values[None, :], result.to(keys.dtype), inside)

    inverse = tl.trans(tl.where(is_lower, 0, square).to(tl.int16).to(tl.float16, bitcast=True))
    updates = tl.dot(inverse.to(keys.dtype), errors, errors.to(tl.float32))
    state *= decay
    if LAST and keys.dtype == tl.bfloat16:
        updates = tl.dot(_remainder(inverse), errors, updates)
        state = tl.dot(keys_across, _remainder(updates * to_end[:, None]), state)
    state = tl.dot(keys_across, (updates * to_end[:, None]).to(keys.dtype), state)
    return state


@triton.jit
def _state_places(number, values, SPEC: tl.constexpr):
    return (number.to(tl.int64) * SPEC.value_dim + values[None, :]) * SPEC.key_dim + tl.arange(0, SPEC.block_k)[:, None]


@triton.jit(do_not_specialize=_SIZES[1:])
def gdn_scan(
    q, k, v, q_strides, k_strides, v_strides, cu_seqlens, squares, vectors, initial_state, out, final_state,
    scale, tokens, heads, group, SPEC: tl.constexpr,
):  # fmt: skip
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    BLOCKS: tl.constexpr = (SPEC.value_dim + SPEC.block_v - 1) // SPEC.block_v
    number, step = tl.program_id(0) // BLOCKS, tokens.to(tl.int64)
    head, span = number % heads, common.span_of(cu_seqlens, number // heads, tokens)
    columns = tl.arange(0, SPEC.block_k)
    values = tl.program_id(0) % BLOCKS * SPEC.block_v + tl.arange(0, SPEC.block_v)
    squares, vectors = _scratch_of(squares, vectors, span.batch, head, heads, tokens, SPEC)

    # The state is held transposed, as the right operand of the products.
    in_state = (columns < SPEC.key_dim)[:, None] & (values < SPEC.value_dim)[None, :]
    if initial_state is None:
        state = tl.zeros([SPEC.block_k, SPEC.block_v], tl.float32)
    else:
        state = tl.load(initial_state + _state_places(number, values, SPEC), in_state, 0.0)
    state = tl.where(span.is_valid, state, float("nan"))

    inputs, scratch = (q, k, v, q_strides, k_strides, v_strides), (squares, vectors)
    place = span, head, head // group, heads, step, values
    for first in range(span.start, span.end - SPEC.chunk, SPEC.chunk):
        state = _scan_chunk(inputs, scratch, out, place, first, state, scale, False, SPEC)
    if span.start < span.end:
        last = span.end - 1 - (span.end - 1 - span.start) % SPEC.chunk
        state = _scan_chunk(inputs, scratch, out, place, last, state, scale, True, SPEC)
    places = _state_places(number, values + (heads >> 31), SPEC)  # made anew, since they would spill
    tl.store(final_state + places, state, in_state)


def build(plan: Plan, call: Chunk, config: Config) -> None:
    (batch, tokens, key_heads, key_dim), (heads, value_dim) = call.q.shape, call.v.shape[2:]
    (out, final_state), sequences, pdl = plan.outputs, sequences_of(call), plan.target.has_pdl
    cu_seqlens = common.boundaries_of(plan, call)
    shared: dict[str, Any] = dict(
        q=call.q,
        k=call.k,
        q_strides=call.q.stride(),
        k_strides=call.k.stride(),
        cu_seqlens=cu_seqlens,
        squares=plan.empty((batch, heads, tokens, config.chunk), torch.int16),
        vectors=plan.empty((batch, heads, 4 if call.l2norm else 2, tokens), torch.float32),
        scale=call.scale,
        tokens=tokens,
        heads=heads,
        group=heads // key_heads,
        pdl=pdl,
    )
    spec = Spec(key_dim, value_dim, config.chunk, config.block_k, config.block_v, call.l2norm, pdl)
    common.zero_padding(plan, cu_seqlens, out)
    plan.launch(
        gdn_prepare,
        (common.chunk_slots(call, config.chunk) * heads if sequences else 0,),
        gates=common.gates_of(plan, call),
        sequences=sequences,
        SPEC=spec._replace(value_dim=0, block_v=0),
        **shared,
    )
    plan.launch(
        gdn_scan,
        (sequences * heads * ceil_div(value_dim, config.block_v),),
        v=call.v,
        v_strides=call.v.stride(),
        initial_state=None if call.initial_state is None else plan.contiguous(call.initial_state),
        out=out,
        final_state=final_state,
        SPEC=spec,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **shared,
    )
