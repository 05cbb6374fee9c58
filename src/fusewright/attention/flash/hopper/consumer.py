"""What a consumer warpgroup does with its 64 rows: waiting for work, WGMMA, masking, and the epilogue."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from fusewright.attention.flash import common
from fusewright.attention.flash.common import WORD
from fusewright.attention.flash.hopper.producer import Work, read_fields
from fusewright.device.hopper import consumer_wait, opaque_zero, store_layout, wgmma_layout
from fusewright.device.versions import barrier, tma_store


@gluon.jit
def read_place(buffers, slot):
    return read_fields(buffers.places.index(slot), 1)[0]


@gluon.jit
def await_work(kept, round):
    """The next block, and the slot that holds its tiles."""
    slot = consumer_wait(kept.pipeline, round)
    batch, head, first, partial, steps = read_fields(kept.headers.index(slot), 5)
    return Work(common.Block(batch, head, first), partial, steps), slot


@gluon.jit
def tiles(matrix, slot):
    """One slot of a matrix, as the tensor cores take it."""
    parts = ()
    for part in gl.static_range(len(matrix)):
        parts += (matrix[part].index(slot).reshape([matrix[part].shape[3], matrix[part].shape[4]]),)
    return parts


@gluon.jit
def kept_rows(matrix, slot, turn, FIRST: gl.constexpr):
    """64 rows of a kept matrix. Call it in each step with that step's turn, or ptxas spills its addresses."""
    whole, parts = tiles(matrix, slot + opaque_zero(turn)), ()
    for part in gl.static_range(len(whole)):
        parts += (whole[part].slice(FIRST, 64),)
    return parts


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([64, COLUMNS], gl.float32, wgmma_layout(COLUMNS))


@gluon.jit
def zero_sums(matrix):
    """An accumulator for each part of a matrix's columns."""
    sums = ()
    for part in gl.static_range(len(matrix)):
        sums += (zeros(matrix[part].shape[4]),)
    return sums


@gluon.jit
def start_gemm_nt(left, right):
    """Starts left × rightᵀ. Each part counts as one WGMMA in a wait."""
    pending = zeros(right[0].shape[0])
    for part in gl.static_range(len(left)):
        pending = warpgroup_mma(left[part], right[part].permute((1, 0)), pending, use_acc=part > 0, is_async=True)
    return pending


@gluon.jit
def as_operand(tile, total):
    return gl.convert_layout(tile, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)


@gluon.jit
def start_accumulating(tile, right, sums):
    """Starts sums + tile × right. The operands are returned too: their registers must stay untouched until the end."""
    operands, pending = (), ()
    for part in gl.static_range(len(sums)):
        operands += (as_operand(tile, sums[part]),)
    for part in gl.static_range(len(sums)):
        pending += (warpgroup_mma(operands[part], right[part], sums[part], is_async=True),)
    return pending + operands


@gluon.jit
def finish_accumulating(started):
    results, sums = warpgroup_mma_wait(0, deps=started), ()
    for part in gl.static_range(len(started) // 2):
        sums += (results[part],)
    return sums


@gluon.jit
def delay_wait(pipeline, turn, SPEC: gl.constexpr):
    """Makes the exponentials before it overlap the running WGMMA. The caller must already have waited for this turn.

    ptxas would move the wait for the WGMMA above them, unless a branch lies between. Waiting again is such a branch.
    """
    if SPEC.late_wait:
        consumer_wait(pipeline, turn)


@gluon.jit
def hide_from_rows(scores, words):
    """`scores` is [64 queries, keys], and `words` [2, keys]."""
    split = scores.reshape([64 // WORD, WORD, scores.shape[1]])
    bits = 1 << gl.arange(0, WORD, gl.SliceLayout(0, gl.SliceLayout(2, split.type.layout)))
    masked = common.hide_unless(
        split, words.load(gl.SliceLayout(1, split.type.layout))[:, None, :], bits[None, :, None]
    )
    return gl.convert_layout(masked.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def hide_from_columns(scores, words):
    """`scores` is [64 keys, queries], and `words` [queries / 32, 64]."""
    split = scores.reshape([64, scores.shape[1] // WORD, WORD])
    places = gl.arange(0, WORD, gl.SliceLayout(0, gl.SliceLayout(1, split.type.layout)))[None, None, :]
    # Bits 1 and 2 of a place come from the lane. Shifting by those first leaves constants to test against.
    shifted = words.permute((1, 0)).load(gl.SliceLayout(2, split.type.layout))[:, :, None] >> (places & 6)
    masked = common.hide_unless(split, shifted, 1 << (places & ~6)).reshape(scores.shape)
    return gl.convert_layout(masked, scores.type.layout, assert_trivial=True)


@gluon.jit
def per_query(stream, slot, QUERIES: gl.constexpr):
    return stream.vectors[0].index(slot).load(gl.SliceLayout(0, wgmma_layout(QUERIES)))[None, :]


@gluon.jit
def store(tensor, block, sums, factor, length, heads, FIRST: gl.constexpr, DIM: gl.constexpr):
    """Straight from registers, which leaves all shared memory to the tiles of the next block."""
    for part in gl.static_range(len(sums)):
        _store_part(tensor, block, sums[part] * factor, length, heads, FIRST, part * sums[0].shape[1], DIM)


@gluon.jit
def store_dq(call, block, dq, FIRST: gl.constexpr, SPEC: gl.constexpr):
    sizes = call.sizes
    store(call.tensors.dq, block, dq, sizes.sm_scale, sizes.queries, sizes.heads, FIRST, SPEC.dim)
    for part in gl.static_range(len(dq)):
        common.mark_dq(call, block, dq[part])


@gluon.jit
def store_dk(call, block, dk, FIRST: gl.constexpr, SPEC: gl.constexpr):
    sizes = call.sizes
    store(call.tensors.dk, block, dk, sizes.sm_scale, sizes.keys, sizes.heads // sizes.group, FIRST, SPEC.dim)
    for part in gl.static_range(len(dk)):
        common.mark_dk(call, block, dk[part])


@gluon.jit
def _store_part(tensor, block, tile, length, heads, FIRST: gl.constexpr, COLUMN: gl.constexpr, DIM: gl.constexpr):
    layout: gl.constexpr = store_layout(tile.shape[1])
    own = block.first + FIRST + gl.arange(0, 64, gl.SliceLayout(1, layout))
    columns = COLUMN + gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))
    pointers, inside = common.packed_pointers(tensor, block, own, columns, length, heads, DIM)
    gl.store(pointers, gl.convert_layout(tile.to(tensor.dtype.element_ty), layout), inside)


@gluon.jit
def allocate_staging(call):
    return gl.allocate_shared_memory(
        call.descs.d_scores.dtype, call.descs.d_scores.block_shape, call.descs.d_scores.layout
    )


@gluon.jit
def store_ds(call, staging, d_scores, row):
    tma.store_wait(0)  # the last copy may still be reading the tile
    barrier()
    staging.reshape([64, 64]).store(d_scores)
    fence_async_shared()  # TMA reads what ordinary stores just wrote
    barrier()
    tma_store(call.descs.d_scores, [0, 0, row, 0], staging)


@gluon.jit
def finish_ds_stores(SPEC: gl.constexpr):
    """A program must not end while TMA still reads its shared memory."""
    if SPEC.stores:
        tma.store_wait(0)
