"""dQ for the deterministic backward, with mma.sync. It computes the scores again, and needs no atomics.

Tile: `block_m` queries stay with their dO, and keys stream past `block_n` at a time.
Warp roles: every warp owns 16 or 32 of the queries, and all of them copy.
Shared memory: Q and dO unless they are held in registers, and two slots each of K and V.
Barriers: one in a step, which ends one slot's copies and frees the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.attention.flash import common
from fusewright.attention.flash.ampere import tiles


@gluon.jit
def _allocate_slot(dtype: gl.constexpr, SPEC: gl.constexpr):
    return tiles.allocate(dtype, SPEC.block_n, SPEC.width), tiles.allocate(dtype, SPEC.block_n, SPEC.value_width)


@gluon.jit
def _start_slot(call, slot, block, first_key, SPEC: gl.constexpr):
    tensors, strides, keys, head = call.tensors, call.strides, call.sizes.keys, block.head // call.sizes.group
    tiles.start_copy(slot[0], tensors.k, strides.k, block.batch, head, first_key, keys, SPEC.dim)
    tiles.start_copy(slot[1], tensors.v, strides.v, block.batch, head, first_key, keys, SPEC.value_dim)


@gluon.jit
def attention_dq_mma(call, SPEC: gl.constexpr):
    layout: gl.constexpr = tiles.mma_layout(SPEC.warps)
    dtype: gl.constexpr = call.tensors.q.dtype.element_ty
    tensors, strides, sizes = call.tensors, call.strides, call.sizes
    block = common.locate_block(call, gl.program_id(0), SPEC)
    batch, head, first = block
    mask = common.mask_number(call, batch, head)
    loop = common.mainloop(call, block, mask, SPEC)
    dq = gl.zeros([SPEC.block_m, SPEC.width], gl.float32, layout)

    if loop.steps > 0:
        places = common.padded_row(call, batch, head, first + gl.arange(0, SPEC.block_m, gl.SliceLayout(1, layout)))
        lse, delta = gl.load(tensors.lse_log2 + places)[:, None], gl.load(tensors.delta + places)[:, None]
        q_tile = tiles.allocate(dtype, SPEC.block_m, SPEC.width)
        d_out_tile = tiles.allocate(dtype, SPEC.block_m, SPEC.value_width)
        tiles.start_copy(q_tile, tensors.q, strides.q, batch, head, first, sizes.queries, SPEC.dim)
        tiles.start_copy(d_out_tile, tensors.d_out, strides.d_out, batch, head, first, sizes.queries, SPEC.value_dim)
        if SPEC.held:
            tiles.await_copies()
            q, d_out = tiles.left_parts(q_tile, layout, SPEC.dim), tiles.left_parts(d_out_tile, layout, SPEC.value_dim)
        else:
            q, d_out = q_tile, d_out_tile
        slots = _allocate_slot(dtype, SPEC), _allocate_slot(dtype, SPEC)
        first_key = common.step_start(call, loop, 0, SPEC)
        _start_slot(call, slots[0], block, first_key, SPEC)

        for step in range(0, loop.steps, 2):  # a mask's tile takes an even number of steps
            next_key = common.step_start(call, loop, gl.minimum(step + 2, loop.steps - 2), SPEC)
            for half in gl.static_range(2):
                tiles.await_copies()
                _start_slot(call, slots[1 - half], block, next_key if half else first_key + SPEC.block_n, SPEC)
                zeros = gl.zeros([SPEC.block_m, SPEC.block_n], gl.float32, layout)
                scores = common.apply_cap(call, tiles.gemm_nt(q, slots[half][0], zeros, SPEC.dim, SPEC.held), SPEC)
                if step < loop.partial:
                    scores = tiles.hide_from_rows(call, mask, scores, first, first_key + half * SPEC.block_n)
                d_weights = tiles.gemm_nt(d_out, slots[half][1], zeros, SPEC.value_dim, SPEC.held) - delta
                weights = gl.exp2(scores * sizes.scale_log2 - lse)
                d_scores = common.times_cap_slope(weights, scores, SPEC) * d_weights
                dq = tiles.accumulate(d_scores.to(dtype), slots[half][0], dq)
            first_key = next_key
        tiles.await_copies()  # the last step copies keys again, into memory that the epilogue reuses

    common.mark_dq(call, block, dq)
    tiles.store(tensors.dq, block, dq * sizes.sm_scale, sizes.queries, sizes.heads, SPEC.dim)
