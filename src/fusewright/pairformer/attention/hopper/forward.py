"""The forward in bf16. The exponentials bound it, so it spends as few other instructions on a score as it can.

Tile: 128 queries of a few rows stay, and keys stream past 64 at a time. The rows share the bias, from registers.
Warp roles: two consumer warpgroups own 64 queries each, and `pipeline.producer` feeds them. A consumer takes the
    exponentials of one row while the tensor cores compute the next row's scores.
Shared memory: up to 225 KiB, for two slots of Q, three of K and V, and two of the bias.
Barriers: a pipeline for each of those. A consumer releases the bias once it is in registers, K and V after the step,
    and Q after the last step.

No maximum is subtracted, since bf16 weights have the range of fp32. A query whose sum of weights leaves the safe range
sets `flag`, and `triangle_attention_redo` computes it again. The sums are of the rounded weights, so a softmax that
picks one key returns its value exactly.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusewright.device.hopper import consumer_release, consumer_wait, opaque_zero, tile_layout, wgmma_layout
from fusewright.device.softmax import LN_2, LOG2_E
from fusewright.device.versions import barrier
from fusewright.pairformer.attention import packing, tiles
from fusewright.pairformer.attention.hopper import pipeline
from fusewright.pairformer.attention.hopper.pipeline import CONSUMERS, TILE, Source, Work, as_operand, start_product
from fusewright.pairformer.attention.portable.forward import is_out_of_range
from fusewright.pairformer.attention.tiles import Sizes, ceil_div


@gluon.jit
def _step(buffers, ones, work, words, hidden, own, turn, outs, sums, PART: gl.constexpr, SPEC: gl.constexpr):
    """One tile of keys, for every row. There are no `words` where the mask hides nothing."""
    PRODUCTS: gl.constexpr = 2 if SPEC.sums == "mma" else 1  # WGMMAs that take a row's weights
    slot = consumer_wait(buffers.streamed.pipeline, turn)
    own, other = own + opaque_zero(turn), slot * SPEC.rows
    pending = start_product(buffers.kept, own, buffers.streamed, other, 0)
    bias = pipeline.take_bias(buffers, turn, PART)
    new_outs, new_sums, operands, older = (), (), (), ()
    for index in gl.static_range(SPEC.rows):
        if index > 1 and SPEC.late:
            scores = warpgroup_mma_wait(PRODUCTS, deps=(pending,) + older)[0]
        else:
            scores = warpgroup_mma_wait(PRODUCTS if index > 0 else 0, deps=[pending])
        if index + 1 < SPEC.rows:
            pending = start_product(buffers.kept, own + index + 1, buffers.streamed, other + index + 1, 0)
        scores = scores * (work.scale * LOG2_E) + bias
        if len(words) > 0:
            scores = pipeline.hide(scores, words[index], hidden[index])
        exact = gl.exp2(scores)
        weights = exact.to(gl.bfloat16)
        if (
            index > 0 and not SPEC.late
        ):  # naming the last row's weights keeps their registers untouched until its WGMMAs have read them
            warpgroup_mma_wait(1 if index + 1 < SPEC.rows else 0, deps=operands)
        older, operands = operands, (as_operand(weights, outs[index]),)
        if SPEC.sums == "mma":
            operands += (as_operand(weights, sums[index]),)
        values = pipeline.matrix(buffers.streamed, 1, other + index)
        new_outs += (warpgroup_mma(operands[0], values, outs[index], is_async=True),)
        if SPEC.sums == "mma":
            new_sums += (warpgroup_mma(operands[1], ones.permute((1, 0)), sums[index], is_async=True),)
        else:
            if SPEC.sums == "rounded":
                exact = weights.to(gl.float32)
            partial = gl.sum(exact.reshape([TILE, TILE // 8, 8]), 1)
            new_sums += (sums[index] + gl.convert_layout(partial, wgmma_layout(8), assert_trivial=True),)

    done = warpgroup_mma_wait(0, deps=new_outs + new_sums + operands + (older if SPEC.late else ()))
    consumer_release(buffers.streamed.pipeline, slot)
    return done[: SPEC.rows], done[SPEC.rows : 2 * SPEC.rows]


@gluon.jit
def _epilogue(out, lse, flag, sizes, place, row, first, total, sums, SPEC: gl.constexpr):
    row_sum = gl.max(sums, 1) if SPEC.sums == "mma" else gl.sum(sums, 1)
    queries = first + gl.arange(0, TILE, row_sum.type.layout)
    inside, logarithm = (queries < sizes.queries) & (row < sizes.rows), gl.log2(row_sum) * LN_2
    gl.store(lse + tiles.line(place, sizes, row) * sizes.queries + queries, logarithm, inside)
    gl.store(flag + gl.zeros_like(queries), 1, inside & is_out_of_range(logarithm))
    factor = gl.convert_layout(1 / row_sum, gl.SliceLayout(1, total.type.layout), assert_trivial=True)
    pipeline.store(out, place, sizes, row, first, sizes.queries, total * factor[:, None], SPEC)


@gluon.jit
def _consumer(buffers, ones, work, mask, out, lse, flag, PART: gl.constexpr, SPEC: gl.constexpr):
    sizes, round, turn = work.sizes, 0, 0
    for number in range(gl.program_id(0), work.count, gl.num_programs(0)):
        place, outs, sums = pipeline.locate(work, number, SPEC), (), ()
        clear = packing.clear_steps(mask, place, sizes, SPEC.rows, TILE)
        hidden = packing.hidden_scores(mask, place, sizes, SPEC.rows)
        for _ in gl.static_range(SPEC.rows):
            outs, sums = outs + (pipeline.zeros(SPEC.width),), sums + (pipeline.zeros(8),)
        slot = consumer_wait(buffers.kept.pipeline, round)
        own = (slot * CONSUMERS + PART) * SPEC.rows
        for step in range(clear):
            outs, sums = _step(buffers, ones, work, (), hidden, own, turn + step, outs, sums, PART, SPEC)
        if mask is not None:
            for step in range(clear, work.steps):
                words = pipeline.words_of(mask, place, sizes, step, SPEC.rows)
                outs, sums = _step(buffers, ones, work, words, hidden, own, turn + step, outs, sums, PART, SPEC)
        consumer_release(buffers.kept.pipeline, slot)

        first = (place.block * CONSUMERS + PART) * TILE
        for index in gl.static_range(SPEC.rows):
            row = place.group * SPEC.rows + index
            _epilogue(out, lse, flag, sizes, place, row, first, outs[index], sums[index], SPEC)
        round, turn = round + 1, turn + work.steps


@gluon.jit(do_not_specialize=[*Sizes._fields, "blocks", "count"])
def triangle_attention_unshifted(
    q, k, v, bias, mask, out, lse, flag, rows, heads, queries, keys, section, blocks, count, scale, SPEC: gl.constexpr
):
    kept, streamed = Source((q,), ()), Source((k, v), ())
    buffers = pipeline.allocate(kept, streamed, bias, SPEC)
    work = Work(Sizes(rows, heads, queries, keys, section), blocks, count, ceil_div(keys, TILE), scale)
    ones = gl.allocate_shared_memory(gl.bfloat16, [8, TILE], tile_layout(TILE))
    ones.store(gl.full([8, TILE], 1, gl.bfloat16, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    fence_async_shared()  # the tensor cores read what ordinary stores just wrote
    barrier()
    gl.warp_specialize(
        [
            (_consumer, (buffers, ones, work, mask, out, lse, flag, 0, SPEC)),
            (_consumer, (buffers, ones, work, mask, out, lse, flag, 1, SPEC)),
            (pipeline.producer, (kept, streamed, bias, buffers, work, SPEC)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[pipeline.CONSUMER_REGISTERS, pipeline.PRODUCER_REGISTERS],
    )
