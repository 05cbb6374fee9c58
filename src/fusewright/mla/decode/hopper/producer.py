"""The producer of every Hopper decode kernel: the warps that copy cached rows into shared memory, as they are stored.

It also runs the tile scheduler for the block. From its starting cursor, each role walks the same segments by itself.
A whole tile within one page comes by TMA. Any other comes by cp.async, which takes any page size and puts zeros past a
request's end. That is slower: the fence that WGMMA then needs waits for all such copies in flight.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusewright.device import hopper, split_kv
from fusewright.device.hopper import consumer_wait, producer_commit, tile_layout
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import tma_load
from fusewright.mla.decode import common
from fusewright.mla.decode.nvidia.loads import copy_rows, scan_lanes


class Start(NamedTuple):
    cursor: Any
    pipeline: Any


@gluon.jit
def allocate_start():
    # Used once, so never freed. A barrier that nothing waits on would share its memory with a tile, and corrupt it.
    ready = hopper.make_barriers(1, 1)
    return Start(gl.allocate_shared_memory(gl.int32, [4], hopper.plain_layout(1)), hopper.Pipeline(ready, ready))


@gluon.jit
def _field_index():
    """Numbers the four fields of a cursor. Every thread holds all four."""
    return gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


class Keys(NamedTuple):
    """Each buffer is [stages, tokens, elements]. Packed codes are held as int16."""

    latent: Any  # a buffer for each chunk of columns
    rope: Any  # one buffer or none
    scales: Any  # "fp8_block": one buffer. "mxfp4": bf16 factors for each buffer of codes, then the scales' range
    pipeline: Any


@gluon.jit
def _allocate(DTYPE: gl.constexpr, ELEMENTS: gl.constexpr, SPEC: gl.constexpr, PLAIN: gl.constexpr = False):
    layout: gl.constexpr = hopper.plain_layout(2) if PLAIN else tile_layout(ELEMENTS, DTYPE.primitive_bitwidth)
    return gl.allocate_shared_memory(DTYPE, [SPEC.stages, SPEC.block_n, ELEMENTS], layout)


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
        scales = (_allocate(gl.float32, SPEC.latent // CHUNK, SPEC, SPEC.latent != 512),)
    if SPEC.format == "mxfp4":
        for first in gl.static_range(0, SPEC.latent + SPEC.rope, CHUNK):
            scales += (_allocate(gl.bfloat16, min(CHUNK, SPEC.latent + SPEC.rope - first) // 32, SPEC, True),)
        scales += (gl.allocate_shared_memory(gl.uint32, [SPEC.stages, 2], hopper.plain_layout(1)),)
    WRITERS: gl.constexpr = 64 + 1 if SPEC.format == "mxfp4" else 128  # the producer's threads, and `factor_role`
    return Keys(latent, rope, scales, hopper.make_pipeline(SPEC.stages, WRITERS, READERS))


@gluon.jit
def _copy_by_cp_async(call, keys, slot, pages, in_page, live, SPEC: gl.constexpr):
    latent, rope = common.key_rows(call, pages, in_page, SPEC)
    for chunk in gl.static_range(len(keys.latent)):
        copy_rows(keys.latent[chunk].index(slot), latent + 2 * chunk * keys.latent[0].shape[2], live, SPEC)
    if SPEC.format == "fp8_block":
        copy_rows(keys.scales[0].index(slot), latent + SPEC.latent, live, SPEC)
    if SPEC.rope > 0:
        copy_rows(keys.rope[0].index(slot), rope, live, SPEC)
    hopper.producer_commit_copies(keys.pipeline, slot)


@gluon.jit
def _copy_by_tma(descriptors, keys, slot, row, SPEC: gl.constexpr):
    full = keys.pipeline.full.index(slot)
    mbarrier.expect(full, SPEC.block_n * SPEC.row_bytes)
    for chunk in gl.static_range(len(keys.latent)):
        tma_load(descriptors.latent, [row, chunk * keys.latent[0].shape[2]], full, keys.latent[chunk].index(slot))
    if descriptors.scales is not None:
        tma_load(descriptors.scales, [row, 0], full, keys.scales[0].index(slot))
    if descriptors.rope is not None:
        tma_load(descriptors.rope, [row, 0], full, keys.rope[0].index(slot))
    mbarrier.arrive(full, count=32 * gl.num_warps() - 1)  # for the other threads, which have no copies of their own


@gluon.jit
def _fits_tma(call, segment, first_key, SPEC: gl.constexpr):
    """Whether the tile at `first_key` is whole and within one page, so that TMA can fetch it."""
    whole = first_key + SPEC.block_n <= segment.end
    if call.tensors.table is not None:
        whole &= first_key.to(gl.uint32) % SPEC.page_size <= SPEC.page_size - SPEC.block_n
    return whole


@gluon.jit
def tma_steps(call, segment, SPEC: gl.constexpr):
    """How many of the first tiles are sure to come by TMA. The tensor cores need a fence before any other."""
    steps = gl.to_tensor(0)
    if call.descriptors.latent is not None and (call.tensors.table is None or SPEC.page_size % SPEC.block_n == 0):
        steps = split_kv.quotient(segment.end - segment.begin, SPEC.block_n)
        if call.tensors.table is not None:
            steps = gl.where(segment.begin % SPEC.block_n == 0, steps, 0)
    return steps


@gluon.jit
def _threads():
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _prefetch_queries(call, segment, SPEC: gl.constexpr):
    BYTES: gl.constexpr = (SPEC.latent + SPEC.rope) * call.tensors.q.dtype.element_ty.primitive_bitwidth // 8
    rows = _threads() % 32 * gl.num_warps() + _threads() // 32  # a warp makes one request at a time
    real = rows < gl.minimum(split_kv.row_count(call, segment), SPEC.block_m)
    hopper.prefetch(common.query_rows(call, segment, rows), BYTES, real)


@gluon.jit
def _prefetch_tiles(call, segment, first_step, COUNT: gl.constexpr, SPEC: gl.constexpr):
    """Brings up to one tile for each warp into L2, if its rows are contiguous."""
    if call.descriptors.latent is not None and call.strides.data_token <= SPEC.row_bytes:
        steps = first_step + _threads() // 32
        first_keys = segment.begin + steps * SPEC.block_n
        wanted = (_threads() % 32 == 0) & (steps < gl.minimum(first_step + COUNT, segment.steps))
        wanted &= _fits_tma(call, segment, first_keys, SPEC)
        pages, in_page = common.key_pages(call, segment, first_keys, SPEC)
        hopper.prefetch(common.key_rows(call, pages, in_page, SPEC)[0], SPEC.block_n * call.strides.data_token, wanted)
        if SPEC.format == "mxfp4" and COUNT > 1:
            scale_bytes = (SPEC.block_n - 1) * call.strides.scale_token
            scales = common.scale_rows(call, pages, in_page)
            hopper.prefetch(scales, scale_bytes, wanted & (call.strides.scale_token <= 32))


@gluon.jit
def _find_start(call, start, SPEC: gl.constexpr):
    """Runs the tile scheduler, and hands its cursor to the other roles.

    With PDL the previous kernel may still change the lengths. So the first answer is used only to prefetch, and it is
    kept if the lengths are the same once that kernel has ended.
    """
    cursor, waited, settled = split_kv.Cursor(0, 0, 0, 0), False, False
    while not settled:
        cursor, _split_size, costs = split_kv.locate(call, scan_lanes(), SPEC)
        settled = waited
        if not waited:
            segment = split_kv.advance(call, cursor, SPEC)[0]
            page = common.key_pages(call, segment, segment.begin, SPEC)[0]
            if split_kv.has_work(cursor):
                _prefetch_queries(call, segment, SPEC)  # keeps HBM busy until the first real copies are under way
                _prefetch_tiles(call, segment, 0, 1 if SPEC.stages == 2 and SPEC.format == "native" else 2, SPEC)
            pdl_wait(SPEC.pdl)
            pdl_launch_dependents(SPEC.pdl)
            # The page is read again only to have it on its way into L1 together with the lengths.
            same_page = common.key_pages(call, segment, segment.begin, SPEC)[0] == page
            settled, waited = split_kv.still_holds(call, scan_lanes(), costs, SPEC) & same_page, True

    index = _field_index()
    fields = gl.zeros_like(index)
    for field in gl.static_range(4):
        fields = gl.where(index == field, cursor[field], fields)
    start.cursor.store(fields)
    producer_commit(start.pipeline, 0)
    return cursor


@gluon.jit
def await_start(start, SPEC: gl.constexpr):
    pdl_wait(SPEC.pdl)
    consumer_wait(start.pipeline, 0)
    index = _field_index()
    fields, values = start.cursor.load(index.type.layout), ()
    for field in gl.static_range(4):
        values += (gl.sum(gl.where(index == field, fields, 0), 0),)
    return split_kv.Cursor(values[0], values[1], values[2], values[3])


@gluon.jit
def producer_role(call, start, keys, SPEC: gl.constexpr):
    LANES: gl.constexpr = 4 if SPEC.format == "mxfp4" else 8
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    cursor, turn = _find_start(call, start, SPEC), 0
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        if turn > 0:
            _prefetch_queries(call, segment, SPEC)
        for step in range(segment.steps):
            first_key = segment.begin + step * SPEC.block_n
            tokens = first_key + gl.arange(0, SPEC.block_n, gl.SliceLayout(1, layout))
            live, pipeline_turn = tokens < segment.end, hopper.opaque(turn) if SPEC.format == "mxfp4" else turn
            if call.descriptors.latent is not None and _fits_tma(call, segment, first_key, SPEC):
                page, row = common.key_pages(call, segment, first_key, SPEC)
                slot = hopper.producer_acquire(keys.pipeline, pipeline_turn)
                _copy_by_tma(call.descriptors, keys, slot, (page * call.sizes.page_rows + row).to(gl.int32), SPEC)
            else:
                pages, in_page = common.key_pages(call, segment, tokens, SPEC)
                slot = hopper.producer_acquire(keys.pipeline, pipeline_turn)
                _copy_by_cp_async(call, keys, slot, pages, in_page, live, SPEC)

            if SPEC.stages == 2 and SPEC.format == "mxfp4":
                _prefetch_tiles(call, segment, step + 2, 1, SPEC)
            if SPEC.stages == 2 and SPEC.format == "native" and turn < 2:  # or HBM idles until a slot is free
                _prefetch_tiles(call, segment, step + 1, 1, SPEC)
            turn += 1
