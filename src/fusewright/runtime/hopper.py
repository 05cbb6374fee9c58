"""Gluon helpers for sm_90: barrier rings, and every difference between Triton versions."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in 3.7; spans one warp role
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed in 3.8


class Ring(NamedTuple):
    """Hands the slots of a buffer from one warp role to another. Both count their turns from 0."""

    full: Any
    free: Any


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    """A role that calls `publish` or `release` counts once; `publish_copies` counts once a thread."""
    return Ring(make_barriers(SLOTS, WRITERS), make_barriers(SLOTS, READERS))


@gluon.jit
def reserve(ring, turn):
    """Waits until the turn's slot may be written, and returns it."""
    SLOTS: gl.constexpr = ring.free.shape[0]
    # A fresh barrier passes a wait on phase 1, so the first lap finds every slot free.
    mbarrier.wait(ring.free.index(turn % SLOTS), (turn // SLOTS + 1) & 1)
    return turn % SLOTS


@gluon.jit
def publish(ring, slot):
    barrier()  # one thread arrives for the whole role
    mbarrier.arrive(ring.full.index(slot))


@gluon.jit
def publish_copies(ring, slot):
    """Each thread arrives once its asynchronous copies have landed. It does not wait for that."""
    async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)


@gluon.jit
def acquire(ring, turn):
    """Waits until the turn's slot may be read, and returns it."""
    SLOTS: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(turn % SLOTS), (turn // SLOTS) & 1)
    return turn % SLOTS


@gluon.jit
def release(ring, slot):
    barrier()
    mbarrier.arrive(ring.free.index(slot))


@gluon.constexpr_function
def product_layout(columns):
    """The accumulator of one warpgroup's matrix product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def tile_layout(columns):
    """Shared memory that the tensor cores can read, for rows of this many 16-bit elements."""
    return gl.NVMMASharedLayout(min(128, 2 * columns), 16)


@gluon.constexpr_function
def plain_layout(rank):
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))
