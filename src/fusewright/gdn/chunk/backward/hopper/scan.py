"""The backward's two scans, in one launch: the state from first chunk to last, and its gradient from last to first.

Tile: a block holds 64 or 128 rows of one head's state [V, K] in its accumulators, and takes 64 tokens a step.
    Tokens lie along the columns of every product, so that the state and the result feed the WGMMAs from registers.
Warp roles: a consumer warpgroup for each 64 rows, which also stores its results, and a producer warp for the loads.
Shared memory: up to 179 KiB, for two or three chunks of inputs, and each consumer's result and state on their way out.
Barriers: one pipeline, for the inputs.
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

from fusewright.device.hopper import (
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    upcast,
    wgmma_layout,
)
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier, tma_load, tma_store
from fusewright.gdn.chunk.backward.common import CHUNK, DECAY, QUERY, READ, WRITE, sequence_at
from fusewright.gdn.chunk.backward.hopper.slots import DIM, allocate, matrix
from fusewright.gdn.chunk.tiles import as_operand, clear_rows, narrow, remainder, row_layout, start_product

ROWS = gl.constexpr(64)  # of the state, in one consumer


class Inputs(NamedTuple):
    """TMA descriptors, or the slots in shared memory that they fill."""

    q: Any
    k: Any
    x: Any  # v, or in reverse the output's gradient. Each consumer has slots of its own
    inverse: Any
    scores: Any
    factors: Any


class Results(NamedTuple):
    rows: Any  # the errors, or in reverse dv
    rows_desc: Any
    states_desc: Any
    start: Any  # the fp32 states that the scan begins with, or ()
    end: Any  # those that it leaves, or ()


class Place(NamedTuple):
    sequence: Any
    row: Any
    length: Any
    slot: Any
    head: Any
    column: Any  # the first of v's that the block has


@gluon.jit
def _produce(sources, slots, pipeline, place, REVERSE: gl.constexpr, SPEC: gl.constexpr):
    TWICE: gl.constexpr = sources.k.block_type.nbytes + sources.inverse.block_type.nbytes
    ONCE: gl.constexpr = len(slots.x) * sources.x.block_type.nbytes + sources.factors.block_type.nbytes
    chunks, key_head = (place.length + CHUNK - 1) // CHUNK, place.head // (SPEC.heads // SPEC.key_heads)
    for step in range(chunks):
        chunk = chunks - 1 - step if REVERSE else step
        row, entry = place.row + chunk * CHUNK, (2 * place.slot + chunk) * SPEC.heads + place.head
        stage = producer_acquire(pipeline, step)
        arrival = pipeline.full.index(stage)
        mbarrier.expect(arrival, ONCE + (2 if REVERSE else 1) * TWICE)
        tma_load(sources.k, [key_head, row, 0], arrival, slots.k.index(stage))
        for part in gl.static_range(len(slots.x)):
            tma_load(sources.x, [place.head, row, place.column + part * ROWS], arrival, slots.x[part].index(stage))
        tma_load(sources.inverse, [entry, 0, 0], arrival, slots.inverse.index(stage))
        tma_load(sources.factors, [entry * 4 * CHUNK], arrival, slots.factors.index(stage))
        if REVERSE:
            tma_load(sources.q, [key_head, row, 0], arrival, slots.q.index(stage))
            tma_load(sources.scores, [entry, 0, 0], arrival, slots.scores.index(stage))


@gluon.jit
def _factor(factors, ROW: gl.constexpr):
    return factors.slice(ROW * CHUNK, CHUNK).load(gl.SliceLayout(0, wgmma_layout(CHUNK)))[None, :]


@gluon.jit
def _operand(values, DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    return as_operand(narrow(values, DTYPE), wgmma_layout(COLUMNS))


@gluon.jit
def _stage(target, values):
    tma.store_wait(0)
    barrier()  # only one thread has waited
    target.store(values)
    fence_async_shared()
    barrier()


@gluon.jit
def _store_rows(result, staged, row, count, head, column, SPEC: gl.constexpr):
    """TMA would also write the rows past the sequence's end."""
    LAYOUT: gl.constexpr = row_layout(4)
    rows, columns = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))
    start = result + (row.to(gl.int64) * SPEC.heads + head) * DIM + column
    gl.store(start + rows[:, None] * (SPEC.heads * DIM) + columns[None, :], staged.load(LAYOUT), rows[:, None] < count)


@gluon.jit
def _state_pointers(states, place, column, SPEC: gl.constexpr):
    LAYOUT: gl.constexpr = wgmma_layout(DIM)
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))
    start = states + ((place.sequence.to(gl.int64) * SPEC.heads + place.head) * DIM + column) * DIM
    return start + rows[:, None] * DIM + columns[None, :]


@gluon.jit
def _consume(slots, pipeline, results, place, PART: gl.constexpr, REVERSE: gl.constexpr, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = slots.k.dtype
    staged, staged_state = allocate(results.rows_desc, 1), allocate(results.states_desc, 1)
    chunks, column = (place.length + CHUNK - 1) // CHUNK, place.column + PART * ROWS
    if len(results.start) == 0:
        state = gl.zeros([ROWS, DIM], gl.float32, wgmma_layout(DIM))
    else:
        state = gl.load(_state_pointers(results.start[0], place, column, SPEC))
    for step in range(chunks):
        chunk = chunks - 1 - step if REVERSE else step
        row, count = place.row + chunk * CHUNK, place.length - chunk * CHUNK
        rounded = narrow(state, DTYPE)
        stage = consumer_wait(pipeline, step)
        k, x, factors = matrix(slots.k, stage), matrix(slots.x[PART], stage), slots.factors.index(stage)
        if count < CHUNK:  # both consumers write the same to q and k
            clear_rows(k, count)
            clear_rows(x, count)
            if REVERSE:
                clear_rows(matrix(slots.q, stage), count)
            fence_async_shared()
            barrier()

        state_operand = as_operand(rounded, wgmma_layout(CHUNK))
        read = start_product(state_operand, k.permute((1, 0)))
        if REVERSE:
            local = start_product(x.permute((1, 0)), matrix(slots.scores, stage))
        if ((chunk & 1) == 1) | (step == 0) if REVERSE else (chunk & 1) == 0:  # the edge of a tile
            _stage(matrix(staged_state, 0), rounded)
            entry = (place.slot + chunk // 2) * SPEC.heads + place.head
            tma_store(results.states_desc, [entry, column, 0], staged_state.index(0))
        state *= factors.slice(DECAY * CHUNK, 1).load(gl.SliceLayout(0, wgmma_layout(DIM)))[None, :]
        given = upcast(x.permute((1, 0)).load(wgmma_layout(CHUNK)))
        if REVERSE:
            d_out = _operand(given * _factor(factors, QUERY), DTYPE, DIM)
            read, local, state_operand = warpgroup_mma_wait(0, deps=[read, local, state_operand])
            state = warpgroup_mma(d_out, matrix(slots.q, stage), state, is_async=True)
            unsolved = _operand(read * _factor(factors, WRITE), DTYPE, CHUNK)
            solved = warpgroup_mma(unsolved, matrix(slots.inverse, stage), local, is_async=True)
            weights = _factor(factors, READ)
            solved, state, unsolved, d_out = warpgroup_mma_wait(0, deps=[solved, state, unsolved, d_out])
        else:
            read, state_operand = warpgroup_mma_wait(0, deps=[read, state_operand])
            unsolved = _operand(given + read * _factor(factors, READ), DTYPE, CHUNK)
            solved = start_product(unsolved, matrix(slots.inverse, stage).permute((1, 0)))
            weights = _factor(factors, WRITE)
            solved, unsolved = warpgroup_mma_wait(0, deps=[solved, unsolved])

        solved = narrow(solved, DTYPE)
        weighted = upcast(solved) * weights
        updates = (_operand(weighted, DTYPE, DIM),)
        if DTYPE == gl.bfloat16 and not REVERSE:  # the next chunk must correct the stored errors, not other ones
            updates += (_operand(remainder(weighted), DTYPE, DIM),)  # type: ignore[assignment]
        for term in gl.static_range(len(updates)):
            state = warpgroup_mma(updates[term], k, state, is_async=True)
        _stage(matrix(staged, 0).permute((1, 0)), solved)
        if count >= CHUNK:
            tma_store(results.rows_desc, [place.head, row, column], staged.index(0))
        state = warpgroup_mma_wait(0, deps=(state,) + updates)[0]
        consumer_release(pipeline, stage)
        if count < CHUNK:
            _store_rows(results.rows, matrix(staged, 0), row, count, place.head, column, SPEC)
    if len(results.end) > 0:
        gl.store(_state_pointers(results.end[0], place, column, SPEC), state)
    tma.store_wait(0)


@gluon.jit
def _scan(
    sources, results, place, REVERSE: gl.constexpr, STAGES: gl.constexpr, PARTS: gl.constexpr, SPEC: gl.constexpr
):
    slots = Inputs(
        allocate(sources.q, STAGES) if REVERSE else (),
        allocate(sources.k, STAGES),
        (allocate(sources.x, STAGES), allocate(sources.x, STAGES)) if PARTS == 2 else (allocate(sources.x, STAGES),),
        allocate(sources.inverse, STAGES),
        allocate(sources.scores, STAGES) if REVERSE else (),
        allocate(sources.factors, STAGES),
    )
    pipeline = make_pipeline(STAGES, 1, PARTS)
    fence_async_shared()
    if PARTS == 2:
        gl.warp_specialize(
            [
                (_consume, (slots, pipeline, results, place, 0, REVERSE, SPEC)),
                (_consume, (slots, pipeline, results, place, 1, REVERSE, SPEC)),
                (_produce, (sources, slots, pipeline, place, REVERSE, SPEC)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (slots, pipeline, results, place, 0, REVERSE, SPEC)),
                (_produce, (sources, slots, pipeline, place, REVERSE, SPEC)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )


@gluon.jit
def _if_given(pointer):
    """A warp role cannot be handed None."""
    return () if pointer is None else (pointer,)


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
    PARTS: gl.constexpr,
    SPEC: gl.constexpr,
):
    """The grid is (sequences × heads × blocks of V, 2). The reverse scans take longer, so they start first."""
    BLOCKS: gl.constexpr = DIM // (PARTS * ROWS)
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    pair, column = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * ROWS
    row, length, slot = sequence_at(cu_seqlens, pair // SPEC.heads, tokens)
    place = Place(pair // SPEC.heads, row, length, slot, pair % SPEC.heads, column)
    if gl.program_id(1) == 0:
        _scan(
            Inputs(q_desc, k_desc, d_out_desc, inverse_desc, scores_desc, factors_desc),
            Results(dv, dv_desc, d_states_desc, _if_given(d_state), _if_given(d_initial_state)),
            place,
            True,
            REVERSE_STAGES,
            PARTS,
            SPEC,
        )
    else:
        _scan(
            Inputs(q_desc, k_desc, v_desc, inverse_desc, scores_desc, factors_desc),
            Results(errors, errors_desc, states_desc, _if_given(initial_state), ()),
            place,
            False,
            STAGES,
            PARTS,
            SPEC,
        )
