"""The backward for head dims up to 128: dK and dV, and in the fused form also dQ.

Tile: 128 keys stay, and queries stream past 64 at a time (mostly 128 at head dim 64).
Warp roles: two consumer warpgroups own dK and dV of 64 keys each, and `q_producer` feeds them. Scores are computed
    transposed (K Qᵀ), so that P and dS feed the WGMMAs for dV and dK straight from registers.
Shared memory: up to 208 KiB, for one or two slots of K and V, two or three each of Q and dO, and any dS.
Barriers: the producer's three pipelines, for K with V, Q and dO. In the fused form, each consumer also waits until both
    have written a step's dS. It computes that step's dQ one step late, so that this wait is short.

The fused form takes five GEMMs, where two passes take seven. It adds dQ to fp32 sums with vector atomics, so the last
bits of dQ vary from run to run. `attention_convert_dq` then turns those sums into the result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.attention.flash import common
from fusewright.attention.flash.hopper import consumer
from fusewright.attention.flash.hopper.consumer import await_work, kept_rows, read_place, tiles
from fusewright.attention.flash.hopper.producer import (
    DONE,
    allocate,
    q_producer,
)
from fusewright.attention.flash.portable.backward import padded_block
from fusewright.device.hopper import (
    Pipeline,
    consumer_release,
    consumer_wait,
    make_barriers,
    opaque_zero,
    tile_layout,
)
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait

PIECE = tl.constexpr(64)  # the fp32 sums of dQ lie in pieces of 64 × 64, in the order of a WGMMA's registers


class Exchange(NamedTuple):
    """dS of all the keys. Each warpgroup writes half of it and reads all of it.

    The two slots need no barriers that free them, since a warpgroup commits a turn only after reading the one before.
    """

    tiles: Any
    pipeline: Any


@gluon.jit
def _start_dq(buffers, exchange, kept_slot, turn, HALF: gl.constexpr, SPEC: gl.constexpr):
    """A step's dQ is two pieces, one for each warpgroup: halves of its columns, or at width 64 of its rows."""
    tile = exchange.tiles.index(consumer_wait(exchange.pipeline, turn))
    k = tiles(buffers.kept.first, kept_slot + opaque_zero(turn))[0]
    left = tile.slice(64 * HALF, 64, dim=1) if SPEC.width == 64 else tile
    right = k if SPEC.width == 64 else k.slice(64 * HALF, 64, dim=1)
    return warpgroup_mma(left.permute((1, 0)), right, consumer.zeros(64), use_acc=False, is_async=True)


@gluon.jit
def _atomic_add(target, piece):
    """Each thread adds 16 adjacent bytes at a time, and each warp 512."""
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    # Rows split into (warp, register, lane), columns into (register, lane, register).
    piece = piece.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([PIECE * PIECE])
    piece = gl.convert_layout(piece, layout, assert_trivial=True)
    gl.atomic_add(target + gl.arange(0, PIECE * PIECE, layout), piece, sem="relaxed")


@gluon.jit
def _add_dq(call, place, dq, HALF: gl.constexpr, SPEC: gl.constexpr):
    _atomic_add(call.tensors.dq_sums + place.to(gl.int64) * SPEC.width + HALF * PIECE * PIECE, dq)


@gluon.jit
def _step(
    call, buffers, ds_out, kept_slot, turn, state, partial, FIRST: gl.constexpr, HALF: gl.constexpr, SPEC: gl.constexpr
):
    """The state is dK, dV, and where the dQ of the last step goes."""
    dk, dv, place = state
    kept, queries, gradients = buffers.kept, buffers.first, buffers.second
    slot = consumer_wait(queries.pipeline, turn)
    q = tiles(queries.tiles, slot)
    pending_scores = consumer.start_gemm_nt(kept_rows(kept.first, kept_slot, turn, 64 * HALF), q)
    d_out_slot = consumer_wait(gradients.pipeline, turn)
    d_out = tiles(gradients.tiles, d_out_slot)
    pending_d_weights = consumer.start_gemm_nt(kept_rows(kept.second, kept_slot, turn, 64 * HALF), d_out)

    EARLY: gl.constexpr = SPEC.block_m == 64  # whether there are registers to read the LSE into ahead of the wait
    if EARLY:
        lse = consumer.per_query(queries, slot, SPEC.block_m)
    scores = common.apply_cap(call, warpgroup_mma_wait(1, deps=[pending_scores]), SPEC)
    if partial:
        scores = consumer.hide_from_columns(scores, buffers.words.index(slot).slice(64 * HALF, 64, dim=1))
    if not EARLY:
        lse = consumer.per_query(queries, slot, SPEC.block_m)
    weights = gl.exp2(scores * call.sizes.scale_log2 - lse)
    weights_operand = consumer.as_operand(weights.to(q[0].dtype), dv)
    if SPEC.early_dv:
        pending_dv = warpgroup_mma(weights_operand, d_out[0], dv, is_async=True)
    d_weights = warpgroup_mma_wait(1 if SPEC.early_dv else 0, deps=[pending_d_weights])
    delta = consumer.per_query(gradients, d_out_slot, SPEC.block_m)
    d_scores = (common.times_cap_slope(weights, scores, SPEC) * (d_weights - delta)).to(q[0].dtype)
    scores_operand = consumer.as_operand(d_scores, dk)
    if not SPEC.early_dv:
        pending_dv = warpgroup_mma(weights_operand, d_out[0], dv, is_async=True)

    ADDS: gl.constexpr = SPEC.kernel == "fused" and not FIRST
    if ADDS:
        pending_dq = _start_dq(buffers, ds_out, kept_slot, turn - 1, HALF, SPEC)
    pending_dk = warpgroup_mma(scores_operand, q[0], dk, is_async=True)  # last, to run under the stores and atomics
    if SPEC.kernel == "fused":
        ds_out.tiles.index(turn & 1).slice(64 * HALF, 64).store(d_scores)
        fence_async_shared()  # the tensor cores read what ordinary stores just wrote
    if SPEC.stores:
        consumer.store_ds(call, ds_out[HALF], d_scores, read_place(buffers, slot) + 128 * HALF)
    if ADDS:
        dq, dv, weights_operand = warpgroup_mma_wait(1, deps=[pending_dq, pending_dv, weights_operand])
    else:
        dv, weights_operand = warpgroup_mma_wait(1, deps=[pending_dv, weights_operand])
    consumer_release(gradients.pipeline, d_out_slot)
    if SPEC.kernel == "fused":
        mbarrier.arrive(ds_out.pipeline.full.index(turn & 1))  # the release has already synchronized the warps
        if ADDS:
            _add_dq(call, place, dq, HALF, SPEC)
        place = read_place(buffers, slot)
    dk, scores_operand = warpgroup_mma_wait(0, deps=[pending_dk, scores_operand])
    consumer_release(queries.pipeline, slot)
    return dk, dv, place


@gluon.jit
def _block(call, buffers, ds_out, work, slot, turn, HALF: gl.constexpr, SPEC: gl.constexpr):
    """dK and dV of the keys in a kept slot, which it releases."""
    state = consumer.zeros(SPEC.width), consumer.zeros(SPEC.value_width), 0
    first_full, end = turn + work.partial, turn + work.steps
    if SPEC.kernel == "fused":
        if work.steps > 0:
            state = _step(call, buffers, ds_out, slot, turn, state, work.partial > 0, True, HALF, SPEC)
        turn += 1
    for partial_turn in range(turn, first_full):
        state = _step(call, buffers, ds_out, slot, partial_turn, state, True, False, HALF, SPEC)
    for full_turn in range(gl.maximum(turn, first_full), end):
        state = _step(call, buffers, ds_out, slot, full_turn, state, False, False, HALF, SPEC)
    dk, dv, place = state
    if SPEC.kernel == "fused" and work.steps > 0:
        dq = warpgroup_mma_wait(0, deps=[_start_dq(buffers, ds_out, slot, end - 1, HALF, SPEC)])
        consumer_release(buffers.kept.pipeline, slot)
        _add_dq(call, place, dq, HALF, SPEC)
    else:
        consumer_release(buffers.kept.pipeline, slot)
    return dk, dv


@gluon.jit
def dkv_consumer(call, buffers, ds_out, HALF: gl.constexpr, SPEC: gl.constexpr):
    """`ds_out` is where dS goes: an `Exchange`, each warpgroup's staging tile for the workspace, or nowhere."""
    round, turn = 0, 0
    work, kept_slot = await_work(buffers.kept, round)
    while work.steps != DONE:
        dk, dv = _block(call, buffers, ds_out, work, kept_slot, turn, HALF, SPEC)
        keys, heads = call.sizes.keys, call.sizes.heads // call.sizes.group
        if SPEC.kernel == "fused":  # `attention_convert_dq` marks its blocks
            consumer.store(call.tensors.dk, work.block, (dk,), call.sizes.sm_scale, keys, heads, 64 * HALF, SPEC.dim)
        else:
            consumer.store_dk(call, work.block, (dk,), 64 * HALF, SPEC)
        consumer.store(call.tensors.dv, work.block, (dv,), 1.0, keys, heads, 64 * HALF, SPEC.value_dim)
        round, turn = round + 1, turn + work.steps
        work, kept_slot = await_work(buffers.kept, round)
    consumer.finish_ds_stores(SPEC)


@gluon.jit
def attention_backward_d128(call, SPEC: gl.constexpr):
    buffers, ds_out = allocate(call, SPEC), ()
    if SPEC.kernel == "fused":
        gl.static_assert(SPEC.block_m * SPEC.width == 2 * PIECE * PIECE)
        d_scores = gl.allocate_shared_memory(
            call.descs.q[0].dtype, [2, SPEC.block_n, SPEC.block_m], tile_layout(SPEC.block_m)
        )
        written = make_barriers(2, 2)
        ds_out = Exchange(d_scores, Pipeline(written, written))
    if SPEC.stores:
        ds_out = consumer.allocate_staging(call), consumer.allocate_staging(call)
    gl.warp_specialize(
        [
            (dkv_consumer, (call, buffers, ds_out, 0, SPEC)),
            (dkv_consumer, (call, buffers, ds_out, 1, SPEC)),
            (q_producer, (call, buffers, SPEC)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=SPEC.registers,
    )


@triton.jit
def _test_dk(call, block, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPEC: tl.constexpr):
    rows, columns = block.first + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    keys, heads = call.sizes.keys, call.sizes.heads // call.sizes.group
    pointers, inside = common.packed_pointers(call.tensors.dk, block, rows, columns, keys, heads, SPEC.dim)
    common.mark_dk(call, block, tl.load(pointers, inside, 0.0).to(tl.float32))


@triton.jit
def _mark_keys(call, block, dq_is_bad, SPEC: tl.constexpr):
    """Marks all `sizes.blocks` tiles of dK from a few of their numbers, which costs less than a test in the consumers.

    dK is dSᵀ Q. A bad number in Q spoils a whole column of a tile. One in dS spoils a whole row, and dQ too.
    """
    kv_heads, tiles = call.sizes.heads // call.sizes.group, common.tile_count(call.sizes.keys)
    for number in range(tl.program_id(0), call.sizes.blocks, tl.num_programs(0)):
        _test_dk(call, common.block_at(tl.cast(number, tl.int32), kv_heads, tiles, common.TILE), 1, SPEC.width, SPEC)
    if dq_is_bad:
        for tile in range(tiles):
            first = tl.cast(tile, tl.int32) * common.TILE
            _test_dk(call, common.Block(block.batch, block.head // call.sizes.group, first), common.TILE, 1, SPEC)


@triton.jit
def attention_convert_dq(call, SPEC: tl.constexpr):
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    block = padded_block(call, PIECE)
    source = call.tensors.dq_sums + common.padded_row(call, block.batch, block.head, block.first) * SPEC.width
    sums = tl.load(source + tl.arange(0, PIECE * SPEC.width)) * call.sizes.sm_scale
    is_bad = common.nonfinite(tl.sum(sums))
    pieces = sums.to(call.tensors.dq.dtype.element_ty).reshape(SPEC.width // PIECE, 8, 4, 8, 4, 2, 2)
    dq = pieces.permute(2, 5, 3, 0, 1, 4, 6).reshape(PIECE, SPEC.width)
    common.store_rows(call.tensors.dq, block, dq, call.sizes.queries, call.sizes.heads, SPEC.dim)
    tl.store(call.tensors.query_marks + common.mark_place(block, call.sizes.heads, call.sizes.queries), 1, is_bad)
    _mark_keys(call, block, is_bad, SPEC)
