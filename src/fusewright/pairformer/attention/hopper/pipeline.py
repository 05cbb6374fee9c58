"""What the Hopper kernels share: shared memory, the producer that fills it by TMA, and the consumers' small steps.

Each kernel has two consumer warpgroups and one producer warp. All tiles have 64 tokens. A stream is a pipeline whose
slots each hold tiles of one or two matrices for a few rows, and perhaps their queries' statistics. The producer
waits until both consumers have released a slot, and they wait until TMA has filled it. They never wait for each other.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from fusewright.device.hopper import (
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    store_layout,
    wgmma_layout,
)
from fusewright.device.versions import tma_load
from fusewright.pairformer.attention import packing, statistics, tiles
from fusewright.pairformer.attention.tiles import ceil_div

TILE = gl.constexpr(64)
CONSUMERS = gl.constexpr(2)
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(240), gl.constexpr(24)


class Source(NamedTuple):
    """Tuples of TMA descriptors."""

    matrices: Any
    vectors: Any


class Stream(NamedTuple):
    """Tuples of buffers, each of [slots × tiles × rows] pieces."""

    matrices: Any
    vectors: Any
    pipeline: Any


class Buffers(NamedTuple):
    kept: Any  # a turn for each of a program's blocks, with a tile for each consumer
    streamed: Any  # a turn for each step, with one tile
    bias: Any  # [slots × consumers] packed tiles, and a turn for each step
    bias_pipeline: Any


class Work(NamedTuple):
    """Programs are persistent, and take the blocks in turn."""

    sizes: Any
    blocks: Any  # of 128 kept tokens, in each head
    count: Any  # of all heads' and rows' blocks
    steps: Any
    scale: Any


@gluon.jit
def make_stream(source, SLOTS: gl.constexpr, PIECES: gl.constexpr):
    matrices, vectors = (), ()
    for at in gl.static_range(len(source.matrices)):
        matrix = source.matrices[at]
        matrices += (
            gl.allocate_shared_memory(
                matrix.dtype, [SLOTS * PIECES, 1, 1, 1, TILE, matrix.block_shape[4]], matrix.layout
            ),
        )
    for at in gl.static_range(len(source.vectors)):
        vectors += (gl.allocate_shared_memory(gl.float32, [SLOTS * PIECES, TILE], source.vectors[at].layout),)
    return Stream(matrices, vectors, make_pipeline(SLOTS, 1, CONSUMERS))


@gluon.jit
def send(source, stream, turn, place, sizes, first_row, first, TILES: gl.constexpr, ROWS: gl.constexpr):
    """The tiles from token `first` on. The last row stands in for those past the end."""
    BYTES: gl.constexpr = len(source.matrices) * source.matrices[0].block_type.nbytes + len(source.vectors) * 4 * TILE
    slot = producer_acquire(stream.pipeline, turn)
    full = stream.pipeline.full.index(slot)
    mbarrier.expect(full, TILES * ROWS * BYTES)
    for piece in range(TILES * ROWS):
        row, token = gl.minimum(first_row + piece % ROWS, sizes.rows - 1), first + piece // ROWS * TILE
        for at in gl.static_range(len(source.matrices)):
            target = stream.matrices[at].index(slot * (TILES * ROWS) + piece)
            tma_load(source.matrices[at], [place.batch, row, place.head, token, 0], full, target)
        for at in gl.static_range(len(source.vectors)):
            start = statistics.start(place, sizes, row).to(gl.int32) + token
            tma_load(source.vectors[at], [start], full, stream.vectors[at].index(slot * (TILES * ROWS) + piece))


@gluon.jit
def allocate(kept, streamed, bias, SPEC: gl.constexpr):
    shape: gl.constexpr = [SPEC.bias_stages * CONSUMERS, bias.block_shape[0], bias.block_shape[1]]
    return Buffers(
        make_stream(kept, SPEC.kept_stages, CONSUMERS * SPEC.rows),
        make_stream(streamed, SPEC.stages, SPEC.rows),
        gl.allocate_shared_memory(bias.dtype, shape, bias.layout),
        make_pipeline(SPEC.bias_stages, 1, CONSUMERS),
    )


@gluon.jit
def locate(work, number, SPEC: gl.constexpr):
    return tiles.locate(gl.to_tensor(number), work.sizes, ceil_div(work.sizes.rows, SPEC.rows), work.blocks)


@gluon.jit
def producer(kept, streamed, bias, buffers, work, SPEC: gl.constexpr):
    round, turn = 0, 0
    for number in range(gl.program_id(0), work.count, gl.num_programs(0)):
        place = locate(work, number, SPEC)
        first_row, block = place.group * SPEC.rows, place.block * CONSUMERS
        send(kept, buffers.kept, round, place, work.sizes, first_row, block * TILE, CONSUMERS, SPEC.rows)
        first_tile = packing.tile_number(place, work.sizes, work.blocks * CONSUMERS, block, work.steps, 0).to(gl.int32)
        for step in range(work.steps):
            send(streamed, buffers.streamed, turn, place, work.sizes, first_row, step * TILE, 1, SPEC.rows)
            slot = producer_acquire(buffers.bias_pipeline, turn)
            full = buffers.bias_pipeline.full.index(slot)
            mbarrier.expect(full, CONSUMERS * bias.block_type.nbytes)
            for part in gl.static_range(CONSUMERS):
                line = (first_tile + part * work.steps + step) * bias.block_shape[0]
                tma_load(bias, [line, 0], full, buffers.bias.index(slot * CONSUMERS + part))
            turn += 1
        round += 1


@gluon.jit
def as_bias(flat):
    return gl.convert_layout(packing.unpack_bias(flat, TILE, TILE), wgmma_layout(TILE), assert_trivial=True)


@gluon.jit
def take_bias(buffers, turn, PART: gl.constexpr):
    slot = consumer_wait(buffers.bias_pipeline, turn)
    layout: gl.constexpr = gl.BlockedLayout([1, buffers.bias.shape[2] // 8], [4, 8], [4, 1], [1, 0])
    flat = buffers.bias.index(slot * CONSUMERS + PART).load(layout)
    fence_async_shared()  # TMA overwrites the slot, and must not overtake these ordinary loads
    consumer_release(buffers.bias_pipeline, slot)
    return as_bias(flat)


@gluon.jit
def matrix(stream, AT: gl.constexpr, piece):
    return stream.matrices[AT].index(piece).reshape([TILE, stream.matrices[AT].shape[5]])


@gluon.jit
def vector(stream, AT: gl.constexpr, piece, AXIS: gl.constexpr):
    """It is broadcast along that axis of the scores."""
    return gl.expand_dims(stream.vectors[AT].index(piece).load(gl.SliceLayout(AXIS, wgmma_layout(TILE))), AXIS)


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([TILE, COLUMNS], gl.float32, wgmma_layout(COLUMNS))


@gluon.jit
def start_product(left, left_piece, right, right_piece, AT: gl.constexpr):
    """Of a matrix of one stream, and the transposed one of another."""
    transposed = matrix(right, AT, right_piece).permute((1, 0))
    return warpgroup_mma(matrix(left, AT, left_piece), transposed, zeros(TILE), use_acc=False, is_async=True)


@gluon.jit
def delay_wait(stream, turn, SPEC: gl.constexpr):
    """ptxas moves a wait for a WGMMA above the exponentials, unless a branch lies between. Waiting again is one."""
    if SPEC.late:
        consumer_wait(stream.pipeline, turn)


@gluon.jit
def as_operand(weights, total):
    return gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)


@gluon.jit
def words_of(mask, place, sizes, step, ROWS: gl.constexpr):
    words = ()
    if mask is not None:
        for index in gl.static_range(ROWS):
            words += (packing.word_of(mask, place, sizes, tiles.row_of(place, sizes, index, ROWS), step * TILE),)
    return words


@gluon.jit
def hide(scores, word, hidden):
    return packing.hide(scores, word, 0, gl.arange(0, TILE, gl.SliceLayout(0, wgmma_layout(TILE))), hidden)


@gluon.jit
def store(tensor, place, sizes, row, first, length, tile, SPEC: gl.constexpr):
    layout: gl.constexpr = store_layout(SPEC.width)
    tokens, columns = gl.arange(0, TILE, gl.SliceLayout(1, layout)), gl.arange(0, SPEC.width, gl.SliceLayout(0, layout))
    inside = ((first + tokens < length) & (row < sizes.rows))[:, None] & (columns < SPEC.dim)[None, :]
    result = gl.convert_layout(tile.to(tensor.start.dtype.element_ty), layout)
    gl.store(tiles.pointers(tensor, place, row, first, tokens, columns), result, inside)
