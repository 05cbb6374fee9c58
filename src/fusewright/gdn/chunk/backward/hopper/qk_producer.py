"""The buffers of the kernel for dq and dk, and the warp role that fills them. qk.py has the overview."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
)

from fusewright.device.hopper import (
    consumer_release,
    make_pipeline,
)
from fusewright.device.versions import tma_load, tma_store
from fusewright.gdn.chunk.backward.common import TILE, tile_at
from fusewright.gdn.chunk.backward.hopper.slots import allocate
from fusewright.gdn.chunk.tiles import (
    fresh_zero,
)


class Buffer(NamedTuple):
    """One tile. q shares its allocation with k, and d_out with dv, so that a loop can choose between them."""

    tile: Any
    pipeline: Any
    slot: Any


class Inputs(NamedTuple):
    """TMA descriptors, or their buffers."""

    q: Any
    k: Any
    errors: Any
    dv: Any
    d_out: Any
    state: Any
    d_state: Any
    levels: Any  # they arrive with the errors


@gluon.jit
def make_buffer(descriptor, SLOTS: gl.constexpr = 1):
    return allocate(descriptor, SLOTS), make_pipeline(SLOTS, 1, 2)


@gluon.jit
def in_slot(buffer, slot):
    return Buffer(buffer[0], buffer[1], slot)


@gluon.jit
def by_name(shared):
    vectors, upstream, errors, state, d_state, levels = shared
    q, k, d_out, dv = in_slot(vectors, 0), in_slot(vectors, 1), in_slot(upstream, 0), in_slot(upstream, 1)
    return Inputs(q, k, in_slot(errors, 0), dv, d_out, in_slot(state, 0), in_slot(d_state, 0), levels)


@gluon.jit
def await_tile(buffer, turn):
    mbarrier.wait(buffer.pipeline.full.index(buffer.slot), turn & 1)


@gluon.jit
def release_tile(buffer):
    consumer_release(buffer.pipeline, buffer.slot)


@gluon.jit
def _fetch(descriptor, buffer, turn, index, row, MORE_BYTES: gl.constexpr = 0):
    mbarrier.wait(buffer.pipeline.free.index(buffer.slot), (turn + 1) & 1)  # a fresh barrier passes this
    arrival = buffer.pipeline.full.index(buffer.slot)
    mbarrier.expect(arrival, descriptor.block_type.nbytes + MORE_BYTES)
    tma_load(descriptor, [index, row, 0], arrival, buffer.tile.index(buffer.slot))
    return arrival


@gluon.jit
def _drain(descriptor, buffer, round, key_head, row):
    """Stores the gradient that the consumers left in the place of the last round's q or k."""
    mbarrier.wait(buffer.pipeline.free.index(buffer.slot), (round + 1) & 1)
    tma_store(descriptor, [key_head, row, 0], buffer.tile.index(buffer.slot))
    tma.store_wait(0)


@gluon.jit
def _prefetch(tensor, row, count, head):
    start, row_stride, head_stride = tensor
    rows = gl.arange(0, TILE, gl.BlockedLayout([1], [32], [4], [0])) ^ fresh_zero()
    rows = (row + gl.minimum(rows, count - 1)).to(gl.int64)
    pointers = start + rows * row_stride + gl.cast(head, gl.int64) * head_stride
    for line in gl.static_range(2):
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers + line * 64], gl.int32, False, 1)


@gluon.jit
def produce(sources, targets, shared, tensors, work, PREFETCH: gl.constexpr, STAGED: gl.constexpr, SPEC: gl.constexpr):
    """It refills the buffers in the order in which they become free."""
    buffers = by_name(shared)
    q, k, errors, dv, d_out = tensors
    table, tokens, items = work
    GROUP: gl.constexpr = SPEC.heads // SPEC.key_heads
    round, last_row, last_count, last_head = 0, 0, 0, 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        slot, key_head = item // SPEC.key_heads, item % SPEC.key_heads
        row, count = tile_at(table, slot, tokens)
        if count > 0:
            for member in range(GROUP):
                head, turn = key_head * GROUP + member, round * GROUP + member
                entry = slot * SPEC.heads + head
                _fetch(sources.state, buffers.state, turn, entry, 0)
                if PREFETCH:
                    _prefetch(errors, row, count, head)
                    if member == 0:
                        _prefetch(k, row, count, key_head)
                        _prefetch(q, row, count, key_head)
                _fetch(sources.d_state, buffers.d_state, turn, entry, 0)
                _fetch(sources.d_out, buffers.d_out, turn, head, row)
                arrival = _fetch(sources.errors, buffers.errors, turn, head, row, 4 * TILE * 4)
                for part in gl.static_range(4):
                    tma_load(sources.levels, [(4 * entry + part) * TILE], arrival, buffers.levels.index(part))
                _fetch(sources.dv, buffers.dv, turn, head, row)
                if member == 0:
                    if STAGED and last_count == TILE:
                        _drain(targets[1], buffers.k, round, last_head, last_row)
                    _fetch(sources.k, buffers.k, round, key_head, row)
                    if STAGED and last_count == TILE:
                        _drain(targets[0], buffers.q, round, last_head, last_row)
                    _fetch(sources.q, buffers.q, round, key_head, row)
            round, last_row, last_count, last_head = round + 1, row, count, key_head
    if STAGED and last_count == TILE:
        _drain(targets[1], buffers.k, round, last_head, last_row)
        _drain(targets[0], buffers.q, round, last_head, last_row)
