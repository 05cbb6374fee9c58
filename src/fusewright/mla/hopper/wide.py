"""MLA decode for 64 query rows a group over a 16-bit cache. It is bound by the tensor cores.

The output alone takes half of the register file, so four warpgroups divide the work: the loader; a scorer, which
keeps most of the queries in registers and runs the softmax; and two accumulators, with half the columns each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusewright.mla import addressing, schedule
from fusewright.mla.hopper.loader import allocate_keys, fence_copies, load_role
from fusewright.mla.hopper.start import allocate_start, await_start
from fusewright.runtime.hopper import (
    Ring,
    acquire,
    barrier,
    copy_async,
    make_barriers,
    plain_layout,
    product_layout,
    publish,
    release,
    rescale_rows,
    reserve,
    tile_layout,
)

CHUNK = gl.constexpr(64)


class Handoff(NamedTuple):
    """What the scorer leaves for the accumulators, in two slots that alternate. Its ring follows the keys' slots."""

    weights: Any
    decays: Any
    inverse_sums: Any  # written with a segment's last tile
    ring: Any


@gluon.constexpr_function
def _lane_layout():
    """[row, lane]: one number for each of the four threads that share a row of a product."""
    return gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def _stage_queries(call, segment, tiles, HELD: gl.constexpr, PRODUCT: gl.constexpr):
    """An operand for each chunk: the first HELD in registers, the others in `tiles`. All are asked for at once."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, CHUNK, gl.SliceLayout(0, layout))
    source = addressing.query_rows(call, segment, rows)[:, None]
    real = (rows < addressing.row_count(call, segment))[:, None]
    for index in gl.static_range(1, len(tiles)):
        tile_columns = (HELD + index) * CHUNK + gl.arange(0, tiles[index].shape[1], gl.SliceLayout(0, layout))
        copy_async(tiles[index], source + tile_columns[None, :], real)
    async_copy.commit_group()
    loaded, held = (), ()
    for chunk in gl.static_range(HELD + 1):
        loaded += (gl.load(source + chunk * CHUNK + columns[None, :], real, 0.0),)
    for chunk in gl.static_range(HELD):  # through the first tile, since an operand's own layout loads 4 bytes at a time
        tiles[0].store(loaded[chunk])
        held += (tiles[0].load(gl.DotOperandLayout(0, PRODUCT, 2)),)
    tiles[0].store(loaded[HELD])
    async_copy.wait_group(0)
    fence_async_shared()  # the tensor cores read what ordinary stores just wrote
    barrier()
    return held


@gluon.jit
def _multiply(queries, keys, slot, pending, FIRST: gl.constexpr, END: gl.constexpr):
    """Starts the products of the chunks from FIRST to END."""
    HALF: gl.constexpr = keys.latent[0].shape[2]
    for chunk in gl.static_range(FIRST, END):
        if chunk * CHUNK < 2 * HALF:
            operand = keys.latent[chunk * CHUNK // HALF].index(slot).slice(chunk * CHUNK % HALF, CHUNK, dim=1)
        else:
            operand = keys.rope[0].index(slot)
        pending = warpgroup_mma(queries[chunk], operand.permute((1, 0)), pending, use_acc=chunk > 0, is_async=True)
    return pending


@gluon.jit
def _acquire_keys(call, segment, keys, step, turn, SPEC: gl.constexpr):
    slot = acquire(keys.ring, turn)
    fence_copies(call, segment, step, SPEC)
    return slot


@gluon.jit
def _finish_scores(call, segment, step, pending, scale, SPEC: gl.constexpr):
    scores = addressing.capped(call, warpgroup_mma_wait(0, deps=[pending]) * scale, SPEC)
    first_key = segment.begin + step * SPEC.tokens
    if first_key + SPEC.tokens + segment.queries - 1 > segment.end:
        tokens = first_key + gl.arange(0, SPEC.tokens, gl.SliceLayout(0, scores.type.layout))
        limits = addressing.key_limits(call, segment, gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout)))
        scores = gl.where(tokens[None, :] < limits[:, None], scores, -float("inf"))
    return scores


@gluon.jit
def _store_weights(handoff, turn, decay, weights, sums):
    """Returns the new sums of weights. Each thread keeps its own, and they meet only at the end."""
    handoff.weights.index(turn % 2).store(weights.to(handoff.weights.dtype))
    handoff.decays.index(turn % 2).store(decay)
    own = gl.sum(gl.sum(weights.reshape([64, weights.shape[1] // 8, 4, 2]), 3), 1)
    decay = gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)
    return sums * decay[:, None] + gl.convert_layout(own, sums.type.layout, assert_trivial=True)


@gluon.jit
def _score_segment(call, segment, keys, handoff, tiles, turn, SPEC: gl.constexpr):
    PRODUCT: gl.constexpr = product_layout(SPEC.tokens)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, PRODUCT)
    CHUNKS: gl.constexpr = SPEC.latent // CHUNK + len(keys.rope)
    FIRST_PAUSE: gl.constexpr = SPEC.x.a * SPEC.latent // 512
    SECOND_PAUSE: gl.constexpr = SPEC.x.c * SPEC.latent // 512
    THIRD_PAUSE: gl.constexpr = SPEC.x.hand * SPEC.latent // 512
    queries = _stage_queries(call, segment, tiles, CHUNKS - len(tiles), PRODUCT) + tiles
    unused, scale = gl.zeros([64, SPEC.tokens], gl.float32, PRODUCT), addressing.score_scale(call, SPEC)
    row_max, sums = gl.full([64], -float("inf"), gl.float32, BY_ROW), gl.zeros([64, 4], gl.float32, _lane_layout())

    pending = _multiply(queries, keys, _acquire_keys(call, segment, keys, 0, turn, SPEC), unused, 0, CHUNKS)
    scores = _finish_scores(call, segment, 0, pending, scale, SPEC)
    for step in range(1, segment.steps):
        # A warp can run only a few products ahead of the tensor cores. So one tile's softmax is done in the
        # pauses between the next tile's products.
        slot = _acquire_keys(call, segment, keys, step, turn + 1, SPEC)
        reserve(keys.ring, turn + SPEC.stages - 2)  # the tile that last used this handoff slot is done with
        pending = _multiply(queries, keys, slot, unused, 0, FIRST_PAUSE)
        row_max, decay, weights = addressing.softmax_step(scores, row_max)
        pending = _multiply(queries, keys, slot, pending, FIRST_PAUSE, SECOND_PAUSE)
        sums = _store_weights(handoff, turn, decay, weights, sums)
        pending = _multiply(queries, keys, slot, pending, SECOND_PAUSE, THIRD_PAUSE)
        publish(handoff.ring, turn % SPEC.stages)
        pending = _multiply(queries, keys, slot, pending, THIRD_PAUSE, CHUNKS)
        scores = _finish_scores(call, segment, step, pending, scale, SPEC)
        turn += 1

    reserve(keys.ring, turn + SPEC.stages - 2)
    row_max, decay, weights = addressing.softmax_step(scores, row_max)
    row_sum = gl.sum(_store_weights(handoff, turn, decay, weights, sums), 1)
    row_sum = gl.convert_layout(row_sum, BY_ROW, assert_trivial=True)
    handoff.inverse_sums.index(turn % 2).store(addressing.inverse_sum(row_sum))
    publish(handoff.ring, turn % SPEC.stages)
    addressing.store_lse(call, segment, gl.arange(0, 64, BY_ROW), row_max + gl.log2(row_sum), SPEC)


@gluon.jit
def score_role(call, start, keys, handoff, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = keys.latent[0].dtype
    buffers = ()
    for _chunk in gl.static_range(min(SPEC.x.held, SPEC.latent // CHUNK - 1), SPEC.latent // CHUNK):
        buffers += (gl.allocate_shared_memory(DTYPE, [1, 64, CHUNK], tile_layout(CHUNK)),)
    if SPEC.rope > 0:
        buffers += (gl.allocate_shared_memory(DTYPE, [1, 64, SPEC.rope], tile_layout(SPEC.rope)),)

    cursor, turn = await_start(start, SPEC), 0
    while schedule.has_work(cursor):
        segment, cursor = schedule.advance(call, cursor, SPEC)
        tiles = ()
        for index in gl.static_range(len(buffers)):
            tiles += (buffers[index].index(turn >> 31),)
        if segment.steps > 0:
            _score_segment(call, segment, keys, handoff, tiles, turn, SPEC)
        turn += segment.steps


@gluon.jit
def _store_through(outputs, out, tile, count, SPEC: gl.constexpr):
    """Rows leave 16 bytes a thread, by way of a spent tile of values, which holds half of them at a time."""
    WIDTH: gl.constexpr = out.shape[1] // 2
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 32, gl.SliceLayout(1, layout)), gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    halves = gl.split(out.to(tile.dtype).reshape([64, 2, WIDTH]).permute((0, 2, 1)))
    for half in gl.static_range(2):
        barrier()
        tile.store(halves[half].reshape([2, 32, WIDTH]).permute((1, 0, 2)).reshape([32, 2 * WIDTH]))
        barrier()
        for lower in gl.static_range(2):
            target = outputs + (32 * lower + rows[:, None]) * SPEC.latent + half * WIDTH + columns[None, :]
            gl.store(target, tile.slice(lower * WIDTH, WIDTH, dim=1).load(layout), 32 * lower + rows[:, None] < count)
    fence_async_shared()  # the tile copy engine writes there next


@gluon.jit
def _store_partial(outputs, out, count, SPEC: gl.constexpr):
    rows = gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
    columns = gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    gl.store(outputs + rows * SPEC.latent + columns, out, rows < count)


@gluon.jit
def accumulate_role(call, start, values, handoff, FIRST_COLUMN: gl.constexpr, SPEC: gl.constexpr):
    PRODUCT: gl.constexpr = product_layout(128)  # one of 256 columns needs more registers than a launch can have
    BY_ROW: gl.constexpr = gl.SliceLayout(1, PRODUCT)
    cursor, turn = await_start(start, SPEC), 0
    while schedule.has_work(cursor):
        segment, cursor = schedule.advance(call, cursor, SPEC)
        out = gl.zeros([64, SPEC.latent // 2], gl.float32, PRODUCT)
        for step in range(segment.steps):
            slot = acquire(handoff.ring, turn)
            decay = handoff.decays.index(turn % 2).load(BY_ROW)
            fence_async_shared()  # the tensor cores read what the scorer's ordinary stores wrote
            out = warpgroup_mma(handoff.weights.index(turn % 2), values.index(slot), rescale_rows(out, decay))
            if step < segment.steps - 1:
                release(handoff.ring, slot)
            turn += 1

        if segment.steps > 0:
            last_slot, count = (turn - 1) % SPEC.stages, addressing.row_count(call, segment)
            out *= handoff.inverse_sums.index((turn - 1) % 2).load(BY_ROW)[:, None]
            if segment.steps == segment.tiles:
                outputs = call.tensors.out + addressing.first_output_row(call, segment) * SPEC.latent
                _store_through(outputs + FIRST_COLUMN, out, values.index(last_slot), count, SPEC)
            else:
                _store_partial(addressing.own_partial_rows(call, segment, SPEC)[0] + FIRST_COLUMN, out, count, SPEC)
            release(handoff.ring, last_slot)


@gluon.jit
def mla_decode_wide(call, SPEC: gl.constexpr):
    start, keys = allocate_start(), allocate_keys(call, SPEC.latent // 2, 2, SPEC)
    handoff = Handoff(
        gl.allocate_shared_memory(keys.latent[0].dtype, [2, 64, SPEC.tokens], tile_layout(SPEC.tokens)),
        gl.allocate_shared_memory(gl.float32, [2, 64], plain_layout(1)),
        gl.allocate_shared_memory(gl.float32, [2, 64], plain_layout(1)),
        Ring(make_barriers(SPEC.stages, 1), keys.ring.free),
    )
    gl.warp_specialize(
        [
            (score_role, (call, start, keys, handoff, SPEC)),
            (accumulate_role, (call, start, keys.latent[0], handoff, 0, SPEC)),
            (accumulate_role, (call, start, keys.latent[1], handoff, SPEC.latent // 2, SPEC)),
            (load_role, (call, start, keys, SPEC)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=SPEC.registers,
    )
