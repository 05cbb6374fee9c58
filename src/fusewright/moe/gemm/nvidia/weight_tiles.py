"""Packed weights in shared memory: copying them there with cp.async, and loading each warp's tile into registers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.device.hopper import plain_layout, prefetch
from fusewright.device.versions import LATER_TRITON, cp_async
from fusewright.moe.gemm.nvidia.entry import first_tile, step_count, tile_count


class WeightBuffers(NamedTuple):
    """Each buffer is [stages, tiles, elements]."""

    codes: Any  # a buffer for each power of two in the number of words, since shapes must be such powers
    factors: Any


@gluon.jit
def _allocate(matrix, BITS: gl.constexpr, GROUPS: gl.constexpr, TILES: gl.constexpr, STAGES: gl.constexpr):
    DTYPE: gl.constexpr = matrix.factors.dtype.element_ty
    codes = ()
    for power in gl.static_range(4):
        if BITS & (8 >> power):
            codes += (gl.allocate_shared_memory(gl.int32, [STAGES, TILES, 512 >> power], plain_layout(2)),)
    FACTORS: gl.constexpr = GROUPS * (16 if DTYPE.is_uint8() else 32)
    return WeightBuffers(codes, gl.allocate_shared_memory(DTYPE, [STAGES, TILES, FACTORS], plain_layout(2)))


@gluon.jit
def allocate_weights(call, TILES: gl.constexpr, SPEC: gl.constexpr):
    """TILES is `SPEC.tiles` times the steps that a slot holds."""
    first = _allocate(call.matrix, SPEC.bits[0], SPEC.groups[0], TILES, SPEC.stages)
    if SPEC.activation is not None:  # not by adding tuples, which drops the names of the buffers' fields
        return first, _allocate(call.up, SPEC.bits[1], SPEC.groups[1], TILES, SPEC.stages)
    elif len(SPEC.bits) > 1:
        return first, _allocate(call.matrix, SPEC.bits[1], SPEC.groups[1], TILES, SPEC.stages)
    else:
        return (first,)


@gluon.jit
def _copy(buffer, source, TILE_SIZE: gl.constexpr, call, expert, step, tile, SPEC: gl.constexpr):
    """Tiles past the matrix's edges become zeros."""
    VECTOR: gl.constexpr = 128 // buffer.dtype.primitive_bitwidth
    LANES: gl.constexpr = min(32, buffer.shape[1] // VECTOR)
    layout: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    places = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, layout))[:, None]
    later, tiles = places // SPEC.tiles, tile + places % SPEC.tiles
    elements = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))[None, :]
    own = (
        source
        + (expert.to(gl.int64) * step_count(call) * tile_count(call) + (later * tile_count(call) + tiles)) * TILE_SIZE
    )
    present = (tiles < tile_count(call)) & (step + later < step_count(call))
    cp_async(buffer, own + elements + gl.cast(step * tile_count(call), gl.int64) * TILE_SIZE, present)


@gluon.jit
def _fetch(n_tile, slot, matrix, BITS: gl.constexpr, call, expert, step, tile, SPEC: gl.constexpr):
    codes = matrix.codes
    for part in gl.static_range(len(n_tile.codes)):
        _copy(n_tile.codes[part].index(slot), codes, 64 * BITS, call, expert, step, tile, SPEC)
        codes += n_tile.codes[part].shape[2]
    _copy(n_tile.factors.index(slot), matrix.factors, n_tile.factors.shape[2], call, expert, step, tile, SPEC)


@gluon.jit
def fetch_weights(call, work, n_tiles, slot, step, SPEC: gl.constexpr):
    _fetch(n_tiles[0], slot, call.matrix, SPEC.bits[0], call, work.expert, step, work.tile, SPEC)
    if SPEC.activation is not None:
        _fetch(n_tiles[1], slot, call.up, SPEC.bits[1], call, work.expert, step, work.tile, SPEC)
    elif len(n_tiles) > 1:
        _fetch(n_tiles[1], slot, call.matrix, SPEC.bits[1], call, work.expert, step, first_tile(work, 1, SPEC), SPEC)


@gluon.jit
def prefetch_weights(call, work, count, SPEC: gl.constexpr):
    """Brings `count` steps into L2, a thread for each. It needs sm_90, as PDL does."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, gl.num_warps()], [0, 1])
    lanes, warps = gl.arange(0, 32, gl.SliceLayout(1, layout)), gl.arange(0, gl.num_warps(), gl.SliceLayout(0, layout))
    steps = lanes[:, None] * gl.num_warps() + warps[None, :]
    wanted = steps < gl.minimum(count, step_count(call))
    first = (work.expert.to(gl.int64) * step_count(call) + steps) * tile_count(call) + work.tile
    tiles = gl.minimum(SPEC.tiles * (len(SPEC.bits) if SPEC.activation is None else 1), tile_count(call) - work.tile)
    _prefetch(call.matrix, first, tiles, wanted, SPEC.bits[0], SPEC.groups[0])
    if SPEC.activation is not None:
        _prefetch(call.up, first, tiles, wanted, SPEC.bits[1], SPEC.groups[1])


@gluon.jit
def _prefetch(matrix, first, count, wanted, BITS: gl.constexpr, GROUPS: gl.constexpr):
    DTYPE: gl.constexpr = matrix.factors.dtype.element_ty
    FACTORS: gl.constexpr = GROUPS * (16 if DTYPE.is_uint8() else 32)
    prefetch(matrix.codes + first * (64 * BITS), count * (256 * BITS), wanted)
    prefetch(matrix.factors + first * FACTORS, count * (FACTORS * DTYPE.primitive_bitwidth // 8), wanted)


@gluon.jit
def copy_by_warp(buffer, starts, sizes):
    """Warp w fills row w with `sizes[w]` elements from `starts[w]` on, and then zeros. A bool means all or none."""
    VECTOR: gl.constexpr = 128 // buffer.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, VECTOR], [1, 32], [gl.num_warps(), 1], [1, 0])
    starts = gl.convert_layout(starts, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    sizes = gl.convert_layout(sizes, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    elements = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))[None, :]
    sources = starts + elements
    inside = sizes.broadcast_to(sources.shape) if sizes.dtype.is_int1() else elements < sizes
    if LATER_TRITON:  # it does not see that every size is a whole number of vectors
        inside = gl.max_constancy(inside, [1, VECTOR])
    cp_async(buffer, sources, inside)


@gluon.jit
def fetch_by_warp(n_tile, slot, matrix, tiles, used, BITS: gl.constexpr, AS_SIZES: gl.constexpr = False):
    """Warp w copies tile `tiles[w]` (int64) of the whole table if `used[w]`. AS_SIZES changes only the mask's form."""
    codes = matrix.codes + tiles * (64 * BITS)
    sizes = used.to(gl.int32) * 512 if AS_SIZES else used
    for part in gl.static_range(len(n_tile.codes)):
        copy_by_warp(n_tile.codes[part].index(slot), codes, sizes)
        codes += n_tile.codes[part].shape[2]
    copy_by_warp(n_tile.factors.index(slot), matrix.factors + tiles * n_tile.factors.shape[2], sizes)


@gluon.constexpr_function
def _quad_layout(warps, count):
    """[warps, 8 × count]: each of a quad's four threads has all of that quad's `count` factors."""
    registers = [[0, 1 << bit] for bit in range(count.bit_length() - 1)]
    lanes = [[0, 0], [0, 0], [0, count], [0, 2 * count], [0, 4 * count]]
    others = [[1 << bit, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, others, [], [warps, 8 * count])


@gluon.jit
def _own_tiles(buffer, slot, FIRST: gl.constexpr):
    if buffer.shape[1] == gl.num_warps():
        return buffer.index(slot)
    else:
        return buffer.index(slot).slice(FIRST, gl.num_warps(), dim=0)


@gluon.jit
def load_words(n_tile, slot, FIRST: gl.constexpr):
    """Warp w takes tile FIRST + w. Gives each half's words, as [warps, 32]."""
    WARPS: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [1, 32], [WARPS, 1], [1, 0])
    left, right = (), ()
    for part in gl.static_range(len(n_tile.codes)):
        for word in gl.static_range(n_tile.codes[part].shape[2] // 64):
            both = _own_tiles(n_tile.codes[part], slot, FIRST).slice(64 * word, 64, dim=1).load(layout)
            first, second = gl.split(both.reshape([WARPS, 32, 2]))
            left, right = left + (first,), right + (second,)
    return left, right


@gluon.jit
def load_tiles(n_tile, slot, FIRST: gl.constexpr):
    """The words, and the factors [warps, 8 × count]."""
    layout: gl.constexpr = _quad_layout(gl.num_warps(), n_tile.factors.shape[2] // 8)
    return load_words(n_tile, slot, FIRST), _own_tiles(n_tile.factors, slot, FIRST).load(layout)
