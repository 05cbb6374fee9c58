"""The forward's warp role that holds 64 rows of the state. forward.py has the kernel's header."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.device.hopper import opaque_zero, upcast, wgmma_layout
from fusewright.device.versions import barrier, tma_store
from fusewright.gdn.chunk.hopper.stages import (
    CHUNK,
    DIM,
    by_column,
    by_row,
    remainders_in,
    stage_of,
    start_nt,
    tile_at,
    wait_for,
)
from fusewright.gdn.chunk.tiles import (
    as_operand,
    narrow,
    remainder,
    row_layout,
)


@gluon.jit
def _product(left, right):
    return warpgroup_mma(left, right.permute((1, 0)), gl.zeros([64, 64], gl.float32, wgmma_layout(64)), use_acc=False)


@gluon.jit
def _operand(matrix, DTYPE: gl.constexpr, RESULT_COLUMNS: gl.constexpr):
    return as_operand(narrow(matrix, DTYPE), wgmma_layout(RESULT_COLUMNS))


@gluon.jit
def _decayed(state, totals):
    decay = gl.exp2(totals)
    return state * gl.convert_layout(decay, gl.SliceLayout(1, state.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _given(buffers, stage, WHICH: gl.constexpr):
    return tile_at(buffers.v[WHICH], stage).permute((1, 0)).load(wgmma_layout(CHUNK))


@gluon.jit
def _scan_chunk(out_desc, buffers, work, state, turn, WHICH: gl.constexpr, SPEC: gl.constexpr):
    """Any chunk but the last. Every [64, 64] here is [values, tokens]."""
    DTYPE: gl.constexpr = buffers.k.dtype
    EARLY: gl.constexpr = SPEC.outputs and SPEC.scanners == 1  # whether there are registers for both products at once
    stage, slot = stage_of(turn, SPEC), turn & 1
    q, k = tile_at(buffers.q, stage), tile_at(buffers.k, stage)
    narrow_state = _operand(state, DTYPE, 64)
    wait_for(buffers.prepared, turn, SPEC)
    pending_recalled = start_nt(narrow_state, k)
    if EARLY:
        pending_result = start_nt(narrow_state, q)
    given, decay = _given(buffers, stage, WHICH), by_row(buffers.totals, stage)
    if EARLY or not SPEC.outputs:
        state = _decayed(state, decay)
    if SPEC.outputs:
        recalled = warpgroup_mma_wait(1 if EARLY else 0, deps=[pending_recalled])
    else:
        recalled = warpgroup_mma_wait(0, deps=[pending_recalled, narrow_state])[0]
    k_factors = by_column(buffers.k_factors, stage)
    errors = _operand(upcast(given) - recalled * k_factors, DTYPE, 64)

    if SPEC.outputs and not EARLY:
        result = warpgroup_mma_wait(0, deps=[start_nt(narrow_state, q), narrow_state])[0]
    pending_updates = start_nt(errors, buffers.to_updates.index(slot))
    if EARLY:
        result = warpgroup_mma_wait(1, deps=[pending_result, narrow_state])[0]
    elif SPEC.outputs:
        state = _decayed(state, decay)
    if SPEC.outputs:
        result *= by_column(buffers.q_factors, stage)
        pending_result = warpgroup_mma(errors, buffers.to_outputs.index(slot).permute((1, 0)), result, is_async=True)
        updates = warpgroup_mma_wait(1, deps=[pending_updates])
    else:
        updates = warpgroup_mma_wait(0, deps=[pending_updates, errors])[0]
    updates = _operand(updates, DTYPE, DIM)
    pending_state = warpgroup_mma(updates, k, state, is_async=True)

    if SPEC.outputs:
        tma.store_wait(0)  # the last chunk's output has left the staging tile
        barrier()
        result = warpgroup_mma_wait(1, deps=[pending_result, errors])[0]
        tile_at(buffers.staging[WHICH], 0).permute((1, 0)).store(narrow(result, DTYPE))
        fence_async_shared()
        barrier()
        corner = [work.batch, work.head, work.start + turn * CHUNK, work.column + 64 * WHICH]
        tma_store(out_desc, corner, buffers.staging[WHICH].index(0))
    state = warpgroup_mma_wait(0, deps=[pending_state, updates])[0]
    barrier()
    mbarrier.arrive(buffers.done.index(stage))
    return state


@gluon.jit
def _store_rows(out, staging, result, work, first, column):
    """TMA would write on into the next sequence."""
    pointer, tokens, heads = out
    tma.store_wait(0)
    barrier()
    staging.permute((1, 0)).store(narrow(result, staging.dtype))
    barrier()
    layout: gl.constexpr = row_layout(4)
    rows = first + gl.arange(0, CHUNK, gl.SliceLayout(1, layout))[:, None]
    columns = column + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    starts = ((work.batch.to(gl.int64) * tokens + rows) * heads + work.head) * DIM
    gl.store(pointer + starts + columns, staging.load(layout), rows < work.end)


@gluon.jit
def _scan_last_chunk(out, buffers, work, state, WHICH: gl.constexpr, SPEC: gl.constexpr):
    """It may be short. No later token mends its rounding errors, so in bf16 its updates get twice the bits."""
    DTYPE: gl.constexpr = buffers.k.dtype
    turn = work.chunks - 1
    stage, slot, first = stage_of(turn, SPEC), turn & 1, work.start + turn * CHUNK
    k, narrow_state = tile_at(buffers.k, stage), _operand(state, DTYPE, 64)
    wait_for(buffers.prepared, turn, SPEC)
    recalled = _product(narrow_state, k) * by_column(buffers.k_factors, stage)
    is_present = gl.arange(0, CHUNK, gl.SliceLayout(0, wgmma_layout(CHUNK)))[None, :] < work.end - first
    errors = _operand(gl.where(is_present, upcast(_given(buffers, stage, WHICH)) - recalled, 0.0), DTYPE, 64)
    if SPEC.outputs:
        result = _product(narrow_state, tile_at(buffers.q, stage)) * by_column(buffers.q_factors, stage)
        result = warpgroup_mma(errors, buffers.to_outputs.index(slot).permute((1, 0)), result)
        _store_rows(out, tile_at(buffers.staging[WHICH], 0), result, work, first, work.column + 64 * WHICH)
    updates, state = _product(errors, buffers.to_updates.index(slot)), _decayed(state, by_row(buffers.totals, stage))
    if DTYPE == gl.bfloat16:
        remainders = remainders_in(buffers.eliminators.index(turn % SPEC.preparers))
        updates = warpgroup_mma(errors, remainders.permute((1, 0)), updates)
        state = warpgroup_mma(_operand(remainder(updates), DTYPE, DIM), k, state)
    return warpgroup_mma(_operand(updates, DTYPE, DIM), k, state)


@triton.jit
def for_tf32(values):
    """The tensor cores cut off the low bits, and that bias would add up. So this rounds to nearest first."""
    rounded = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(values == values, rounded, values)


@gluon.jit
def scan(out_desc, out, states, buffers, work, WHICH: gl.constexpr, SPEC: gl.constexpr):
    source, has_source, is_valid, target, has_target = states
    rows = work.column + 64 * WHICH + gl.arange(0, 64, gl.SliceLayout(1, wgmma_layout(DIM)))[:, None]
    columns = gl.arange(0, DIM, gl.SliceLayout(0, wgmma_layout(DIM)))[None, :]
    state = gl.load(source + rows * DIM + columns, has_source, 0.0)
    if not SPEC.outputs:
        state = gl.where(rows - DIM == columns, 1.0, state)
    state = gl.where(is_valid, state, float("nan"))
    for turn in range(work.chunks - 1):
        state = _scan_chunk(out_desc, buffers, work, state, turn, WHICH, SPEC)
    if work.chunks > 0:
        state = _scan_last_chunk(out, buffers, work, state, WHICH, SPEC)
    if not SPEC.outputs:
        state = gl.where(rows >= DIM, for_tf32(state), state)
    gl.store(target + (rows + opaque_zero(work.chunks)) * DIM + columns, state, has_target)
