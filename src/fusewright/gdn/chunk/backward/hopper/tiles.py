"""Views of tiles in shared memory, for both of the backward's Hopper kernels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

DIM = gl.constexpr(128)  # of keys and values


@gluon.constexpr_function
def row_layout(warps):
    """Each thread has 16 adjacent bytes."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def matrix(slots, slot):
    """One TMA box [1, rows, columns], as the tensor cores take it."""
    return slots.index(slot).reshape([slots.shape[2], slots.shape[3]])


@gluon.jit
def as_operand(tile, RESULT_LAYOUT: gl.constexpr):
    return gl.convert_layout(tile, gl.DotOperandLayout(0, RESULT_LAYOUT, 2), assert_trivial=True)


@gluon.jit
def clear_rows(tile, count):
    """Zeroes the rows from `count` on. They are another sequence's or padding, and may hold NaN."""
    LAYOUT: gl.constexpr = row_layout(gl.num_warps())
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))
    values = tile.load(LAYOUT)
    tile.store(gl.where(rows[:, None] < count, values, gl.zeros_like(values)))


@gluon.jit
def widen(values):
    """To fp32. For a pair of bf16 numbers the compiler would take three instructions."""
    if values.dtype == gl.bfloat16:
        ASM: gl.constexpr = "{ .reg .b32 low; shl.b32 low, $2, 16; and.b32 $1, $2, 0xffff0000; mov.b32 $0, low; }"
        return gl.inline_asm_elementwise(ASM, "=r,=r,r", [values], gl.float32, True, 2)
    else:
        return values.to(gl.float32)
