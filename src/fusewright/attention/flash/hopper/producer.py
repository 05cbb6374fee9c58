"""Shared memory, and the producer warpgroup that fills it by TMA. Every Hopper kernel has one, and two consumers.

The kernels are persistent: a program stays on its SM and takes blocks from a counter until none is left. So uneven
masks balance themselves, and a block's first tiles arrive while the last block is being stored. Only the producer reads
the mask: for a partial tile, it leaves one bit for each pair beside that step's first matrix.

There are three pipelines. The producer waits until both consumers have released a slot, and the consumers wait until
TMA has filled it. All three roles count the same turns.

    kept     a turn for each block   the block's `Work`, and the matrices that stay for all its steps
    first    a turn for each step    K; or Q and the LSE
    second   a turn for each step    V or dS; or dO and delta

A matrix is a tuple of buffers, one for each part of its columns.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusewright.attention.flash import common
from fusewright.attention.flash.common import TILE, WORD, tile_count
from fusewright.device.hopper import make_pipeline, plain_layout, producer_acquire, producer_commit
from fusewright.device.versions import barrier, tma_load

FIELDS = gl.constexpr(8)
DONE = gl.constexpr(-1)  # in place of a block's number of steps: the program has no more blocks


class Work(NamedTuple):
    block: Any
    partial: Any
    steps: Any


class Kept(NamedTuple):
    """Q, and dO in the backward; or K and V; or nothing but the headers."""

    first: Any
    second: Any
    headers: Any  # a `Work`
    pipeline: Any


class Stream(NamedTuple):
    tiles: Any
    vectors: Any  # the LSE comes with Q, and delta with dO: ptxas would delay a gl.load until its use
    pipeline: Any


class Buffers(NamedTuple):
    kept: Any
    first: Any  # K, or Q
    second: Any  # V, dS or dO
    words: Any  # in the first stream's slot, for a partial tile: [words of rows, keys], as in `common.visible_words`
    places: Any  # in the same slot, where the step's dQ or dS goes: a `common.padded_row` or a `ds_row`


@gluon.jit
def _buffer(source, SLOTS: gl.constexpr):
    shape: gl.constexpr = [SLOTS, 1, 1, source.block_shape[2], source.block_shape[3]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def _matrix(descs, SLOTS: gl.constexpr):
    parts = ()
    for part in gl.static_range(len(descs)):
        parts += (_buffer(descs[part], SLOTS),)
    return parts


@gluon.jit
def _stream(descs, vector_desc, SLOTS: gl.constexpr):
    vectors = ()
    if vector_desc is not None:
        vectors = (gl.allocate_shared_memory(gl.float32, [SLOTS, vector_desc.block_shape[0]], vector_desc.layout),)
    return Stream(_matrix(descs, SLOTS), vectors, make_pipeline(SLOTS, 1, 2))


@gluon.jit
def allocate(call, SPEC: gl.constexpr):
    descs, first, second, words, places = call.descs, (), (), (), ()
    if SPEC.keeps_keys:
        first, second = _matrix(descs.k, SPEC.kept_stages), _matrix(descs.v, SPEC.kept_stages)
        streams = _stream(descs.q, descs.lse_log2, SPEC.stages), _stream(descs.d_out, descs.delta, SPEC.second_stages)
    elif SPEC.kernel == "dq_gemm":
        streams = _stream(descs.k, None, SPEC.stages), _stream((descs.d_scores,), None, SPEC.second_stages)
    else:
        first = _matrix(descs.q, SPEC.kept_stages)
        if SPEC.kernel == "dq":
            second = _matrix(descs.d_out, SPEC.kept_stages)
        streams = _stream(descs.k, None, SPEC.stages), _stream(descs.v, None, SPEC.second_stages)
    if SPEC.kernel != "dq_gemm":
        words = gl.allocate_shared_memory(gl.int32, [SPEC.stages, SPEC.block_m // WORD, SPEC.block_n], plain_layout(2))
    if SPEC.kernel == "fused" or SPEC.stores:
        places = gl.allocate_shared_memory(gl.int32, [SPEC.stages, 4], plain_layout(1))
    headers = gl.allocate_shared_memory(gl.int32, [SPEC.kept_stages, FIELDS], plain_layout(1))
    kept = Kept(first, second, headers, make_pipeline(SPEC.kept_stages, 1, 2))
    return Buffers(kept, streams[0], streams[1], words, places)


@gluon.jit
def _field_numbers(COUNT: gl.constexpr):
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT], [32], [4], [0]))  # every thread holds them all


@gluon.jit
def write_fields(buffer, scalars):
    numbers = _field_numbers(buffer.shape[0])
    fields = gl.zeros_like(numbers)
    for field in gl.static_range(len(scalars)):
        fields = gl.where(numbers == field, scalars[field], fields)
    buffer.store(fields)


@gluon.jit
def read_fields(buffer, COUNT: gl.constexpr):
    numbers = _field_numbers(buffer.shape[0])
    fields, scalars = buffer.load(numbers.type.layout), ()
    for field in gl.static_range(COUNT):
        scalars += (gl.sum(gl.where(numbers == field, fields, 0), 0),)
    return scalars


@gluon.jit
def ds_row(call, batch, head, first_row, first_key, SPEC: gl.constexpr):
    """The workspace is a matrix of 64 columns, made of pieces of dS of [64 keys, 64 queries].

    The two pieces of a block of 128 queries are neighbours. Only tiles that the mask leaves are written or read.
    """
    first_head = call.sizes.first_head * (call.sizes.group if SPEC.keeps_keys else 1)
    block = (batch * call.sizes.heads + head - first_head) * tile_count(call.sizes.queries) + first_row // TILE
    return 2 * (block * tile_count(call.sizes.keys) * TILE + first_key) + first_row % TILE


@gluon.jit
def _expect(pipeline, slot, BYTES: gl.constexpr):
    """This is the pipeline's one arrival, so it also publishes whatever the role's threads have stored in the slot."""
    barrier()
    mbarrier.expect(pipeline.full.index(slot), BYTES)


@gluon.jit
def _copy(descs, matrix, pipeline, slot, batch, head, row):
    for part in gl.static_range(len(matrix)):
        column = part * descs[0].block_shape[3]
        tma_load(descs[part], [batch, head, row, column], pipeline.full.index(slot), matrix[part].index(slot))


@gluon.jit
def send_kept(call, kept, round, block, partial, steps, SPEC: gl.constexpr):
    ROWS: gl.constexpr = SPEC.block_n if SPEC.keeps_keys else SPEC.block_m
    slot = producer_acquire(kept.pipeline, round)
    write_fields(kept.headers.index(slot), (block.batch, block.head, block.first, partial, steps))
    if len(kept.first) == 0:
        producer_commit(kept.pipeline, slot)
    else:
        _expect(kept.pipeline, slot, 2 * ROWS * (SPEC.width + len(kept.second) * SPEC.value_width))
    first_descs = call.descs.k if SPEC.keeps_keys else call.descs.q
    second_descs = call.descs.v if SPEC.keeps_keys else call.descs.d_out
    _copy(first_descs, kept.first, kept.pipeline, slot, block.batch, block.head, block.first)
    _copy(second_descs, kept.second, kept.pipeline, slot, block.batch, block.head, block.first)


@gluon.jit
def _send_done(kept, round):
    slot = producer_acquire(kept.pipeline, round)
    write_fields(kept.headers.index(slot), (0, 0, 0, 0, DONE))
    producer_commit(kept.pipeline, slot)


@gluon.jit
def _take_number(call):
    """A launch with a program for each block leaves the counter alone, so the host need not clear it."""
    number = gl.num_programs(0)
    if number < common.block_count(call):
        number += gl.atomic_add(call.tensors.counter, 1, sem="relaxed")
    return number


@gluon.jit
def mask_words(call, mask, first_row, first_key, SPEC: gl.constexpr):
    """A thread has one key."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [128 // SPEC.block_n, SPEC.block_n // 32], [1, 0])
    keys = first_key + gl.arange(0, SPEC.block_n, gl.SliceLayout(0, layout))
    first_rows = first_row + common.WORD * gl.arange(0, SPEC.block_m // common.WORD, gl.SliceLayout(1, layout))
    return common.visible_words(common.hidden_ranges(call, mask, keys[None, :]), first_rows[:, None])


@gluon.jit
def write_words(call, buffers, turn, mask, first_row, first_key, SPEC: gl.constexpr):
    """The mask is read before the slot is free, which hides that latency."""
    words = mask_words(call, mask, first_row, first_key, SPEC)
    buffers.words.index(producer_acquire(buffers.first.pipeline, turn)).store(words)


@gluon.jit
def send_keys(descs, stream, turn, batch, head, first_key, BYTES: gl.constexpr):
    slot = producer_acquire(stream.pipeline, turn)
    _expect(stream.pipeline, slot, BYTES)
    _copy(descs, stream.tiles, stream.pipeline, slot, batch, head, first_key)


@gluon.jit
def kv_producer(call, buffers, SPEC: gl.constexpr):
    """For the kernels that keep queries. The forward uses V a step after K, and is sent it a step later."""
    K_BYTES: gl.constexpr = 2 * SPEC.block_n * SPEC.width
    V_BYTES: gl.constexpr = 2 * SPEC.block_n * SPEC.value_width
    number, round, turn = gl.program_id(0), 0, 0
    while number < common.block_count(call):
        block = common.locate_block(call, number, SPEC)
        mask, head = common.mask_number(call, block.batch, block.head), block.head // call.sizes.group
        loop = common.mainloop(call, block, mask, SPEC)
        send_kept(call, buffers.kept, round, block, loop.partial, loop.steps, SPEC)
        previous = 0
        for step in range(loop.steps):
            first_key = common.step_start(call, loop, step, SPEC)
            if SPEC.kernel != "dq_gemm":
                if step < loop.partial:
                    write_words(call, buffers, turn, mask, block.first, first_key, SPEC)
            send_keys(call.descs.k, buffers.first, turn, block.batch, head, first_key, K_BYTES)
            if SPEC.kernel == "dq_gemm":
                row = ds_row(call, block.batch, block.head, block.first, first_key, SPEC)
                send_keys((call.descs.d_scores,), buffers.second, turn, 0, 0, row, 2 * SPEC.block_n * SPEC.block_m)
            elif SPEC.kernel == "dq":
                send_keys(call.descs.v, buffers.second, turn, block.batch, head, first_key, V_BYTES)
            elif step > 0:
                send_keys(call.descs.v, buffers.second, turn - 1, block.batch, head, previous, V_BYTES)
            previous, turn = first_key, turn + 1
        number, round = _take_number(call), round + 1
        if SPEC.kernel == "forward":
            if loop.steps > 0:
                send_keys(call.descs.v, buffers.second, turn - 1, block.batch, head, previous, V_BYTES)
    _send_done(buffers.kept, round)


@gluon.jit
def _send_queries(descs, vector_desc, stream, slot, batch, head, first_row, place, BYTES: gl.constexpr):
    _expect(stream.pipeline, slot, BYTES + vector_desc.block_type.nbytes)
    _copy(descs, stream.tiles, stream.pipeline, slot, batch, head, first_row)
    tma_load(vector_desc, [place], stream.pipeline.full.index(slot), stream.vectors[0].index(slot))


@gluon.jit
def _send_step(call, buffers, turn, block, head, mask, first_row, PARTIAL: gl.constexpr, SPEC: gl.constexpr):
    """dO goes first, since the consumers release its slot first."""
    descs, place = call.descs, common.padded_row(call, block.batch, head, first_row).to(gl.int32)
    slot = producer_acquire(buffers.second.pipeline, turn)
    D_OUT_BYTES: gl.constexpr = 2 * SPEC.block_m * SPEC.value_width
    _send_queries(descs.d_out, descs.delta, buffers.second, slot, block.batch, head, first_row, place, D_OUT_BYTES)
    if PARTIAL:
        write_words(call, buffers, turn, mask, first_row, block.first, SPEC)
    slot = producer_acquire(buffers.first.pipeline, turn)
    if SPEC.kernel == "fused":
        write_fields(buffers.places.index(slot), (place,))
    if SPEC.stores:
        row = ds_row(call, block.batch, head, first_row, block.first, SPEC)
        write_fields(buffers.places.index(slot), (row,))
    Q_BYTES: gl.constexpr = 2 * SPEC.block_m * SPEC.width
    _send_queries(descs.q, descs.lse_log2, buffers.first, slot, block.batch, head, first_row, place, Q_BYTES)


@gluon.jit
def q_producer(call, buffers, SPEC: gl.constexpr):
    """For the kernels that keep keys. The partial tiles of all the heads of a group go before any full one."""
    number, round, turn = gl.program_id(0), 0, 0
    while number < common.block_count(call):
        block = common.locate_block(call, number, SPEC)
        first_head, partial, steps = block.head * call.sizes.group, 0, 0
        for head in range(first_head, first_head + call.sizes.group):
            loop = common.mainloop(call, block, common.mask_number(call, block.batch, head), SPEC)
            partial, steps = partial + loop.partial, steps + loop.steps
        send_kept(call, buffers.kept, round, block, partial, steps, SPEC)
        for full in gl.static_range(2):
            for head in range(first_head, first_head + call.sizes.group):
                mask = common.mask_number(call, block.batch, head)
                loop = common.mainloop(call, block, mask, SPEC)
                for step in range(loop.partial if full else 0, loop.steps if full else loop.partial):
                    first_row = common.step_start(call, loop, step, SPEC)
                    _send_step(call, buffers, turn, block, head, mask, first_row, full == 0, SPEC)
                    turn += 1
        number, round = _take_number(call), round + 1
    _send_done(buffers.kept, round)
