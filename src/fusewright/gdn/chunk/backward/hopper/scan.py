"""The backward's two scans, in one launch: the state from first chunk to last, and its gradient from last to first.

Tile: a block holds 64 or 128 rows of one head's state [V, K] in its accumulators, and takes 64 tokens a step.
    Tokens lie along the columns of every product, so that the state and the result feed the WGMMAs from registers.
Warp roles: one or two warpgroups in step, with 64 rows each. One thread starts the TMA copies.
Shared memory: up to 196 KiB, for two to four chunks of inputs, and a result and a state on their way out.
Barriers: one for each chunk of inputs. The barrier that ends a step frees its slot.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.device.hopper import make_barriers
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier, tma_load, tma_store
from fusewright.gdn.chunk.backward.common import CHUNK, DECAY, QUERY, READ, WRITE, sequence_at
from fusewright.gdn.chunk.backward.hopper.slots import DIM, allocate, matrix
from fusewright.gdn.chunk.tiles import as_operand, clear_rows, narrow, remainder, row_layout, widen


class Sources(NamedTuple):
    """TMA descriptors, or the slots in shared memory that they fill."""

    q: Any
    k: Any
    x: Any  # v, or in reverse the output's gradient
    inverse: Any
    scores: Any
    factors: Any


class Place(NamedTuple):
    row: Any
    length: Any
    slot: Any
    head: Any
    column: Any  # the first of v's that the block has


@gluon.constexpr_function
def _layout(rows, columns):
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, 1], [16, columns, 16])


@gluon.jit
def _fetch(sources, slots, landed, place, step, REVERSE: gl.constexpr, SPEC: gl.constexpr):
    chunks = (place.length + CHUNK - 1) // CHUNK
    chunk, wanted, stage = chunks - 1 - step if REVERSE else step, step < chunks, step % landed.shape[0]
    row, entry = place.row + chunk * CHUNK, (2 * place.slot + chunk) * SPEC.heads + place.head
    key_head, arrival = place.head // (SPEC.heads // SPEC.key_heads), landed.index(stage)
    TWICE: gl.constexpr = sources.k.block_type.nbytes + sources.inverse.block_type.nbytes
    ONCE: gl.constexpr = sources.x.block_type.nbytes + sources.factors.block_type.nbytes
    mbarrier.expect(arrival, ONCE + (2 if REVERSE else 1) * TWICE, pred=wanted)
    tma_load(sources.k, [key_head, row, 0], arrival, slots.k.index(stage), pred=wanted)
    tma_load(sources.x, [place.head, row, place.column], arrival, slots.x.index(stage), pred=wanted)
    tma_load(sources.inverse, [entry, 0, 0], arrival, slots.inverse.index(stage), pred=wanted)
    tma_load(sources.factors, [entry * 4 * CHUNK], arrival, slots.factors.index(stage), pred=wanted)
    if REVERSE:
        tma_load(sources.q, [key_head, row, 0], arrival, slots.q.index(stage), pred=wanted)
        tma_load(sources.scores, [entry, 0, 0], arrival, slots.scores.index(stage), pred=wanted)


@gluon.jit
def _factor(factors, ROW: gl.constexpr, LAYOUT: gl.constexpr):
    return factors.slice(ROW * CHUNK, CHUNK).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _stage(target, values):
    tma.store_wait(0)
    barrier()  # only one thread has waited
    target.store(values)
    fence_async_shared()
    barrier()


@gluon.jit
def _store_rows(result, staged, place, row, count, SPEC: gl.constexpr):
    """TMA would also write the rows past the sequence's end."""
    LAYOUT: gl.constexpr = row_layout(gl.num_warps())
    columns = place.column + gl.arange(0, staged.shape[1], gl.SliceLayout(0, LAYOUT))
    rows = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))
    start = result + (row.to(gl.int64) * SPEC.heads + place.head) * DIM
    gl.store(start + rows[:, None] * (SPEC.heads * DIM) + columns[None, :], staged.load(LAYOUT), rows[:, None] < count)


@gluon.jit
def _state_pointers(states, sequence, place, ROWS: gl.constexpr, SPEC: gl.constexpr):
    LAYOUT: gl.constexpr = _layout(ROWS, DIM)
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))
    start = states + ((sequence.to(gl.int64) * SPEC.heads + place.head) * DIM + place.column) * DIM
    return start + rows[:, None] * DIM + columns[None, :]


@gluon.jit
def _scan(
    sources, targets, start, end, sequence, place, REVERSE: gl.constexpr, STAGES: gl.constexpr, SPEC: gl.constexpr
):
    """`start` and `end` are the fp32 states that it begins with and leaves. Either may be None."""
    result, result_desc, states_desc = targets
    ROWS: gl.constexpr = sources.x.block_shape[2]
    NARROW: gl.constexpr = _layout(ROWS, CHUNK)
    WIDE: gl.constexpr = _layout(ROWS, DIM)
    DTYPE: gl.constexpr = sources.k.dtype
    slots = Sources(
        allocate(sources.q, STAGES) if REVERSE else (),
        allocate(sources.k, STAGES),
        allocate(sources.x, STAGES),
        allocate(sources.inverse, STAGES),
        allocate(sources.scores, STAGES) if REVERSE else (),
        allocate(sources.factors, STAGES),
    )
    staged, staged_state = allocate(result_desc, 1), allocate(states_desc, 1)
    landed = make_barriers(STAGES, 1)
    fence_async_shared()
    barrier()
    for ahead in gl.static_range(STAGES):
        _fetch(sources, slots, landed, place, ahead, REVERSE, SPEC)
    if start is None:
        state = gl.zeros([ROWS, DIM], gl.float32, WIDE)
    else:
        state = gl.load(_state_pointers(start, sequence, place, ROWS, SPEC))

    chunks, zeros = (place.length + CHUNK - 1) // CHUNK, gl.zeros([ROWS, CHUNK], gl.float32, NARROW)
    for step in range(chunks):
        chunk, stage = chunks - 1 - step if REVERSE else step, step % STAGES
        row, count = place.row + chunk * CHUNK, place.length - chunk * CHUNK
        k, x, factors = matrix(slots.k, stage), matrix(slots.x, stage), slots.factors.index(stage)
        rounded = state.to(DTYPE)
        mbarrier.wait(landed.index(stage), step // STAGES & 1)
        if count < CHUNK:
            clear_rows(k, count)
            clear_rows(x, count)
            if REVERSE:
                clear_rows(matrix(slots.q, stage), count)
            fence_async_shared()
            barrier()

        state_operand = as_operand(rounded, NARROW)
        pending_read = warpgroup_mma(state_operand, k.permute((1, 0)), zeros, use_acc=False, is_async=True)
        if REVERSE:
            scores = matrix(slots.scores, stage)
            pending_local = warpgroup_mma(x.permute((1, 0)), scores, zeros, use_acc=False, is_async=True)
        if ((chunk & 1) == 1) | (step == 0) if REVERSE else (chunk & 1) == 0:  # the edge of a tile
            _stage(matrix(staged_state, 0), rounded)
            entry = (place.slot + chunk // 2) * SPEC.heads + place.head
            tma_store(states_desc, [entry, place.column, 0], staged_state.index(0))
        state *= factors.slice(DECAY * CHUNK, 1).load(gl.SliceLayout(0, WIDE))[None, :]
        given = widen(x.permute((1, 0)).load(NARROW))
        if REVERSE:
            d_out = as_operand((given * _factor(factors, QUERY, NARROW)).to(DTYPE), WIDE)
            read, local, state_operand = warpgroup_mma_wait(0, deps=[pending_read, pending_local, state_operand])
            state = warpgroup_mma(d_out, matrix(slots.q, stage), state, is_async=True)
            unsolved = as_operand((read * _factor(factors, WRITE, NARROW)).to(DTYPE), NARROW)
            solved = warpgroup_mma(unsolved, matrix(slots.inverse, stage), local, is_async=True)
            weights = _factor(factors, READ, NARROW)
            solved, state, unsolved, d_out = warpgroup_mma_wait(0, deps=[solved, state, unsolved, d_out])
        else:
            read, state_operand = warpgroup_mma_wait(0, deps=[pending_read, state_operand])
            unsolved = as_operand((given + read * _factor(factors, READ, NARROW)).to(DTYPE), NARROW)
            inverse = matrix(slots.inverse, stage).permute((1, 0))
            solved = warpgroup_mma(unsolved, inverse, zeros, use_acc=False, is_async=True)
            weights = _factor(factors, WRITE, NARROW)
            solved, unsolved = warpgroup_mma_wait(0, deps=[solved, unsolved])

        solved = narrow(solved, DTYPE)
        weighted = widen(solved) * weights
        updates = (as_operand(narrow(weighted, DTYPE), WIDE),)
        if (
            DTYPE == gl.bfloat16 and not REVERSE and SPEC.exact
        ):  # the next chunk's errors must answer to the stored ones exactly
            updates += (as_operand(narrow(remainder(weighted), DTYPE), WIDE),)
        for part in gl.static_range(len(updates)):
            state = warpgroup_mma(updates[part], k, state, is_async=True)
        _stage(matrix(staged, 0).permute((1, 0)), solved)
        state = warpgroup_mma_wait(0, deps=(state,) + updates)[0]
        if count < CHUNK:
            _store_rows(result, matrix(staged, 0), place, row, count, SPEC)
        else:
            tma_store(result_desc, [place.head, row, place.column], staged.index(0))
        barrier()  # every warp has read this slot
        _fetch(sources, slots, landed, place, step + STAGES, REVERSE, SPEC)
    if end is not None:
        gl.store(_state_pointers(end, sequence, place, ROWS, SPEC), state)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens"])
def gdn_backward_scans(
    q_desc,
    k_desc,
    v_desc,
    d_out_desc,
    inverse_desc,
    scores_desc,
    factors_desc,
    errors_desc,
    dv_desc,
    states_desc,
    d_states_desc,
    errors,
    dv,
    initial_state,
    d_state,
    d_initial_state,
    cu_seqlens,
    tokens,
    STAGES: gl.constexpr,
    REVERSE_STAGES: gl.constexpr,
    SPEC: gl.constexpr,
):
    """The grid is (sequences × heads × parts of V, 2). The reverse scans take longer, so they start first."""
    ROWS: gl.constexpr = v_desc.block_shape[2]
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    pair, column = gl.program_id(0) // (DIM // ROWS), gl.program_id(0) % (DIM // ROWS) * ROWS
    sequence = pair // SPEC.heads
    row, length, slot = sequence_at(cu_seqlens, sequence, tokens)
    place = Place(row, length, slot, pair % SPEC.heads, column)
    if gl.program_id(1) == 0:
        sources = Sources(q_desc, k_desc, d_out_desc, inverse_desc, scores_desc, factors_desc)
        targets = dv, dv_desc, d_states_desc
        _scan(sources, targets, d_state, d_initial_state, sequence, place, True, REVERSE_STAGES, SPEC)
    else:
        sources = Sources(q_desc, k_desc, v_desc, inverse_desc, scores_desc, factors_desc)
        _scan(sources, (errors, errors_desc, states_desc), initial_state, None, sequence, place, False, STAGES, SPEC)
