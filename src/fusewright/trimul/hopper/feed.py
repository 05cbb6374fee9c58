"""Products of a tile in registers with blocks of weights, which a round takes in a fixed order.

If all the blocks fit, they are loaded once. Otherwise one warp sends them through a ring again in every round, and the
two warpgroups share each. Turns count blocks: from the round's start in the first case, and the kernel's in the second.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from fusewright.runtime.hopper import (
    Ring,
    acquire,
    copy_tile,
    make_barriers,
    make_ring,
    product_layout,
    release,
    reserve,
    tile_layout,
)
from fusewright.trimul.hopper.arithmetic import pinned
from fusewright.trimul.hopper.traffic import BLOCK

SUMS = gl.constexpr(product_layout(64))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, product_layout(64), 2))


@gluon.jit
def make_feed(DTYPE: gl.constexpr, BLOCKS: gl.constexpr, SLOTS: gl.constexpr):
    if SLOTS == 0:
        ring = Ring(make_barriers(1, 1), ())
    else:
        ring = make_ring(SLOTS, 1, 2)
    return (
        gl.allocate_shared_memory(DTYPE, [BLOCKS if SLOTS == 0 else SLOTS, BLOCK, BLOCK], tile_layout(64)),
        ring.full,
        ring.free,
    )


@gluon.jit
def supply(feed, turn, source, row, DEPTH: gl.constexpr, STREAMED: gl.constexpr):
    """Sends the blocks of one product, and gives the next turn."""
    slots, ring = feed[0], Ring(feed[1], feed[2])
    for part in gl.static_range(DEPTH):
        if STREAMED:
            slot = reserve(ring, turn + part)
            full = ring.full.index(slot)
            mbarrier.expect(full, source.block_type.nbytes)
        else:
            slot, full = turn + part, ring.full.index(0)
        copy_tile(source, [row, part * BLOCK], full, slots.index(slot))
    return turn + DEPTH


@gluon.jit
def expect_all(feed):
    """Comes before weights that stay are supplied."""
    BYTES: gl.constexpr = feed[0].shape[0] * 2 * BLOCK * BLOCK
    mbarrier.expect(feed[1].index(0), BYTES)


@gluon.jit
def first_turn(feed, turn, STREAMED: gl.constexpr):
    """Of a round, given the turn after the last round's."""
    if STREAMED:
        return turn
    else:
        mbarrier.wait(feed[1].index(0), 0)
        return gl.to_tensor(0)


@gluon.jit
def start_product(operands, feed, turn, STREAMED: gl.constexpr):
    """`operands` has a block for each 64 channels. A streamed product has ended when this returns."""
    slots, ring = feed[0], Ring(feed[1], feed[2])
    sums = gl.zeros([BLOCK, BLOCK], gl.float32, SUMS)
    if STREAMED:  # where a loop goes round the ring exactly, every slot's addresses would be hoisted out, and spilled
        turn = pinned(turn)
    for part in gl.static_range(len(operands)):
        if STREAMED:
            slot = acquire(ring, turn + part)
        else:
            slot = turn + part
        sums = warpgroup_mma(operands[part], slots.index(slot).permute((1, 0)), sums, use_acc=part > 0, is_async=True)
        if STREAMED and part > 0:
            warpgroup_mma_wait(1, deps=[operands[part - 1]])
            release(ring, previous)  # noqa: F821
        previous = slot
    if STREAMED:
        sums = warpgroup_mma_wait(0, deps=[sums, operands[len(operands) - 1]])[0]
        release(ring, previous)
    return sums


@gluon.jit
def end_product(sums, LATER_BLOCKS: gl.constexpr, STREAMED: gl.constexpr):
    if STREAMED:
        return sums
    else:
        return warpgroup_mma_wait(LATER_BLOCKS, deps=[sums])


@gluon.jit
def as_operand(values, DTYPE: gl.constexpr):
    return gl.convert_layout(pinned(values.to(DTYPE)), OPERAND, assert_trivial=True)


@gluon.jit
def per_channel(vectors, first):
    return gl.load(gl.multiple_of(vectors + first, 16) + gl.arange(0, BLOCK, gl.SliceLayout(0, SUMS)))[None, :]
