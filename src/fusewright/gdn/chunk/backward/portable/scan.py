"""The backward's two scans, in one launch: the state from first chunk to last, and its gradient from last to first.

A program holds some rows of one head's state [V, K]. Tokens lie along the columns, so that no product is transposed.
"""

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk.backward.common import (
    CHUNK,
    DECAY,
    QUERY,
    READ,
    WRITE,
    load_tokens,
    load_transposed,
    sequence_at,
    token_pointers,
)


@triton.jit
def _scan(shared, x, result, states, start, end, REVERSE: tl.constexpr, ROWS: tl.constexpr, SPEC: tl.constexpr):
    """`x` is v, or the output's gradient. `start` and `end` are the fp32 states that it begins with and leaves."""
    q, k, inverses, scores, factors, cu_seqlens, tokens = shared
    PARTS: tl.constexpr = (SPEC.value_dim + ROWS - 1) // ROWS
    DTYPE: tl.constexpr = states.dtype.element_ty
    SIZE: tl.constexpr = SPEC.value_dim * SPEC.key_dim
    pair, rows = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS)
    head, columns, places = pair % SPEC.heads, tl.arange(0, SPEC.key_width), tl.arange(0, CHUNK)
    key_head = head // (SPEC.heads // SPEC.key_heads)
    first_row, length, slot = sequence_at(cu_seqlens, pair // SPEC.heads, tokens)
    offsets = rows[:, None] * SPEC.key_dim + columns[None, :]
    inside = (rows < SPEC.value_dim)[:, None] & (columns < SPEC.key_dim)[None, :]
    if start is None:
        state = tl.zeros([ROWS, SPEC.key_width], tl.float32)
    else:
        state = tl.load(start + pair.to(tl.int64) * SIZE + offsets, inside, 0.0)

    chunks = (length + CHUNK - 1) // CHUNK
    for step in range(chunks):
        chunk = chunks - 1 - step if REVERSE else step
        row, count = first_row + chunk * CHUNK, length - chunk * CHUNK
        entry = tl.cast(2 * slot + chunk, tl.int64) * SPEC.heads + head
        own_factors, square = factors + entry * 4 * CHUNK + places[None, :], entry * CHUNK * CHUNK
        rounded = state.to(DTYPE)
        if (chunk % 2 == 1) | (step == 0) if REVERSE else chunk % 2 == 0:  # the edge of a tile
            tl.store(
                states + (tl.cast(slot + chunk // 2, tl.int64) * SPEC.heads + head) * SIZE + offsets, rounded, inside
            )
        keys = load_tokens(k, row, count, key_head, columns, SPEC.key_dim)
        given = load_transposed(x, row, count, head, rows, SPEC.value_dim)
        unsolved = tl.dot(rounded, keys.T) * tl.load(own_factors + (WRITE if REVERSE else READ) * CHUNK)
        state *= tl.load(factors + (entry * 4 + DECAY) * CHUNK)
        if REVERSE:
            square += places[:, None] * CHUNK + places[None, :]
            solved = tl.dot(unsolved.to(DTYPE), tl.load(inverses + square), tl.dot(given, tl.load(scores + square)))
        else:
            square += places[:, None] + places[None, :] * CHUNK
            solved = tl.dot((unsolved + given).to(DTYPE), tl.load(inverses + square))
        solved, present = solved.to(DTYPE), (rows < SPEC.value_dim)[:, None] & (places < count)[None, :]
        tl.store(token_pointers(result, row, head)[None, :] + rows[:, None], solved, present)
        weighted = solved * tl.load(own_factors + (READ if REVERSE else WRITE) * CHUNK)
        state = tl.dot(weighted.to(DTYPE), keys, state)
        if DTYPE == tl.bfloat16 and not REVERSE:  # the next chunk must correct the stored errors, not other ones
            state = tl.dot((weighted - weighted.to(DTYPE)).to(DTYPE), keys, state)
        if REVERSE:
            queries = load_tokens(q, row, count, key_head, columns, SPEC.key_dim)
            state = tl.dot((given * tl.load(own_factors + QUERY * CHUNK)).to(DTYPE), queries, state)
    if end is not None:
        tl.store(end + pair.to(tl.int64) * SIZE + offsets, state, inside)


@triton.jit(do_not_specialize=["tokens"])
def gdn_backward_scans(
    q,
    k,
    v,
    d_out,
    inverses,
    scores,
    factors,
    errors,
    dv,
    states,
    d_states,
    initial_state,
    d_state,
    d_initial_state,
    cu_seqlens,
    tokens,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
):
    """The grid is (sequences × heads × parts of V, 2). The reverse scans take longer, so they start first."""
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    if tl.program_id(1) == 0:
        shared = q, k, inverses, scores, factors, cu_seqlens, tokens
        _scan(shared, d_out, dv, d_states, d_state, d_initial_state, True, ROWS, SPEC)
    else:
        shared = q, k, inverses, scores, factors, cu_seqlens, tokens
        _scan(shared, v, errors, states, initial_state, None, False, ROWS, SPEC)
