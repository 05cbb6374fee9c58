"""What the Hopper kernels of both directions share: conversions, masks, and the pieces of a WGMMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from fusewright.device.hopper import upcast, wgmma_layout


@gluon.constexpr_function
def row_layout(warps):
    """Each thread has 16 adjacent bytes."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def narrow(values, DTYPE: gl.constexpr):
    """From fp32 to 16 bits, two at a time. With `to`, LLVM may convert one at a time, and then join them."""
    if DTYPE == gl.bfloat16:
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [values], gl.bfloat16, True, 2)
    else:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [values], gl.float16, True, 2)


@gluon.jit
def remainder(values):
    """What rounding fp32 to bf16 loses."""
    return values - upcast(narrow(values, gl.bfloat16))


@gluon.jit
def as_operand(tile, RESULT_LAYOUT: gl.constexpr):
    return gl.convert_layout(tile, gl.DotOperandLayout(0, RESULT_LAYOUT, 2), assert_trivial=True)


@gluon.jit
def start_product(left, right):
    COLUMNS: gl.constexpr = right.shape[1]
    zeros = gl.zeros([64, COLUMNS], gl.float32, wgmma_layout(COLUMNS))
    return warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)


@gluon.jit
def clear_rows(tile, count):
    """Zeroes the rows from `count` on. They are another sequence's or padding, and may hold NaN."""
    LAYOUT: gl.constexpr = row_layout(gl.num_warps())
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))
    values = tile.load(LAYOUT)
    tile.store(gl.where(rows[:, None] < count, values, gl.zeros_like(values)))


@gluon.jit
def fresh_zero():
    """What is made from it stays where it is written. Hoisted out of the loops, it would spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def diagonals():
    """Two terms whose difference is row less column in a [64, 64]: one number for each thread, and constants."""
    LAYOUT: gl.constexpr = wgmma_layout(64)
    rows = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    return ((rows & ~8) - (columns & 6)) ^ fresh_zero(), (columns & ~6) - (rows & 8)
