"""MLA decode for up to 32 query rows a group, in any cache format. It is bound by reading the cache.

Tokens and columns lie on the 64-row side of every product and query rows on the narrow side, so no work is spent
on padding. Three warpgroups form a pipeline: the loader, the scorer, and the accumulator of this file.
"""


from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusewright.mla import addressing, schedule
from fusewright.mla.hopper import unpack
from fusewright.mla.hopper.loader import allocate_keys, first_cursor, load_role
from fusewright.mla.hopper.scorer import CHUNK, ROW_LAYOUT, Handoff, score_role
from fusewright.mla.schedule import LN_2
from fusewright.runtime.hopper import (
    Ring,
    acquire,
    barrier,
    make_barriers,
    make_ring,
    plain_layout,
    product_layout,
    release,
    tile_layout,
)



@gluon.jit
def _allocate_handoff(keys, SPEC: gl.constexpr):
    SLOTS: gl.constexpr = 2 if SPEC.format == "mxfp4" else SPEC.stages
    swizzled: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 8, [1, 0])
    scores = gl.allocate_shared_memory(gl.float32, [SLOTS, SPEC.rows, SPEC.tokens], swizzled)
    values, factors = keys.latent, ()
    if SPEC.format == "mxfp4":
        values, ring = (), make_ring(SLOTS, 1, 1)
        for _ in gl.static_range(len(keys.latent)):
            values += (gl.allocate_shared_memory(gl.bfloat16, [SLOTS, SPEC.tokens, CHUNK], tile_layout(CHUNK)),)
    else:  # the accumulator reads the loader's buffers, so it is the one to free them
        ring = Ring(make_barriers(SLOTS, 1), keys.ring.free)
    if SPEC.format == "fp8_block":
        for _ in gl.static_range(len(keys.latent) + 1):
            factors += (gl.allocate_shared_memory(gl.float32, [SLOTS, SPEC.tokens], plain_layout(1)),)
    return Handoff(scores, values, factors, ring)


@gluon.jit
def _add_values(out, handoff, slot, weight_tiles, decay):
    """out [columns, rows] = out × decay + values × weights, a chunk at a time."""
    PRODUCT: gl.constexpr = out[0].type.layout
    decayed, pending = (), ()
    for chunk in gl.static_range(len(out)):
        decayed += (out[chunk] * decay[None, :],)
    for chunk in gl.static_range(len(out)):
        tile, weights = handoff.latent[chunk].index(slot), weight_tiles[chunk % len(weight_tiles)].permute((1, 0))
        if tile.dtype.is_int16():
            widened = unpack.fp8_values(tile, PRODUCT)
            pending += (warpgroup_mma(widened, weights, decayed[chunk], is_async=True),)
            if chunk > 0:
                warpgroup_mma_wait(1, deps=[operand])  # noqa: F821 (frees that chunk's registers)
            operand = widened
        else:
            pending += (warpgroup_mma(tile.permute((1, 0)), weights, decayed[chunk], is_async=True),)
    if handoff.latent[0].dtype.is_int16():
        return warpgroup_mma_wait(0, deps=pending + (operand,))[: len(out)]
    else:
        return warpgroup_mma_wait(0, deps=pending)


@gluon.jit
def _store(outputs, lses, out, factor, lse, count, SPEC: gl.constexpr):
    rows = gl.arange(0, SPEC.rows, lse.type.layout)
    gl.store(lses + rows, lse, rows < count)
    factor = gl.convert_layout(factor, gl.SliceLayout(0, out[0].type.layout))[None, :]
    for chunk in gl.static_range(len(out)):
        tile = (out[chunk] * factor).to(outputs.dtype.element_ty).permute((1, 0))
        tile = unpack.true_order(tile, SPEC.format)
        if SPEC.x.staged == 2 or (SPEC.x.staged == 1 and tile.dtype.primitive_bitwidth == 16):
            tile = gl.convert_layout(tile, gl.BlockedLayout([1, 128 // tile.dtype.primitive_bitwidth], [2, 16], [4, 1], [1, 0]))
        tile_rows = gl.arange(0, SPEC.rows, gl.SliceLayout(1, tile.type.layout))[:, None]
        columns = chunk * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, tile.type.layout))[None, :]
        gl.store(outputs + tile_rows * SPEC.latent + columns, tile, tile_rows < count)


@gluon.jit
def accumulate_role(call, handoff, SPEC: gl.constexpr):
    """Runs the softmax with each row inside one warp, and adds up the weighted values."""
    PRODUCT: gl.constexpr = product_layout(SPEC.rows)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ROW_LAYOUT)
    BY_TOKEN: gl.constexpr = gl.SliceLayout(0, ROW_LAYOUT)
    CHUNKS: gl.constexpr = len(handoff.latent)
    DTYPE: gl.constexpr = gl.float16 if handoff.latent[0].dtype.is_int16() else handoff.latent[0].dtype
    decays = gl.allocate_shared_memory(gl.float32, [SPEC.rows], plain_layout(1))
    weight_tiles = ()
    for _ in gl.static_range(CHUNKS if SPEC.format == "fp8_block" else 1):
        weight_tiles += (gl.allocate_shared_memory(DTYPE, [SPEC.rows, SPEC.tokens], tile_layout(SPEC.tokens)),)

    cursor, turn = first_cursor(call, SPEC), 0
    value_scale = addressing.value_scale(call, SPEC)
    while schedule.has_work(call, cursor):
        segment, cursor = schedule.advance(call, cursor, SPEC)
        limits = addressing.key_limits(call, segment, gl.arange(0, SPEC.rows, BY_ROW)) - segment.begin
        row_max = gl.full([SPEC.rows], -float("inf"), gl.float32, BY_ROW)
        row_sum = gl.zeros([SPEC.rows], gl.float32, BY_ROW)
        out = ()
        for _chunk in gl.static_range(CHUNKS):
            out += (gl.zeros([CHUNK, SPEC.rows], gl.float32, PRODUCT),)

        for step in range(segment.steps):
            slot = acquire(handoff.ring, turn)
            seen = gl.arange(0, SPEC.tokens, BY_TOKEN)[None, :] < (limits - step * SPEC.tokens)[:, None]
            scores = gl.where(seen, handoff.scores.index(slot).load(ROW_LAYOUT), -float("inf"))
            row_max, decay, weights = addressing.softmax_step(scores, row_max)
            decays.store(decay)
            if SPEC.format == "fp8_block":
                for chunk in gl.static_range(CHUNKS):
                    factors = handoff.factors[chunk].index(slot).load(BY_TOKEN)[None, :]
                    weight_tiles[chunk].store((weights * factors).to(DTYPE))
                weights *= handoff.factors[CHUNKS].index(slot).load(BY_TOKEN)[None, :]
            else:
                weight_tiles[0].store(weights.to(DTYPE))
            fence_async_shared()  # the tensor cores read what ordinary stores just wrote
            barrier()
            row_sum = row_sum * decay + gl.sum(weights, 1)
            out = _add_values(out, handoff, slot, weight_tiles, decays.load(gl.SliceLayout(0, PRODUCT)))
            release(handoff.ring, slot)
            turn += 1

        factor, lse = addressing.inverse_sum(row_sum), row_max + gl.log2(row_sum)
        count = addressing.row_count(call, segment)
        if segment.steps == segment.tiles:
            first, tensors = addressing.first_output_row(call, segment), call.tensors
            outputs, lses = tensors.out + first * SPEC.latent, tensors.lse + first
            _store(outputs, lses, out, factor * value_scale, lse * LN_2, count, SPEC)
        else:
            partial_outputs, partial_lses = addressing.own_partial_rows(call, segment, SPEC)
            _store(partial_outputs, partial_lses, out, factor, lse, count, SPEC)


@gluon.jit
def mla_decode_narrow(call, SPEC: gl.constexpr):
    keys = allocate_keys(call, CHUNK, 1, SPEC)
    handoff = _allocate_handoff(keys, SPEC)
    gl.warp_specialize(
        [
            (accumulate_role, (call, handoff, SPEC)),
            (score_role, (call, keys, handoff, SPEC)),
            (load_role, (call, keys, SPEC)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[144 if SPEC.rows == 16 else 200, 64],
    )
