"""The forward. Two warpgroups own 64 query rows each, and run the softmax of one tile while the tensor cores multiply
the weights of the tile before it by their values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fusewright.attention import softmax
from fusewright.attention.hopper import products
from fusewright.attention.hopper.buffers import DONE, allocate, await_work, kept_rows, tiles
from fusewright.attention.hopper.loader import stream_keys_role
from fusewright.runtime.hopper import acquire, product_layout, release


@gluon.jit
def _start_scores(buffers, q_slot, turn, HALF: gl.constexpr):
    slot = acquire(buffers.first.ring, turn)
    q = kept_rows(buffers.kept.first, q_slot, turn, 64 * HALF)
    return products.start_scores(q, tiles(buffers.first.tiles, slot)), slot


@gluon.jit
def _hide(scores, buffers, slot, HALF: gl.constexpr):
    return products.hide_from_rows(scores, buffers.words.index(slot).slice(2 * HALF, 2))


@gluon.jit
def _weigh(call, scores, row_max):
    new_max = gl.maximum(row_max, gl.max(scores, 1) * call.sizes.scale_log2)
    return new_max, gl.exp2(scores * call.sizes.scale_log2 - new_max[:, None])


@gluon.jit
def _attend(call, buffers, work, q_slot, first_turn, out, row_max, HALF: gl.constexpr, SPEC: gl.constexpr):
    """There must be at least one step."""
    DTYPE: gl.constexpr = buffers.first.tiles[0].dtype
    keys, values = buffers.first, buffers.second
    pending_scores, slot = _start_scores(buffers, q_slot, first_turn, HALF)
    scores = softmax.capped(call, warpgroup_mma_wait(0, deps=[pending_scores]), SPEC)
    if work.partial > 0:
        scores = _hide(scores, buffers, slot, HALF)
    release(keys.ring, slot)
    row_max, weights = _weigh(call, scores, row_max)
    row_sum = gl.sum(weights, 1)

    first_full, end = first_turn + gl.maximum(work.partial, 1), first_turn + work.steps
    for full in gl.static_range(2):
        for turn in range(first_full if full else first_turn + 1, end if full else first_full):
            # Weights cross iterations in fp32: 16-bit ones would be unpacked and packed again in each.
            operand = products.as_operand(weights.to(DTYPE), out)
            pending_scores, slot = _start_scores(buffers, q_slot, turn, HALF)
            value_slot = acquire(values.ring, turn - 1)
            pending_out = warpgroup_mma(operand, tiles(values.tiles, value_slot)[0], out, is_async=True)

            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            if full:
                release(keys.ring, slot)
            scores = softmax.capped(call, scores, SPEC)
            if not full:
                scores = _hide(scores, buffers, slot, HALF)
                release(keys.ring, slot)
            new_max, weights = _weigh(call, scores, row_max)
            decay = gl.exp2(row_max - new_max)
            row_max, row_sum = new_max, row_sum * decay + gl.sum(weights, 1)

            products.delay_wait(values.ring, turn - 1, SPEC)
            # Naming the operand keeps its registers untouched until the product has read them.
            out, operand = warpgroup_mma_wait(0, deps=[pending_out, operand])
            release(values.ring, value_slot)
            out *= gl.convert_layout(decay, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]

    release(buffers.kept.ring, q_slot)
    value_slot = acquire(values.ring, end - 1)
    out = warpgroup_mma(products.as_operand(weights.to(DTYPE), out), tiles(values.tiles, value_slot)[0], out)
    release(values.ring, value_slot)
    return out, row_max, row_sum


@gluon.jit
def attend_role(call, buffers, HALF: gl.constexpr, SPEC: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(SPEC.keys))
    round, turn = 0, 0
    work, q_slot = await_work(buffers.kept, round)
    while work.steps != DONE:
        out, block = products.zeros(SPEC.value_width), work.block
        row_max, row_sum = gl.full([64], softmax.LOWEST, gl.float32, BY_ROW), gl.zeros([64], gl.float32, BY_ROW)
        if work.steps > 0:
            out, row_max, row_sum = _attend(call, buffers, work, q_slot, turn, out, row_max, HALF, SPEC)
        else:
            release(buffers.kept.ring, q_slot)
        factor, lse = softmax.finish(call, block.head, row_max, row_sum)
        factor = gl.convert_layout(factor, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]
        queries, heads = call.sizes.queries, call.sizes.heads
        products.store(call.tensors.out, block, (out,), factor, queries, heads, 64 * HALF, SPEC.value_dim)
        softmax.store_lse(call, block, block.first + 64 * HALF + gl.arange(0, 64, BY_ROW), lse)
        round, turn = round + 1, turn + work.steps
        work, q_slot = await_work(buffers.kept, round)


@gluon.jit
def attention_forward(call, SPEC: gl.constexpr):
    buffers = allocate(call, SPEC)
    gl.warp_specialize(
        [
            (attend_role, (call, buffers, 0, SPEC)),
            (attend_role, (call, buffers, 1, SPEC)),
            (stream_keys_role, (call, buffers, SPEC)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=SPEC.registers,
    )
