"""The forward in two kernels. docs/design/gdn.md has the formulas.

`gdn_prepare` has a program for each chunk and value head. It writes the chunk's inverse T, and a few numbers for each
token: the running sum of g, beta, and the inverse norms. None of that needs the state.
`gdn_scan` has a program for each sequence, value head and `block_v` rows of the state, which stay in registers while
it goes through the chunks. So no chunk's state is written to memory.
"""

from typing import NamedTuple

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

SUMS, WEIGHTS, K_NORMS, Q_NORMS = map(tl.constexpr, range(4))  # the rows of `vectors`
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
def load_rows(tensor, strides, batch, head, rows, present, columns, DIM: tl.constexpr):
    """[rows, columns] of one head of a tensor [batch, tokens, heads, DIM], with zeros where there is nothing."""
    start = tensor + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    pointers = start + rows.to(tl.int64)[:, None] * strides[1] + columns.to(tl.int64)[None, :] * strides[3]
    return tl.load(pointers, present[:, None] & (columns < DIM)[None, :], 0.0)


@triton.jit
def decay_matrix(sums):
    """exp2(sums[i] − sums[j]) for i ≥ j, and 0 elsewhere."""
    own = tl.arange(0, sums.shape[0])
    return tl.exp2(tl.where(own[:, None] >= own[None, :], sums[:, None] - sums[None, :], -float("inf")))


@triton.jit
def _inverse_norms(rows):
    rows = rows.to(tl.float32)
    return common.inverse_norm(tl.sum(rows * rows, 1))


@triton.jit
def _scratch_of(inverses, vectors, batch, head, heads, tokens, SPEC: tl.constexpr):
    """Where a head's first token lies in `inverses` [B, heads, T, chunk] and `vectors` [B, heads, 2 or 4, T]."""
    start = (batch.to(tl.int64) * heads + head) * tokens
    return inverses + start * SPEC.chunk, vectors + start * (4 if SPEC.l2norm else 2)


@triton.jit(do_not_specialize=_SIZES)
def gdn_prepare(
    q, k, q_strides, k_strides, gates, cu_seqlens, inverses, vectors, sequences, tokens, heads, group,
    SPEC: tl.constexpr,
):  # fmt: skip
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    head, own, columns = tl.program_id(0) % heads, tl.arange(0, SPEC.chunk), tl.arange(0, SPEC.block_k)
    span, first = common.locate_chunk(cu_seqlens, tl.program_id(0) // heads, sequences, tokens, SPEC.chunk)
    if first < span.end:
        rows, step = first + own, tokens.to(tl.int64)
        present = rows < span.end
        inverses, vectors = _scratch_of(inverses, vectors, span.batch, head, heads, tokens, SPEC)
        keys = load_rows(k, k_strides, span.batch, head // group, rows, present, columns, SPEC.key_dim)
        g, beta = common.load_gates(gates, span.batch, head, rows, present)
        g, weights = common.activate_gates(gates, head, g, beta, present)
        sums = tl.cumsum(g * common.LOG2_E, 0)
        lower = tl.dot(keys, tl.trans(keys)) * decay_matrix(sums)
        if SPEC.l2norm:
            queries = load_rows(q, q_strides, span.batch, head // group, rows, present, columns, SPEC.key_dim)
            k_norms = _inverse_norms(keys)
            tl.store(vectors + K_NORMS * step + rows, k_norms, present)
            tl.store(vectors + Q_NORMS * step + rows, _inverse_norms(queries), present)
            weights, lower = weights * k_norms, lower * k_norms[:, None]
        tl.store(vectors + SUMS * step + rows, sums, present)
        tl.store(vectors + WEIGHTS * step + rows, weights, present)
        inverse = invert(lower * weights[None, :]).to(keys.dtype)
        tl.store(inverses + rows.to(tl.int64)[:, None] * SPEC.chunk + own[None, :], inverse, present[:, None])


@triton.jit(do_not_specialize=_SIZES[1:])
def gdn_scan(
    q, k, v, q_strides, k_strides, v_strides, cu_seqlens, inverses, vectors, initial_state, out, final_state,
    scale, tokens, heads, group, SPEC: tl.constexpr,
):  # fmt: skip
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    BLOCKS: tl.constexpr = (SPEC.value_dim + SPEC.block_v - 1) // SPEC.block_v
    number, step = tl.program_id(0) // BLOCKS, tokens.to(tl.int64)
    head, span = number % heads, common.span_of(cu_seqlens, number // heads, tokens)
    own, columns = tl.arange(0, SPEC.chunk), tl.arange(0, SPEC.block_k)
    values = tl.program_id(0) % BLOCKS * SPEC.block_v + tl.arange(0, SPEC.block_v)
    inverses, vectors = _scratch_of(inverses, vectors, span.batch, head, heads, tokens, SPEC)

    # The state is held transposed, as the right operand of the products.
    places = (number.to(tl.int64) * SPEC.value_dim + values[None, :]) * SPEC.key_dim + columns[:, None]
    is_value = (values < SPEC.value_dim)[None, :]
    in_state = (columns < SPEC.key_dim)[:, None] & is_value
    if initial_state is None:
        state = tl.zeros([SPEC.block_k, SPEC.block_v], tl.float32)
    else:
        state = tl.load(initial_state + places, in_state, 0.0)
    state = tl.where(span.is_valid, state, float("nan"))

    for first in range(span.start, span.end, SPEC.chunk):
        rows = first + own
        present = rows < span.end
        queries = load_rows(q, q_strides, span.batch, head // group, rows, present, columns, SPEC.key_dim)
        keys = load_rows(k, k_strides, span.batch, head // group, rows, present, columns, SPEC.key_dim)
        given = load_rows(v, v_strides, span.batch, head, rows, present, values, SPEC.value_dim)
        inverse = tl.load(inverses + rows.to(tl.int64)[:, None] * SPEC.chunk + own[None, :], present[:, None], 0.0)
        last_row = tl.minimum(first + SPEC.chunk, span.end) - 1
        sums = tl.load(vectors + SUMS * step + tl.minimum(rows, last_row))
        total = tl.load(vectors + SUMS * step + last_row)
        weights = tl.load(vectors + WEIGHTS * step + rows, present, 0.0)
        from_start = tl.exp2(sums)
        k_factors, q_factors = from_start, tl.full([SPEC.chunk], 1.0, tl.float32) * scale
        if SPEC.l2norm:
            k_factors *= tl.load(vectors + K_NORMS * step + rows, present, 0.0)
            q_factors *= tl.load(vectors + Q_NORMS * step + rows, present, 0.0)

        narrow_state = state.to(keys.dtype)
        errors = given.to(tl.float32) - tl.dot(keys, narrow_state) * k_factors[:, None]
        updates = tl.dot(inverse, errors.to(keys.dtype))
        to_end = weights * tl.exp2(total - sums)
        state = tl.dot(tl.trans(keys), (updates * to_end[:, None]).to(keys.dtype), state * tl.exp2(total))
        scores = tl.dot(queries, tl.trans(keys)) * decay_matrix(sums) * weights[None, :] * q_factors[:, None]
        result = tl.dot(queries, narrow_state) * (from_start * q_factors)[:, None]
        result = tl.dot(scores.to(keys.dtype), updates.to(keys.dtype), result)
        starts = ((span.batch * step + rows) * heads + head) * SPEC.value_dim
        tl.store(out + starts[:, None] + values[None, :], result.to(keys.dtype), present[:, None] & is_value)
    tl.store(final_state + places, state, in_state)


def build(plan: Plan, call: Chunk, config: Config) -> None:
    (batch, tokens, key_heads, key_dim), (heads, value_dim) = call.q.shape, call.v.shape[2:]
    (out, final_state), sequences, pdl = plan.outputs, sequences_of(call), plan.target.has_pdl
    cu_seqlens = common.boundaries_of(plan, call)
    shared = dict(
        q=call.q,
        k=call.k,
        q_strides=call.q.stride(),
        k_strides=call.k.stride(),
        cu_seqlens=cu_seqlens,
        inverses=plan.empty((batch, heads, tokens, config.chunk), call.q.dtype),
        vectors=plan.empty((batch, heads, 4 if call.l2norm else 2, tokens), torch.float32),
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
        scale=call.scale,
        SPEC=spec,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **shared,
    )
