"""The forward, with mma.sync.

Tile: `block_m` queries stay, and keys stream past `block_n` at a time.
Warp roles: every warp owns 16 or 32 of the queries, and all of them copy.
Shared memory: Q, and one tile each of K and V. V arrives during Q Kᵀ, and the next K during P V.
Barriers: two in a step, each of which ends one copy and frees the other tile.

A block whose result is not finite is computed again, with the same arithmetic, in a way that leaves hidden pairs out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.attention.flash import common
from fusewright.attention.flash.ampere import tiles
from fusewright.device import softmax


@gluon.jit
def _lane_sums(weights):
    """[rows, 4]: what each of a row's four lanes holds of its sum. They are added only once, at the end."""
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _clear_nonfinite_rows(tile):
    """Returns which they were."""
    values = tile.load(tiles.copy_layout(gl.num_warps()))
    bad = common.nonfinite_rows(values)
    tile.store(gl.where(bad[:, None], gl.zeros_like(values), values))
    return bad


@gluon.jit
def _attend(call, block, REDO: gl.constexpr, SPEC: gl.constexpr):
    """The output and the LSE. A second pass has one loop, which masks every step."""
    layout: gl.constexpr = tiles.mma_layout(SPEC.warps)
    dtype: gl.constexpr = call.tensors.q.dtype.element_ty
    tensors, strides, sizes = call.tensors, call.strides, call.sizes
    mask, kv_head = common.mask_number(call, block.batch, block.head), block.head // sizes.group
    loop = common.mainloop(call, block, mask, SPEC)
    row_max = gl.full([SPEC.block_m], softmax.LOWEST, gl.float32, gl.SliceLayout(1, layout))
    sums = _lane_sums(gl.zeros([SPEC.block_m, SPEC.block_n], gl.float32, layout))
    out = gl.zeros([SPEC.block_m, SPEC.value_width], gl.float32, layout)

    if loop.steps > 0:
        q_tile, k = tiles.allocate(dtype, SPEC.block_m, SPEC.width), tiles.allocate(dtype, SPEC.block_n, SPEC.width)
        first_key = common.step_start(call, loop, 0, SPEC)
        tiles.start_copy(q_tile, tensors.q, strides.q, block.batch, block.head, block.first, sizes.queries, SPEC.dim)
        tiles.start_copy(k, tensors.k, strides.k, block.batch, kv_head, first_key, sizes.keys, SPEC.dim)
        if SPEC.held:
            tiles.await_copies()
            q = tiles.left_parts(q_tile, layout, SPEC.dim)
        else:
            q = q_tile
        v = tiles.allocate(dtype, SPEC.block_n, SPEC.value_width)

        for full in gl.static_range(1 if REDO else 2):
            for step in range(loop.partial if full else 0, loop.steps if full or REDO else loop.partial):
                next_key = common.step_start(call, loop, gl.minimum(step + 1, loop.steps - 1), SPEC)
                tiles.await_copies()
                tiles.start_copy(v, tensors.v, strides.v, block.batch, kv_head, first_key, sizes.keys, SPEC.value_dim)
                if REDO:
                    tiles.await_copies()
                    bad = gl.convert_layout(_clear_nonfinite_rows(v), gl.SliceLayout(0, layout))
                scores = gl.zeros([SPEC.block_m, SPEC.block_n], gl.float32, layout)
                scores = common.apply_cap(call, tiles.gemm_nt(q, k, scores, SPEC.dim, SPEC.held), SPEC)
                if REDO:  # a value that is not finite moves to its scores, where the mask can hide it
                    scores = gl.where(bad[None, :], float("nan"), scores)
                if not full:
                    scores = tiles.hide_from_rows(call, mask, scores, block.first, first_key)
                new_max = gl.maximum(row_max, gl.max(scores, 1) * sizes.scale_log2)
                decay = gl.exp2(row_max - new_max)
                out *= decay[:, None]
                tiles.await_copies()
                tiles.start_copy(k, tensors.k, strides.k, block.batch, kv_head, next_key, sizes.keys, SPEC.dim)
                weights = gl.exp2(scores * sizes.scale_log2 - new_max[:, None])
                decay = gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
                row_max, sums = new_max, sums * decay[:, None] + _lane_sums(weights)
                out = tiles.accumulate(weights.to(dtype), v, out)
                first_key = next_key
        tiles.await_copies()  # the last step copies its K again, into memory that the epilogue reuses

    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout, assert_trivial=True)
    factor, lse = common.finalize_softmax(call, block.head, row_max, row_sum)
    return out * factor[:, None], lse


@gluon.jit
def attention_forward_mma(call, SPEC: gl.constexpr):
    block, sizes = common.locate_block(call, gl.program_id(0), SPEC), call.sizes
    out, lse = _attend(call, block, False, SPEC)
    common.store_lse(call, block, block.first + gl.arange(0, SPEC.block_m, lse.type.layout), lse)
    tiles.store(call.tensors.out, block, out, sizes.queries, sizes.heads, SPEC.value_dim)
    if common.nonfinite(gl.sum(gl.sum(out, 1), 0)):
        out, _ = _attend(call, block, True, SPEC)
        tiles.store(call.tensors.out, block, out, sizes.queries, sizes.heads, SPEC.value_dim)
