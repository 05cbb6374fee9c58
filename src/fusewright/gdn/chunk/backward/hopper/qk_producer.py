"""The buffers of the kernel for dq and dk, and the warp role that fills them. qk.py has the overview."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
)

from fusewright.device.hopper import (
    consumer_release,
    make_pipeline,
)
from fusewright.device.versions import tma_load
from fusewright.gdn.chunk.backward.common import TILE, tile_at
from fusewright.gdn.chunk.backward.hopper.slots import allocate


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
def produce(sources, shared, work, SPEC: gl.constexpr):
    """It refills the buffers in the order in which they become free."""
    buffers = by_name(shared)
    table, tokens, items = work
    GROUP: gl.constexpr = SPEC.heads // SPEC.key_heads
    round = 0
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        slot, key_head = item // SPEC.key_heads, item % SPEC.key_heads
        row, count = tile_at(table, slot, tokens)
        if count > 0:
            for member in range(GROUP):
                head, turn = key_head * GROUP + member, round * GROUP + member
                entry = slot * SPEC.heads + head
                _fetch(sources.state, buffers.state, turn, entry, 0)
                _fetch(sources.d_state, buffers.d_state, turn, entry, 0)
                _fetch(sources.d_out, buffers.d_out, turn, head, row)
                arrival = _fetch(sources.errors, buffers.errors, turn, head, row, 4 * TILE * 4)
                for part in gl.static_range(4):
                    tma_load(sources.levels, [(4 * entry + part) * TILE], arrival, buffers.levels.index(part))
                _fetch(sources.dv, buffers.dv, turn, head, row)
                if member == 0:
                    _fetch(sources.k, buffers.k, round, key_head, row)
                    _fetch(sources.q, buffers.q, round, key_head, row)
            round += 1
