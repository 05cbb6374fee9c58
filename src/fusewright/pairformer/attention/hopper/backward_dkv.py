"""The gradients of k and v, from transposed scores.

Tile: 128 keys of a few rows stay, and queries stream past 64 at a time. The rows share the bias, from registers.
Warp roles: two consumer warpgroups own 64 keys each, and `pipeline.producer` feeds them.
Shared memory: up to 225 KiB, for slots of K and V, of Q, dO and the statistics, and of the bias.
Barriers: as in the forward.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fusewright.device.hopper import consumer_release, consumer_wait, opaque_zero, wgmma_layout
from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import packing, tiles
from fusewright.pairformer.attention.hopper import pipeline
from fusewright.pairformer.attention.hopper.pipeline import CONSUMERS, TILE, Source, Work, as_operand, start_product
from fusewright.pairformer.attention.tiles import Sizes, ceil_div


@gluon.jit
def _step(buffers, work, own, turn, sums, PART: gl.constexpr, SPEC: gl.constexpr):
    """One tile of queries, for every row. `sums` has each row's dK and then its dV."""
    kept, streamed = buffers.kept, buffers.streamed
    DTYPE: gl.constexpr = kept.matrices[0].dtype
    slot = consumer_wait(streamed.pipeline, turn)
    own, other = own + opaque_zero(turn), slot * SPEC.rows
    pending = start_product(kept, own, streamed, other, 0)
    bias, new_sums, operands = pipeline.take_bias(buffers, turn, PART), (), ()
    for index in gl.static_range(SPEC.rows):
        lse_log2 = pipeline.vector(streamed, 0, other + index, 0)
        if index > 0:  # naming the last row's operands keeps their registers untouched until its WGMMAs have read them
            scores = warpgroup_mma_wait(0, deps=(pending,) + operands)[0]
            pending_dp = start_product(kept, own + index, streamed, other + index, 1)
        else:
            pending_dp = start_product(kept, own, streamed, other, 1)
            scores = warpgroup_mma_wait(1, deps=[pending])
        p = gl.exp2(scores * (work.scale * LOG2_E) + bias - lse_log2)
        delta = pipeline.vector(streamed, 1, other + index, 0)
        pipeline.delay_wait(streamed, turn, SPEC)
        dp = warpgroup_mma_wait(0, deps=[pending_dp])
        operands = (as_operand((p * (dp - delta)).to(DTYPE), sums[0]), as_operand(p.to(DTYPE), sums[0]))
        if index + 1 < SPEC.rows:
            pending = start_product(kept, own + index + 1, streamed, other + index + 1, 0)
        for at in gl.static_range(2):
            right = pipeline.matrix(streamed, at, other + index)
            new_sums += (warpgroup_mma(operands[at], right, sums[2 * index + at], is_async=True),)

    done = warpgroup_mma_wait(0, deps=new_sums + operands)
    consumer_release(streamed.pipeline, slot)
    return done[: 2 * SPEC.rows]


@gluon.jit
def _consumer(buffers, work, mask, dk, dv, PART: gl.constexpr, SPEC: gl.constexpr):
    sizes, round, turn = work.sizes, 0, 0
    for number in range(gl.program_id(0), work.count, gl.num_programs(0)):
        place, sums, valid = pipeline.locate(work, number, SPEC), (), ()
        first = (place.block * CONSUMERS + PART) * TILE
        keys = first + gl.arange(0, TILE, gl.SliceLayout(1, wgmma_layout(SPEC.width)))
        for index in gl.static_range(SPEC.rows):
            sums += (pipeline.zeros(SPEC.width), pipeline.zeros(SPEC.width))
            if mask is not None:
                valid += (packing.is_valid(mask, place, sizes, tiles.row_of(place, sizes, index, SPEC.rows), keys),)
        slot = consumer_wait(buffers.kept.pipeline, round)
        for step in range(work.steps):
            sums = _step(buffers, work, (slot * CONSUMERS + PART) * SPEC.rows, turn + step, sums, PART, SPEC)
        consumer_release(buffers.kept.pipeline, slot)

        for index in gl.static_range(SPEC.rows):
            row, dk_tile, dv_tile = place.group * SPEC.rows + index, sums[2 * index] * work.scale, sums[2 * index + 1]
            if mask is not None:  # a key's sums involve no other key, so the mask can wait until they are complete
                dk_tile = gl.where(valid[index][:, None], dk_tile, 0.0)
                dv_tile = gl.where(valid[index][:, None], dv_tile, 0.0)
            pipeline.store(dk, place, sizes, row, first, sizes.keys, dk_tile, SPEC)
            pipeline.store(dv, place, sizes, row, first, sizes.keys, dv_tile, SPEC)
        round, turn = round + 1, turn + work.steps


@gluon.jit(do_not_specialize=[*Sizes._fields, "blocks", "count"])
def triangle_attention_hopper_dkv(
    q, k, v, d_out, lse_log2, delta, bias, mask, dk, dv, rows, heads, queries, keys, section, blocks, count, scale,
    SPEC: gl.constexpr,
):  # fmt: skip
    kept, streamed = Source((k, v), ()), Source((q, d_out), (lse_log2, delta))
    buffers = pipeline.allocate(kept, streamed, bias, SPEC)
    work = Work(Sizes(rows, heads, queries, keys, section), blocks, count, ceil_div(queries, TILE), scale)
    gl.warp_specialize(
        [
            (_consumer, (buffers, work, mask, dk, dv, 0, SPEC)),
            (_consumer, (buffers, work, mask, dk, dv, 1, SPEC)),
            (pipeline.producer, (kept, streamed, bias, buffers, work, SPEC)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[pipeline.CONSUMER_REGISTERS, pipeline.PRODUCER_REGISTERS],
    )
