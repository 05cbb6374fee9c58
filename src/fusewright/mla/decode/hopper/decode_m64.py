"""MLA decode for 64 query rows a block over a 16-bit cache, in tiles of 32 keys. The tensor cores set its pace.

The output takes half of the register file, so two warpgroups hold half of its columns each:

    role              does                          waits on        signals
    producer          copies keys                   keys.free       keys.full
    score             S = Q K^T, and the softmax    keys.full       handoff.full
    accumulate (two)  O += P V, epilogue            handoff.full    keys.free

Shared memory at 512 + 64 columns: 180 KiB of keys and 20 KiB of weights (5 stages), and 24 KiB for the query columns
that the scorer does not keep in registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.device import hopper, softmax, split_kv
from fusewright.device.hopper import consumer_release, consumer_wait, opaque_zero, producer_commit, tile_layout
from fusewright.device.versions import barrier, cp_async
from fusewright.mla.decode import common
from fusewright.mla.decode.hopper import producer
from fusewright.mla.decode.hopper.producer import await_start
from fusewright.mla.decode.nvidia.loads import page_lanes, scan_lanes

CHUNK = gl.constexpr(128)
BY_LANE = gl.constexpr(hopper.row_owner_layout(4, 1))  # one number for each of the four threads that share a row


class Handoff(NamedTuple):
    """What the scorer leaves for the accumulators, in the slot that the tile's keys have."""

    weights: Any
    decays: Any
    inverse_sums: Any  # written with a segment's last tile
    pipeline: Any


@gluon.jit
def _stage_queries(call, segment, tiles, ACC_LAYOUT: gl.constexpr, SPEC: gl.constexpr):
    """An operand for each chunk of columns: in registers, except the last chunk and the RoPE columns."""
    HELD: gl.constexpr = SPEC.latent // CHUNK - 1
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])  # one row, so one address, a thread
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, CHUNK, gl.SliceLayout(0, layout))
    source = common.query_rows(call, segment, rows)[:, None]
    real = (rows < split_kv.row_count(call, segment))[:, None]
    held = ()
    for chunk in gl.static_range(HELD):  # through a tile, since an operand's own layout loads 4 bytes at a time
        tiles[0].store(gl.load(source + chunk * CHUNK + columns[None, :], real, 0.0))
        held += (tiles[0].load(gl.DotOperandLayout(0, ACC_LAYOUT, 2)),)
    for index in gl.static_range(len(tiles)):
        columns = (HELD + index) * CHUNK + gl.arange(0, tiles[index].shape[1], gl.SliceLayout(0, layout))
        cp_async(tiles[index], source + columns[None, :], real)
    async_copy.commit_group()
    async_copy.wait_group(0)
    return held + tiles


@gluon.jit
def _issue_qk(queries, keys, slot, pending, FIRST: gl.constexpr, END: gl.constexpr):
    """Issues the WGMMAs of the chunks from FIRST to END."""
    HALF: gl.constexpr = keys.latent[0].shape[2]
    for chunk in gl.static_range(FIRST, min(END, len(queries))):
        if chunk * CHUNK < 2 * HALF:
            operand = keys.latent[chunk * CHUNK // HALF].index(slot).slice(chunk * CHUNK % HALF, CHUNK, dim=1)
        else:
            operand = keys.rope[0].index(slot)
        pending = warpgroup_mma(queries[chunk], operand.permute((1, 0)), pending, use_acc=chunk > 0, is_async=True)
    return pending


@gluon.jit
def _apply_mask(call, segment, step, scores, SPEC: gl.constexpr):
    tokens = segment.begin + step * SPEC.block_n + gl.arange(0, SPEC.block_n, gl.SliceLayout(0, scores.type.layout))
    limits = common.key_limits(call, segment, gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout)))
    return gl.where(tokens[None, :] < limits[:, None], scores, -float("inf"))


@gluon.jit
def _softmax_step(handoff, slot, scores, row_max, sums):
    """One step of the softmax. Each thread keeps its own sums of weights, which are added up at the end."""
    row_max, decay, weights = softmax.step(scores, row_max)
    handoff.weights.index(slot).store(weights.to(handoff.weights.dtype))
    handoff.decays.index(slot).store(decay)
    own = gl.sum(gl.sum(weights.reshape([64, weights.shape[1] // 8, 4, 2]), 3), 1)
    decay = gl.convert_layout(decay, gl.SliceLayout(1, BY_LANE), assert_trivial=True)
    return row_max, sums * decay[:, None] + gl.convert_layout(own, BY_LANE, assert_trivial=True)


@gluon.jit
def _score_segment(call, segment, keys, handoff, tiles, turn, SPEC: gl.constexpr):
    ACC_LAYOUT: gl.constexpr = hopper.wgmma_layout(SPEC.block_n)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ACC_LAYOUT)
    HANDOVER: gl.constexpr = SPEC.latent // CHUNK
    queries = _stage_queries(call, segment, tiles, ACC_LAYOUT, SPEC)
    unused, scale = gl.zeros([64, SPEC.block_n], gl.float32, ACC_LAYOUT), common.score_scale(call, SPEC)
    row_max, sums = gl.full([64], softmax.LOWEST, gl.float32, BY_ROW), gl.zeros([64, 4], gl.float32, BY_LANE)
    # The first tiles need no mask and, if they come by TMA, no fence. They have a loop of their own.
    plain_steps = gl.minimum((segment.end - segment.begin - segment.queries + 1) // SPEC.block_n, segment.steps)
    if call.descriptors.latent is not None:
        plain_steps = gl.minimum(plain_steps, producer.tma_steps(call, segment, SPEC))

    step, slot = 0, consumer_wait(keys.pipeline, turn)
    fence_async_shared()  # the tensor cores read what threads have stored: the queries, and perhaps the keys
    barrier()
    pending = _issue_qk(queries, keys, slot, unused, 0, len(queries))
    next_slot = consumer_wait(keys.pipeline, turn + 1, segment.steps > 1)
    qk = warpgroup_mma_wait(0, deps=[pending])
    for masked in gl.static_range(2):
        while step + 1 < (segment.steps if masked else plain_steps):
            scores = common.capped(call, qk * scale, SPEC)
            if masked:
                scores = _apply_mask(call, segment, step, scores, SPEC)
            row_max, sums = _softmax_step(handoff, slot, scores, row_max, sums)
            if masked or call.descriptors.latent is None:
                fence_async_shared()
            pending = _issue_qk(queries, keys, next_slot, unused, 0, HANDOVER)
            producer_commit(handoff.pipeline, slot)  # only now, so that P V overlaps the next softmax
            pending = _issue_qk(queries, keys, next_slot, pending, HANDOVER, len(queries))
            step, slot = step + 1, next_slot
            next_slot = consumer_wait(keys.pipeline, turn + step + 1, step + 1 < segment.steps)
            qk = warpgroup_mma_wait(0, deps=[pending])

    scores = _apply_mask(call, segment, step, common.capped(call, qk * scale, SPEC), SPEC)
    row_max, sums = _softmax_step(handoff, slot, scores, row_max, sums)
    row_sum = gl.convert_layout(gl.sum(sums, 1), BY_ROW, assert_trivial=True)
    handoff.inverse_sums.index(slot).store(split_kv.inverse(row_sum))
    split_kv.store_lse(call, segment, gl.arange(0, 64, BY_ROW), row_max + gl.log2(row_sum), SPEC)
    producer_commit(handoff.pipeline, slot)  # after the LSE, which an accumulator may replace with NaN


@gluon.jit
def score_role(call, start, keys, handoff, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = keys.latent[0].dtype
    buffers = (gl.allocate_shared_memory(DTYPE, [1, 64, CHUNK], tile_layout(CHUNK)),)
    if SPEC.rope > 0:
        buffers += (gl.allocate_shared_memory(DTYPE, [1, 64, SPEC.rope], tile_layout(SPEC.rope)),)

    cursor, turn = await_start(start, SPEC), 0
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        tiles = ()
        for index in gl.static_range(len(buffers)):
            tiles += (buffers[index].index(opaque_zero(turn)),)
        if segment.steps > 0:
            _score_segment(call, segment, keys, handoff, tiles, turn, SPEC)
        turn += segment.steps


@gluon.jit
def _store_by_shared(outputs, out, tile, count, zero, SPEC: gl.constexpr):
    """Stores 16 bytes a thread, by way of a finished tile of values, which holds half of the output at a time."""
    WIDTH: gl.constexpr = out.shape[1] // 2
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, layout)), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    rows += zero  # keeps the addresses from being hoisted
    halves = gl.split(out.reshape([64, 2, WIDTH]).permute((0, 2, 1)))
    for half in gl.static_range(2):
        barrier()
        tile.store(halves[half].reshape([2, 32, WIDTH]).permute((1, 0, 2)).reshape([32, 2 * WIDTH]))
        barrier()
        for lower in gl.static_range(2):
            target = outputs + (32 * lower + rows[:, None]) * SPEC.latent + half * WIDTH + columns[None, :]
            gl.store(target, tile.slice(lower * WIDTH, WIDTH, dim=1).load(layout), 32 * lower + rows[:, None] < count)
    fence_async_shared()  # TMA writes there next


@gluon.jit
def accumulate_role(call, start, values, handoff, HALF: gl.constexpr, SPEC: gl.constexpr):
    ACC_LAYOUT: gl.constexpr = hopper.wgmma_layout(
        128
    )  # one of 256 columns needs more registers than a launch can have
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ACC_LAYOUT)
    cursor, turn = await_start(start, SPEC), 0
    descend = common.queries_descend(call, scan_lanes())
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        # Here, since this role has time and registers to spare until the first weights come. The scorer has neither.
        invalid = common.is_invalid(call, segment, descend, page_lanes(SPEC) + opaque_zero(turn), SPEC)
        out = gl.zeros([64, SPEC.latent // 2], gl.float32, ACC_LAYOUT)
        for step in range(segment.steps):
            slot = consumer_wait(handoff.pipeline, turn)
            decay = handoff.decays.index(slot).load(BY_ROW)
            fence_async_shared()  # the tensor cores read what the scorer's ordinary stores wrote
            out = warpgroup_mma(handoff.weights.index(slot), values.index(slot), hopper.rescale_rows(out, decay))
            if step < segment.steps - 1:
                consumer_release(handoff.pipeline, slot)
            turn += 1

        if segment.steps > 0:
            last_slot, count = (turn - 1) % SPEC.stages, split_kv.row_count(call, segment)
            factor = handoff.inverse_sums.index(last_slot).load(BY_ROW)
            if invalid:
                factor = gl.full([64], float("nan"), gl.float32, BY_ROW)
                split_kv.store_lse(call, segment, gl.arange(0, 64, BY_ROW) + opaque_zero(turn), factor, SPEC)
            if segment.steps == segment.tiles:
                outputs = call.tensors.out + split_kv.first_output_row(call, segment) * SPEC.latent
            else:
                rows, peaks = gl.arange(0, 64, BY_ROW) + opaque_zero(turn), split_kv.row_peaks((out,), 1)
                factor = split_kv.scale_partial(call, segment, rows, peaks, factor, HALF, SPEC)
                outputs = split_kv.own_partial_rows(call, segment, SPEC)[0].to(call.tensors.out.dtype)
            out = hopper.rescale_rows(out, factor)  # in place; a plain multiplication spills
            if segment.steps == segment.tiles:
                bits = out.to(values.dtype)
            else:
                bits = out.to(gl.float16).to(values.dtype, bitcast=True)
            outputs += HALF * (SPEC.latent // 2)
            _store_by_shared(outputs, bits, values.index(last_slot), count, opaque_zero(turn), SPEC)
            consumer_release(handoff.pipeline, last_slot)


@gluon.jit
def mla_decode_m64(call, SPEC: gl.constexpr):
    start, keys = producer.allocate_start(), producer.allocate_keys(call, SPEC.latent // 2, 2, SPEC)
    handoff = Handoff(
        gl.allocate_shared_memory(keys.latent[0].dtype, [SPEC.stages, 64, SPEC.block_n], tile_layout(SPEC.block_n)),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, 64], hopper.plain_layout(1)),
        gl.allocate_shared_memory(gl.float32, [SPEC.stages, 64], hopper.plain_layout(1)),
        hopper.Pipeline(hopper.make_barriers(SPEC.stages, 1), keys.pipeline.free),
    )
    gl.warp_specialize(
        [
            (score_role, (call, start, keys, handoff, SPEC)),
            (accumulate_role, (call, start, keys.latent[0], handoff, 0, SPEC)),
            (accumulate_role, (call, start, keys.latent[1], handoff, 1, SPEC)),
            (producer.producer_role, (call, start, keys, SPEC)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=SPEC.registers,
    )
