"""The forward's warp role that makes a chunk's two matrices. forward.py has the kernel's header."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma_wait,
)

from fusewright.device.versions import barrier
from fusewright.gdn.chunk import common
from fusewright.gdn.chunk.hopper import inverse
from fusewright.gdn.chunk.hopper.stages import (
    CHUNK,
    SLOTS,
    by_column,
    by_row,
    remainders_in,
    stage_of,
    start_nt,
    tile_at,
    wait_for,
)
from fusewright.gdn.chunk.tiles import (
    clear_rows,
    diagonals,
    narrow,
    remainder,
)


@gluon.jit
def _diagonal(matrix):
    rows, columns = diagonals()
    return gl.sum(gl.where(rows == columns, matrix, 0.0), 1)


@gluon.jit
def _prepare_chunk(buffers, eliminators, work, scale, turn, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = buffers.k.dtype
    stage, slot, count = stage_of(turn, SPEC), turn & 1, work.end - work.start - turn * CHUNK
    q, k = tile_at(buffers.q, stage), tile_at(buffers.k, stage)
    wait_for(buffers.loaded, turn, SPEC)
    if count < CHUNK:
        clear_rows(k, count)
        fence_async_shared()
        barrier()

    # Shared memory is read first, since a load would wait for the WGMMAs, which take all its bandwidth.
    sums, weights, totals = by_row(buffers.sums, stage), by_row(buffers.betas, stage), by_row(buffers.totals, stage)
    k_norms, q_norms = gl.full_like(sums, 1.0), gl.zeros_like(sums) + scale
    column_sums = by_column(buffers.sums, stage)
    if not SPEC.l2norm:
        column_weights = by_column(buffers.betas, stage)
    barrier()  # ptxas would move the loads down
    pending_lower = start_nt(k, k)
    if SPEC.outputs:
        pending_scores = start_nt(q, q if SPEC.l2norm else k)
    from_start, to_end = gl.exp2(sums), gl.exp2(totals - sums)
    rows, columns = diagonals()
    decays = gl.where(rows >= columns, gl.exp2(sums[:, None] - column_sums), 0.0)
    if not SPEC.l2norm:
        decays *= column_weights
    if SPEC.outputs:
        lower, scores = warpgroup_mma_wait(0, deps=[pending_lower, pending_scores])
    else:
        lower = warpgroup_mma_wait(0, deps=[pending_lower])

    if SPEC.l2norm:  # the squared norms are the diagonals of K Kᵀ and Q Qᵀ
        k_norms = common.inverse_norm(_diagonal(lower))
        weights *= k_norms
        buffers.betas.index(stage).store(weights)
        if SPEC.outputs:
            q_norms *= common.inverse_norm(_diagonal(scores))
        barrier()
        decays *= by_column(buffers.betas, stage)
    buffers.k_factors.index(stage).store(from_start * k_norms)
    if SPEC.outputs:
        buffers.q_factors.index(stage).store(from_start * q_norms)
    to_end *= weights
    if SPEC.l2norm and SPEC.outputs:
        pending_scores = start_nt(q, k)
    lower *= decays * -k_norms[:, None]
    if SPEC.outputs:
        if SPEC.l2norm:
            scores = warpgroup_mma_wait(0, deps=[pending_scores])
        scores *= decays
        # The steps take their operands in fp16, so each row goes through them with a largest element of 1.
        peaks = gl.maximum(gl.max(gl.abs(scores), 1), 1e-30)
        to_outputs = scores * (1.0 / peaks)[:, None]
    eliminators.store(inverse.eliminators(lower, SHUFFLES=True))
    fence_async_shared()
    barrier()

    rows, columns = diagonals()
    to_updates = (rows == columns).to(gl.float32)
    for step in gl.static_range(4):
        pending_updates, first = inverse.start_step(to_updates, eliminators, 3 - step)
        if SPEC.outputs:
            pending_outputs, second = inverse.start_step(to_outputs, eliminators, 3 - step)
            waited = warpgroup_mma_wait(0, deps=[pending_updates, pending_outputs, first, second])
            to_updates, to_outputs = waited[0], waited[1]
        else:
            to_updates = warpgroup_mma_wait(0, deps=[pending_updates, first])[0]
    to_updates *= to_end[:, None]
    wait_for(buffers.done, turn - SLOTS, SPEC)
    buffers.to_updates.index(slot).store(narrow(to_updates, DTYPE))
    if SPEC.outputs:
        buffers.to_outputs.index(slot).store(narrow(to_outputs * (q_norms * peaks)[:, None], DTYPE))
    if DTYPE == gl.bfloat16 and count <= CHUNK:  # the last chunk also gets what that rounding lost
        barrier()
        remainders_in(eliminators).store(narrow(remainder(to_updates), DTYPE))
    fence_async_shared()
    barrier()
    # Always true. Without the predicate, ptxas 12.8 allocates registers worse, and spills.
    mbarrier.arrive(buffers.prepared.index(stage), pred=turn >= 0)


@gluon.jit
def prepare(buffers, work, scale, WHICH: gl.constexpr, SPEC: gl.constexpr):
    for turn in range(WHICH, work.chunks, SPEC.preparers):
        _prepare_chunk(buffers, buffers.eliminators.index(WHICH), work, scale, turn, SPEC)
