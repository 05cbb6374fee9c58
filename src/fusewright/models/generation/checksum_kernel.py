"""A checksum of many pieces of a GPU's memory, in one launch. Importing this needs Triton.

It takes addresses and no tensors, so it is no operator. A program has one piece. Each of its lanes takes every BLOCK-th
word as a digit of a number in an odd base, so any one change shows, and so do words that change places.
"""

import triton
import triton.language as tl

BASE, SPREAD = tl.constexpr(0x5851F42D4C957F2D), tl.constexpr(0x2545F4914F6CDD1D)


@triton.jit
def checksum_pieces(starts, sizes, sums, BLOCK: tl.constexpr):
    piece, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    start, size = tl.load(starts + piece), tl.load(sizes + piece)
    words, single_bytes = tl.multiple_of(start.to(tl.pointer_type(tl.int32)), 16), start.to(tl.pointer_type(tl.uint8))
    blocks = tl.where(start % 16 == 0, size // (4 * BLOCK), 0)
    digest = tl.full([BLOCK], 0, tl.int64)
    for block in range(blocks):
        digest = digest * BASE + tl.load(words + block * BLOCK + lanes)
    for first in range(blocks * (4 * BLOCK), size, BLOCK):
        digest = digest * BASE + tl.load(single_bytes + first + lanes, first + lanes < size, other=0)
    digest += (2 * lanes + 1).to(tl.int64) * SPREAD
    tl.store(sums + piece, tl.sum((digest ^ (digest >> 32 & 0xFFFFFFFF)) * SPREAD, 0))
