"""The inverse of a chunk's unit lower triangular matrix, by matrix products.

If X inverts the diagonal blocks of some size, and L holds the blocks that join them in pairs, then X − X L X inverts
the blocks of twice that size. This is block substitution, and so is stable where the Neumann series is not.
The products are in fp16, which has three bits more than bf16, and range enough since the entries are near 1 at most.
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(16)  # the least that tl.dot takes


@triton.jit
def _joining(lower, rows, columns, SIZE: tl.constexpr):
    joins = ((rows ^ columns) // SIZE == 1) & (rows > columns)
    return tl.where(joins, lower, 0.0).to(tl.float16)


@triton.jit
def _doubled(inverse, joining):
    narrow = inverse.to(tl.float16)
    return tl.dot((-tl.dot(narrow, joining)).to(tl.float16), narrow, inverse)


@triton.jit
def invert(lower):
    """The inverse of I + the strictly lower part of `lower`. Both are fp32 [size, size], with a size of 32 or 64."""
    SIZE: tl.constexpr = lower.shape[0]
    COUNT: tl.constexpr = SIZE // BLOCK
    lower = lower.to(tl.float16)
    is_diagonal = tl.arange(0, COUNT)[:, None, None, None] == tl.arange(0, COUNT)[None, None, :, None]
    blocks = tl.sum(tl.where(is_diagonal, lower.reshape(COUNT, BLOCK, COUNT, BLOCK), 0.0), 2)
    rows, columns = tl.arange(0, BLOCK)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    inverse = tl.where(rows == columns, 1.0, -_joining(blocks, rows, columns, 1).to(tl.float32))
    for level in tl.static_range(1, 4):
        inverse = _doubled(inverse, _joining(blocks, rows, columns, 1 << level))

    inverse = tl.where(is_diagonal, inverse[:, :, None, :], 0.0).reshape(SIZE, SIZE)
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    for level in tl.static_range(COUNT // 2):
        inverse = _doubled(inverse, _joining(lower, rows, columns, BLOCK << level))
    return inverse
