"""MLA decode for 64 query rows a group over a 16-bit cache. It is bound by the tensor cores.

The output alone takes half of the register file, so four warpgroups divide the work: the loader; a scorer, which
keeps most of the queries in registers and runs the softmax; and two accumulators, with half the columns each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.mla import addressing, schedule
from fusewright.mla.hopper.loader import allocate_keys, first_cursor, load_role
from fusewright.mla.schedule import LN_2
from fusewright.runtime.hopper import (
    Ring,
    acquire,
    barrier,
    make_barriers,
    plain_layout,
    product_layout,
    publish,
    release,
    reserve,
    tile_layout,
)

CHUNK = gl.constexpr(128)


class Handoff(NamedTuple):
    """What the scorer leaves for the accumulators, in two slots that alternate. Its ring follows the keys' slots."""

    weights: Any
    decays: Any
    inverse_sums: Any  # written with a segment's last tile
    ring: Any


@gluon.jit
def _load_queries(call, segment, FIRST: gl.constexpr, COLUMNS: gl.constexpr, DTYPE: gl.constexpr, LAYOUT: gl.constexpr):
    rows = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    columns = FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    real = rows < addressing.row_count(call, segment)
    q = gl.load(addressing.query_rows(call, segment, rows)[:, None] + columns[None, :], real[:, None], 0.0)
    return q if q.dtype == DTYPE else q.to(gl.float16).to(DTYPE)


@gluon.jit
def _stage_queries(call, segment, tiles, HELD: gl.constexpr, DTYPE: gl.constexpr, PRODUCT: gl.constexpr):
    """An operand for each chunk: the first HELD in registers, the others in `tiles`."""
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    for index in gl.static_range(len(tiles)):
        tiles[index].store(_load_queries(call, segment, (HELD + index) * CHUNK, tiles[index].shape[1], DTYPE, blocked))
    held = ()
    for chunk in gl.static_range(HELD):
        held += (_load_queries(call, segment, chunk * CHUNK, CHUNK, DTYPE, gl.DotOperandLayout(0, PRODUCT, 2)),)
    fence_async_shared()  # the tensor cores read what ordinary stores just wrote
    barrier()
    return held + tiles


@gluon.jit
def _key_chunk(keys, slot, chunk: gl.constexpr):
    HALF: gl.constexpr = keys.latent[0].shape[2]
    if chunk * CHUNK < 2 * HALF:
        return keys.latent[chunk * CHUNK // HALF].index(slot).slice(chunk * CHUNK % HALF, CHUNK, dim=1)
    else:
        return keys.rope[0].index(slot)


@gluon.jit
def score_role(call, keys, handoff, SPEC: gl.constexpr):
    PRODUCT: gl.constexpr = product_layout(SPEC.tokens)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, PRODUCT)
    DTYPE: gl.constexpr = keys.latent[0].dtype
    HELD: gl.constexpr = min(SPEC.x.held, SPEC.latent // CHUNK)
    tiles = ()
    for _chunk in gl.static_range(HELD, SPEC.latent // CHUNK):
        tiles += (gl.allocate_shared_memory(DTYPE, [64, CHUNK], tile_layout(CHUNK)),)
    if SPEC.rope > 0:
        tiles += (gl.allocate_shared_memory(DTYPE, [64, SPEC.rope], tile_layout(SPEC.rope)),)
    unused = gl.zeros([64, SPEC.tokens], gl.float32, PRODUCT)

    cursor, turn = first_cursor(call, SPEC), 0
    scale = addressing.score_scale(call, SPEC)
    while schedule.has_work(call, cursor):
        segment, cursor = schedule.advance(call, cursor, SPEC)
        queries = _stage_queries(call, segment, tiles, HELD, DTYPE, PRODUCT)
        row_max = gl.full([64], -float("inf"), gl.float32, BY_ROW)
        row_sum = gl.zeros([64], gl.float32, BY_ROW)

        for step in range(segment.steps):
            slot = acquire(keys.ring, turn)
            fence_async_shared()
            pending = unused
            for chunk in gl.static_range(len(queries)):
                if chunk == SPEC.x.hand * SPEC.latent // 512:
                    # The last tile's weights go over only now, so that their product runs under the next softmax.
                    mbarrier.arrive(handoff.ring.full.index((turn + SPEC.stages - 1) % SPEC.stages), pred=step > 0)
                operand = _key_chunk(keys, slot, chunk).permute((1, 0))
                pending = warpgroup_mma(queries[chunk], operand, pending, use_acc=chunk > 0, is_async=True)
            reserve(keys.ring, turn + SPEC.stages - 2)  # the tile that used this handoff slot is done with
            scores = addressing.capped(call, warpgroup_mma_wait(0, deps=[pending]) * scale, SPEC)

            first_key = segment.begin + step * SPEC.tokens
            if first_key + SPEC.tokens + segment.queries - 1 > segment.end:
                tokens = first_key + gl.arange(0, SPEC.tokens, gl.SliceLayout(0, PRODUCT))
                limits = addressing.key_limits(call, segment, gl.arange(0, 64, BY_ROW))
                scores = gl.where(tokens[None, :] < limits[:, None], scores, -float("inf"))
            row_max, decay, weights = addressing.softmax_step(scores, row_max)
            handoff.weights.index(turn % 2).store(weights.to(DTYPE))
            handoff.decays.index(turn % 2).store(decay)
            row_sum = row_sum * decay + gl.sum(weights, 1)
            fence_async_shared()
            barrier()
            turn += 1

        if segment.steps > 0:
            handoff.inverse_sums.index((turn - 1) % 2).store(addressing.inverse_sum(row_sum))
            publish(handoff.ring, (turn - 1) % SPEC.stages)
        rows, lse = gl.arange(0, 64, BY_ROW), row_max + gl.log2(row_sum)
        lses = addressing.own_partial_rows(call, segment, SPEC)[1]
        if segment.steps == segment.tiles:
            lses, lse = call.tensors.lse + addressing.first_output_row(call, segment), lse * LN_2
        gl.store(lses + rows, lse, rows < addressing.row_count(call, segment))


@gluon.jit
def _store(outputs, out, count, SPEC: gl.constexpr):
    rows = gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
    columns = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    gl.store(outputs + rows * SPEC.latent + columns, out.to(outputs.dtype.element_ty), rows < count)


@gluon.jit
def accumulate_role(call, values, handoff, FIRST_COLUMN: gl.constexpr, SPEC: gl.constexpr):
    PRODUCT: gl.constexpr = product_layout(128)  # one of 256 columns needs more registers than a launch can have
    BY_ROW: gl.constexpr = gl.SliceLayout(1, PRODUCT)
    cursor, turn = first_cursor(call, SPEC), 0
    while schedule.has_work(call, cursor):
        segment, cursor = schedule.advance(call, cursor, SPEC)
        out = gl.zeros([64, SPEC.latent // 2], gl.float32, PRODUCT)
        for step in range(segment.steps):
            slot = acquire(handoff.ring, turn)
            out *= handoff.decays.index(turn % 2).load(BY_ROW)[:, None]
            pending = warpgroup_mma(handoff.weights.index(turn % 2), values.index(slot), out, is_async=True)
            out = warpgroup_mma_wait(0, deps=[pending])
            if step < segment.steps - 1:
                release(handoff.ring, slot)
            turn += 1

        if segment.steps > 0:
            out *= handoff.inverse_sums.index((turn - 1) % 2).load(BY_ROW)[:, None]
            release(handoff.ring, (turn - 1) % SPEC.stages)
        count = addressing.row_count(call, segment)
        if segment.steps == segment.tiles:
            first = addressing.first_output_row(call, segment)
            _store(call.tensors.out + first * SPEC.latent + FIRST_COLUMN, out, count, SPEC)
        else:
            outputs = addressing.own_partial_rows(call, segment, SPEC)[0]
            _store(outputs + FIRST_COLUMN, out, count, SPEC)


@gluon.jit
def mla_decode_wide(call, SPEC: gl.constexpr):
    keys = allocate_keys(call, SPEC.latent // 2, 2, SPEC)
    handoff = Handoff(
        gl.allocate_shared_memory(keys.latent[0].dtype, [2, 64, SPEC.tokens], tile_layout(SPEC.tokens)),
        gl.allocate_shared_memory(gl.float32, [2, 64], plain_layout(1)),
        gl.allocate_shared_memory(gl.float32, [2, 64], plain_layout(1)),
        Ring(make_barriers(SPEC.stages, 1), keys.ring.free),
    )
    gl.warp_specialize(
        [
            (score_role, (call, keys, handoff, SPEC)),
            (accumulate_role, (call, keys.latent[0], handoff, 0, SPEC)),
            (accumulate_role, (call, keys.latent[1], handoff, SPEC.latent // 2, SPEC)),
            (load_role, (call, keys, SPEC)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=[160, 160, 40],
    )
