"""The backward for head dims up to 128, with mma.sync: dK and dV, and in the fused form also dQ.

Tile: 128 keys stay, and queries stream past 32 at a time. dQ is computed for 64 at a time.
Warp roles: every warp owns dK and dV of 16 or 32 keys, and all of them copy. Scores are computed transposed (K Qᵀ),
    so that P and dS feed the GEMMs for dV and dK straight from registers. V stays in registers too.
Shared memory: up to 81 KiB, for K, two slots each of Q and dO with their LSE and delta, and dS.
Barriers: one in a step, which ends one slot's copies and frees the other. Every second one also hands over dS.

The fused form takes five GEMMs, where two passes take seven. It adds dQ to fp32 sums with atomics, so the last bits of
dQ vary from run to run.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.attention.flash import common
from fusewright.attention.flash.ampere import keys, tiles


@gluon.jit
def _step(call, slot, k, v, words, dk, dv, SPEC: gl.constexpr):
    """Returns dK, dV and this step's dSᵀ."""
    layout: gl.constexpr = dk.type.layout
    weights, d_scores = keys.weigh(call, slot, k, v, words, layout, SPEC)
    dv = tiles.accumulate(weights, slot.d_out, dv)
    return tiles.accumulate(d_scores, slot.q, dk), dv, d_scores


@gluon.jit
def attention_backward_d128_mma(call, SPEC: gl.constexpr):
    layout: gl.constexpr = tiles.mma_layout(SPEC.warps)
    dtype: gl.constexpr = call.tensors.q.dtype.element_ty
    block = common.locate_block(call, gl.program_id(0), SPEC)
    k, v = keys.load_keys(call, block, layout, SPEC)
    slots = keys.allocate_slot(dtype, SPEC), keys.allocate_slot(dtype, SPEC)
    if SPEC.fused:
        exchange = tiles.allocate(dtype, SPEC.block_n, 2 * SPEC.block_m)
    own = block.first + gl.arange(0, SPEC.block_n, gl.SliceLayout(1, layout))
    dk = gl.zeros([SPEC.block_n, SPEC.width], gl.float32, layout)
    dv = gl.zeros([SPEC.block_n, SPEC.value_width], gl.float32, layout)

    for member in range(call.sizes.group):
        head = block.head * call.sizes.group + member
        mask = common.mask_number(call, block.batch, head)
        loop = common.mainloop(call, block, mask, SPEC)
        if loop.steps > 0:
            first = common.step_start(call, loop, 0, SPEC)
            keys.start_slot(call, slots[0], block.batch, head, first, SPEC)
            tiles.await_copies()
            keys.start_slot(call, slots[1], block.batch, head, first + SPEC.block_m, SPEC)
            for step in range(0, loop.steps, 2):  # a mask's tile takes an even number of steps
                following = common.step_start(call, loop, gl.minimum(step + 2, loop.steps - 2), SPEC)
                early_words = gl.full_like(own, -1)
                late_words = early_words
                if step < loop.partial:
                    ranges = common.hidden_ranges(call, mask, own)
                    early_words = common.visible_words(ranges, first)
                    late_words = common.visible_words(ranges, first + SPEC.block_m)

                dk, dv, early = _step(call, slots[0], k, v, early_words, dk, dv, SPEC)
                tiles.await_copies()
                keys.start_slot(call, slots[0], block.batch, head, following, SPEC)
                dk, dv, late = _step(call, slots[1], k, v, late_words, dk, dv, SPEC)
                if SPEC.fused:
                    exchange.store(gl.join(early, late).permute([0, 2, 1]).reshape(exchange.shape))
                tiles.await_copies()
                keys.start_slot(call, slots[1], block.batch, head, following + SPEC.block_m, SPEC)
                if SPEC.fused:
                    keys.add_dq(call, exchange, k, block.batch, head, first, SPEC)
                first = following
            tiles.await_copies()  # the last steps copy their queries again

    keys.store_gradients(call, block, dk, dv, SPEC)
