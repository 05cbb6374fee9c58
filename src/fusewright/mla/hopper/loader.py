"""The warp role that streams cached rows into shared memory, as they are stored.

It copies 16 bytes a thread instead of using the tile copy engine. So one path serves every page size, the host
builds no descriptors, and rows past a request's end arrive as zeros whatever the cache holds there.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.mla import addressing, schedule
from fusewright.runtime.hopper import copy_async, make_ring, plain_layout, publish, publish_copies, reserve, tile_layout
from fusewright.runtime.overlap import admit_next_kernel, await_inputs


class Keys(NamedTuple):
    """Each buffer is [stages, tokens, elements]. Packed codes are held as int16."""

    latent: Any  # a buffer for each chunk of columns
    rope: Any  # one buffer or none
    scales: Any  # "fp8_block": one buffer. "mxfp4": one for each of the buffers above
    ring: Any


@gluon.jit
def _allocate(DTYPE: gl.constexpr, ELEMENTS: gl.constexpr, SPEC: gl.constexpr):
    layout: gl.constexpr = plain_layout(2) if SPEC.format == "mxfp4" or DTYPE.is_fp32() else tile_layout(ELEMENTS)
    return gl.allocate_shared_memory(DTYPE, [SPEC.stages, SPEC.tokens, ELEMENTS], layout)


@gluon.jit
def allocate_keys(call, CHUNK: gl.constexpr, READERS: gl.constexpr, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = call.tensors.data.dtype.element_ty if SPEC.format == "native" else gl.int16
    PACKING: gl.constexpr = 1 if SPEC.format == "native" else 4 if SPEC.format == "mxfp4" else 2
    latent, rope, scales = (), (), ()
    for _ in gl.static_range(SPEC.latent // CHUNK):
        latent += (_allocate(DTYPE, CHUNK // PACKING, SPEC),)
    if SPEC.rope > 0:
        if SPEC.format == "fp8_block":
            rope = (_allocate(gl.bfloat16, SPEC.rope, SPEC),)
        else:
            rope = (_allocate(DTYPE, SPEC.rope // PACKING, SPEC),)
    if SPEC.format == "fp8_block":
        scales = (_allocate(gl.float32, SPEC.latent // CHUNK, SPEC),)
    if SPEC.format == "mxfp4":
        for _ in gl.static_range(len(latent) + len(rope)):
            scales += (_allocate(gl.bfloat16, 4, SPEC),)
    return Keys(latent, rope, scales, make_ring(SPEC.stages, 128 + (SPEC.format == "mxfp4"), READERS))


@gluon.jit
def scan_lanes():
    """Each warp holds them all, so that a scan needs no barrier."""
    return gl.arange(0, schedule.SCAN, gl.BlockedLayout([schedule.SCAN // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def first_cursor(call, SPEC: gl.constexpr):
    """Every role starts here and walks the same segments, so that none has to tell another."""
    await_inputs(SPEC.overlap)
    admit_next_kernel(SPEC.overlap)
    return schedule.locate(call, scan_lanes(), SPEC)[0]


@gluon.jit
def _copy_rows(tile, rows, live, SPEC: gl.constexpr):
    # Two fp32 scales leave the rows of a 256-column "fp8_block" cache aligned to 8 bytes only.
    rows = gl.multiple_of(rows.to(gl.pointer_type(tile.dtype)), 8 if SPEC.format == "fp8_block" and SPEC.latent == 256 else 16)
    elements = gl.arange(0, tile.shape[1], gl.SliceLayout(0, rows.type.layout.parent))
    copy_async(tile, rows[:, None] + elements[None, :], live[:, None])


@gluon.jit
def _load_exponents(call, keys, pages, places, live, SPEC: gl.constexpr):
    """For each MXFP4 buffer, the scale of each quarter of its rows. They have no alignment to copy by."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    rows = gl.convert_layout(addressing.scale_rows(call, pages, places), gl.SliceLayout(1, layout), True)[:, None]
    live = gl.convert_layout(live, gl.SliceLayout(1, layout), True)[:, None]
    quarters = gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :]
    exponents = ()
    for chunk in gl.static_range(len(keys.scales)):
        blocks = 4 * chunk + (quarters if chunk < len(keys.latent) else quarters * SPEC.rope // 128)
        exponents += (gl.load(rows + blocks.to(gl.int64) * call.strides.scale_column, live, 0),)
    return exponents


@gluon.jit
def load_role(call, keys, SPEC: gl.constexpr):
    LANES: gl.constexpr = 4 if SPEC.format == "mxfp4" else 8
    layout: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0]))
    CHUNK_BYTES: gl.constexpr = 2 * keys.latent[0].shape[2]
    cursor, turn = first_cursor(call, SPEC), 0
    while schedule.has_work(call, cursor):
        segment, cursor = schedule.advance(call, cursor, SPEC)
        next_pages = addressing.load_pages(call, segment, segment.begin + gl.arange(0, SPEC.tokens, layout), SPEC)
        for step in range(segment.steps):
            tokens = segment.begin + step * SPEC.tokens + gl.arange(0, SPEC.tokens, layout)
            live = tokens < segment.end
            pages, places = addressing.key_places(call, next_pages, tokens, SPEC)
            next_pages = addressing.load_pages(call, segment, tokens + SPEC.tokens, SPEC)  # ahead of this tile's copies
            latent, rope = addressing.key_rows(call, pages, places, SPEC)
            if SPEC.format == "mxfp4":
                exponents = _load_exponents(call, keys, pages, places, live, SPEC)

            slot = reserve(keys.ring, turn)
            for chunk in gl.static_range(len(keys.latent)):
                _copy_rows(keys.latent[chunk].index(slot), latent + chunk * CHUNK_BYTES, live, SPEC)
            if SPEC.format == "fp8_block":
                _copy_rows(keys.scales[0].index(slot), latent + SPEC.latent, live, SPEC)
            if SPEC.rope > 0:
                _copy_rows(keys.rope[0].index(slot), rope, live, SPEC)
            publish_copies(keys.ring, slot)
            if SPEC.format == "mxfp4":
                for chunk in gl.static_range(len(exponents)):
                    # 2^-127 is the one scale that bf16 holds as a subnormal. 255 becomes infinity, then NaN.
                    bits = gl.maximum(exponents[chunk].to(gl.int32) << 7, 0x40)
                    keys.scales[chunk].index(slot).store(bits.to(gl.int16).to(gl.bfloat16, bitcast=True))
                publish(keys.ring, slot)
            turn += 1
