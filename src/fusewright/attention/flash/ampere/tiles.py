"""What the Ampere kernels do with a tile: copying it to shared memory, multiplying, masking and storing it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fusewright.attention.flash import common
from fusewright.attention.flash.common import WORD
from fusewright.device.versions import barrier, cp_async

DEPTH = gl.constexpr(32)  # of one part of a GEMM over the head dim. Parts that hold only padding are left out


@gluon.constexpr_function
def mma_layout(row_warps, column_warps=1):
    return gl.NVMMADistributedLayout([2, 0], [row_warps, column_warps], [16, 8])


@gluon.constexpr_function
def copy_layout(warps):
    """A warp moves 128 bytes of each of four rows."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(columns):
    """Eight rows of 16 bytes, as ldmatrix reads them, lie in different banks."""
    rows_per_phase = max(1, 64 // columns)
    return gl.SwizzledSharedLayout(8, rows_per_phase, 8 // rows_per_phase, [1, 0])


@gluon.jit
def allocate(dtype: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [ROWS, COLUMNS], _swizzled(COLUMNS))


@gluon.jit
def pointers(tensor, strides, batch, head, first, length, ROWS: gl.constexpr, WIDTH: gl.constexpr, DIM: gl.constexpr):
    layout: gl.constexpr = copy_layout(gl.num_warps())
    rows, columns = (
        first + gl.arange(0, ROWS, gl.SliceLayout(1, layout)),
        gl.arange(0, WIDTH, gl.SliceLayout(0, layout)),
    )
    return common.row_pointers(tensor, strides, batch, head, rows, columns, length, DIM)


@gluon.jit
def start_copy(tile, tensor, strides, batch, head, first, length, DIM: gl.constexpr):
    """Rows and columns past the end arrive as zeros."""
    source, inside = pointers(tensor, strides, batch, head, first, length, tile.shape[0], tile.shape[1], DIM)
    cp_async(tile, source, inside, cache_modifier=".cg")


@gluon.jit
def await_copies():
    """Afterwards every copy has landed, and every warp has finished its earlier reads of shared memory."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()


@gluon.jit
def left_parts(tile, LAYOUT: gl.constexpr, DIM: gl.constexpr):
    """A tile in registers, as `gemm_nt` takes it."""
    parts = ()
    for first in gl.static_range(0, DIM, DEPTH):
        parts += (tile.slice(first, DEPTH, dim=1).load(gl.DotOperandLayout(0, LAYOUT, 2)),)
    return parts


@gluon.jit
def gemm_nt(left, right, sums, DIM: gl.constexpr, HELD: gl.constexpr):
    """sums + left × rightᵀ. `right` is in shared memory, and so is `left` unless it is held as `left_parts`."""
    layout: gl.constexpr = sums.type.layout
    for first in gl.static_range(0, DIM, DEPTH):
        if HELD:
            a = left[first // DEPTH]
        else:
            a = left.slice(first, DEPTH, dim=1).load(gl.DotOperandLayout(0, layout, 2))
        sums = mma_v2(a, right.slice(first, DEPTH, dim=1).permute((1, 0)).load(gl.DotOperandLayout(1, layout, 2)), sums)
    return sums


@gluon.jit
def gemm_nn(left, right, sums, TRANSPOSED: gl.constexpr):
    """sums + left × right, or leftᵀ × right. Both are in shared memory."""
    layout: gl.constexpr = sums.type.layout
    INNER: gl.constexpr = right.shape[0]
    for first in gl.static_range(0, INNER, DEPTH):
        a = left.slice(first, DEPTH).permute((1, 0)) if TRANSPOSED else left.slice(first, DEPTH, dim=1)
        b = right.slice(first, DEPTH).load(gl.DotOperandLayout(1, layout, 2))
        sums = mma_v2(a.load(gl.DotOperandLayout(0, layout, 2)), b, sums)
    return sums


@gluon.jit
def accumulate(tile, right, sums):
    """sums + tile × right, for a 16-bit tile that lies in registers as a GEMM's result does."""
    layout: gl.constexpr = sums.type.layout
    a = gl.convert_layout(tile, gl.DotOperandLayout(0, layout, 2), assert_trivial=True)
    return mma_v2(a, right.load(gl.DotOperandLayout(1, layout, 2)), sums)


@gluon.jit
def hide_from_rows(call, mask, scores, first_row, first_key):
    """-inf for the hidden pairs of [queries, keys]. Each key's ranges become bits once, and not in every thread."""
    ROWS: gl.constexpr = scores.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    keys = first_key + gl.arange(0, scores.shape[1], gl.SliceLayout(0, layout))
    first_rows = first_row + WORD * gl.arange(0, ROWS // WORD, gl.SliceLayout(1, layout))
    words = common.visible_words(common.hidden_ranges(call, mask, keys[None, :]), first_rows[:, None])
    split = scores.reshape([ROWS // WORD, WORD, scores.shape[1]])
    words = gl.convert_layout(words, gl.SliceLayout(1, split.type.layout))
    bits = 1 << gl.arange(0, WORD, gl.SliceLayout(0, gl.SliceLayout(2, split.type.layout)))
    masked = common.hide_unless(split, words[:, None, :], bits[None, :, None])
    return gl.convert_layout(masked.reshape(scores.shape), scores.type.layout, assert_trivial=True)


@gluon.jit
def store(tensor, block, tile, length, heads, DIM: gl.constexpr):
    layout: gl.constexpr = copy_layout(gl.num_warps())
    rows = block.first + gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))
    target, inside = common.packed_pointers(tensor, block, rows, columns, length, heads, DIM)
    gl.store(target, gl.convert_layout(tile.to(tensor.dtype.element_ty), layout), inside)
