"""The gradient of q.

Tile: 128 queries of a few rows stay, and keys stream past 64 at a time. The rows share the bias, from registers.
Warp roles: two consumer warpgroups own 64 queries each, and `pipeline.producer` feeds them.
Shared memory: up to 225 KiB, for slots of Q, dO and the statistics, of K and V, and of the bias.
Barriers: as in the forward.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fusewright.device.hopper import consumer_release, consumer_wait, opaque_zero
from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import packing
from fusewright.pairformer.attention.hopper import pipeline
from fusewright.pairformer.attention.hopper.pipeline import CONSUMERS, TILE, Source, Work, start_product
from fusewright.pairformer.attention.tiles import Sizes, ceil_div


@gluon.jit
def _step(buffers, work, words, own, turn, sums, PART: gl.constexpr, SPEC: gl.constexpr):
    """One tile of keys, for every row. There are no `words` where the mask hides nothing."""
    kept, streamed = buffers.kept, buffers.streamed
    slot = consumer_wait(streamed.pipeline, turn)
    own, other = own + opaque_zero(turn), slot * SPEC.rows
    pending = start_product(kept, own, streamed, other, 0)
    bias, new_sums, operands = pipeline.take_bias(buffers, turn, PART), (), ()
    for index in gl.static_range(SPEC.rows):
        pending_dp = start_product(kept, own + index, streamed, other + index, 1)
        lse_log2, delta = pipeline.vector(kept, 0, own + index, 1), pipeline.vector(kept, 1, own + index, 1)
        scores = warpgroup_mma_wait(2 if index > 0 else 1, deps=[pending]) * (work.scale * LOG2_E) + bias
        if len(words) > 0:
            scores = pipeline.hide(scores, words[index], float("-inf"))
        p = gl.exp2(scores - lse_log2)
        pipeline.delay_wait(streamed, turn, SPEC)
        # Naming the last row's operand keeps its registers untouched until its WGMMA has read them.
        if index > 0:
            dp = warpgroup_mma_wait(0, deps=(pending_dp,) + operands)[0]
        else:
            dp = warpgroup_mma_wait(0, deps=[pending_dp])
        operands = (pipeline.as_operand((p * (dp - delta)).to(streamed.matrices[0].dtype), sums[index]),)
        if index + 1 < SPEC.rows:
            pending = start_product(kept, own + index + 1, streamed, other + index + 1, 0)
        keys = pipeline.matrix(streamed, 0, other + index)
        new_sums += (warpgroup_mma(operands[0], keys, sums[index], is_async=True),)

    done = warpgroup_mma_wait(0, deps=new_sums + operands)
    consumer_release(streamed.pipeline, slot)
    return done[: SPEC.rows]


@gluon.jit
def _consumer(buffers, work, mask, dq, PART: gl.constexpr, SPEC: gl.constexpr):
    sizes, round, turn = work.sizes, 0, 0
    for number in range(gl.program_id(0), work.count, gl.num_programs(0)):
        place, sums = pipeline.locate(work, number, SPEC), ()
        clear = packing.clear_steps(mask, place, sizes, SPEC.rows, TILE)
        for _ in gl.static_range(SPEC.rows):
            sums += (pipeline.zeros(SPEC.width),)
        slot = consumer_wait(buffers.kept.pipeline, round)
        own = (slot * CONSUMERS + PART) * SPEC.rows
        for step in range(clear):
            sums = _step(buffers, work, (), own, turn + step, sums, PART, SPEC)
        if mask is not None:
            for step in range(clear, work.steps):
                words = pipeline.words_of(mask, place, sizes, step, SPEC.rows)
                sums = _step(buffers, work, words, own, turn + step, sums, PART, SPEC)
        consumer_release(buffers.kept.pipeline, slot)

        first = (place.block * CONSUMERS + PART) * TILE
        for index in gl.static_range(SPEC.rows):
            row = place.group * SPEC.rows + index
            pipeline.store(dq, place, sizes, row, first, sizes.queries, sums[index] * work.scale, SPEC)
        round, turn = round + 1, turn + work.steps


@gluon.jit(do_not_specialize=[*Sizes._fields, "blocks", "count"])
def triangle_attention_hopper_dq(
    q, k, v, d_out, lse_log2, delta, bias, mask, dq, rows, heads, queries, keys, section, blocks, count, scale,
    SPEC: gl.constexpr,
):  # fmt: skip
    kept, streamed = Source((q, d_out), (lse_log2, delta)), Source((k, v), ())
    buffers = pipeline.allocate(kept, streamed, bias, SPEC)
    work = Work(Sizes(rows, heads, queries, keys, section), blocks, count, ceil_div(keys, TILE), scale)
    gl.warp_specialize(
        [
            (_consumer, (buffers, work, mask, dq, 0, SPEC)),
            (_consumer, (buffers, work, mask, dq, 1, SPEC)),
            (pipeline.producer, (kept, streamed, bias, buffers, work, SPEC)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[pipeline.CONSUMER_REGISTERS, pipeline.PRODUCER_REGISTERS],
    )
