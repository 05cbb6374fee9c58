"""The backward for head dims above 128, with mma.sync: dK and dV, and in the fused form also dQ.

Tile: 64 keys stay, and queries stream past 32 at a time.
Warp roles: eight warps, all of which copy. Each computes 16 × 16 of the transposed scores, with its rows of V in
    registers. It owns 32 keys and a quarter of the columns of dK and dV, so P and dS go through shared memory.
Shared memory: up to 73 KiB, for K, one slot of Q and dO with their LSE and delta, P and dS.
Barriers: three in a step: the slot has landed; P and dS are written; the slot is free. It fills during dQ's GEMM.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.attention.flash import common
from fusewright.attention.flash.ampere import keys, tiles
from fusewright.device.versions import barrier


@gluon.jit
def attention_backward_d256_mma(call, SPEC: gl.constexpr):
    scores_layout: gl.constexpr = tiles.mma_layout(4, 2)
    sums_layout: gl.constexpr = tiles.mma_layout(2, 4)
    dtype: gl.constexpr = call.tensors.q.dtype.element_ty
    block = common.locate_block(call, gl.program_id(0), SPEC)
    k, v = keys.load_keys(call, block, scores_layout, SPEC)
    slot = keys.allocate_slot(dtype, SPEC)
    weights_tile = tiles.allocate(dtype, SPEC.block_n, SPEC.block_m)
    d_scores_tile = tiles.allocate(dtype, SPEC.block_n, SPEC.block_m)
    own = block.first + gl.arange(0, SPEC.block_n, gl.SliceLayout(1, scores_layout))
    dk = gl.zeros([SPEC.block_n, SPEC.width], gl.float32, sums_layout)
    dv = gl.zeros([SPEC.block_n, SPEC.value_width], gl.float32, sums_layout)

    for member in range(call.sizes.group):
        head = block.head * call.sizes.group + member
        mask = common.mask_number(call, block.batch, head)
        loop = common.mainloop(call, block, mask, SPEC)
        if loop.steps > 0:
            first = common.step_start(call, loop, 0, SPEC)
            keys.start_slot(call, slot, block.batch, head, first, SPEC)
            for step in range(loop.steps):
                following = common.step_start(call, loop, gl.minimum(step + 1, loop.steps - 1), SPEC)
                words = gl.full_like(own, -1)
                if step < loop.partial:
                    words = common.visible_words(common.hidden_ranges(call, mask, own), first)
                tiles.await_copies()
                weights, d_scores = keys.weigh(call, slot, k, v, words, scores_layout, SPEC)
                weights_tile.store(weights)
                d_scores_tile.store(d_scores)
                barrier()
                dv = tiles.gemm_nn(weights_tile, slot.d_out, dv, False)
                dk = tiles.gemm_nn(d_scores_tile, slot.q, dk, False)
                barrier()
                keys.start_slot(call, slot, block.batch, head, following, SPEC)
                if SPEC.fused:
                    keys.add_dq(call, d_scores_tile, k, block.batch, head, first, SPEC)
                first = following
            tiles.await_copies()  # the last step copies its queries again

    keys.store_gradients(call, block, dk, dv, SPEC)
