"""The gradient of the bias, summed over a run of rows in registers.

Tile: 128 queries by 128 keys stay, with their gradient in registers, and rows stream past one at a time.
Warp roles: two consumer warpgroups own 64 queries each, and take the keys in two halves. One producer warp feeds them.
Shared memory: up to 165 KiB, for slots of Q, dO and the statistics, and as many of K and V. The second half's bias
    is parked there too, since the registers hold only the first's.
Barriers: a pipeline for each of the two, with a turn for each row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from fusewright.device.hopper import consumer_release, consumer_wait, plain_layout, wgmma_layout
from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import packing, tiles
from fusewright.pairformer.attention.hopper import pipeline
from fusewright.pairformer.attention.hopper.pipeline import CONSUMERS, TILE, Source, start_product
from fusewright.pairformer.attention.tiles import Sizes, ceil_div

HALVES = gl.constexpr(2)  # tiles of keys


@gluon.constexpr_function
def _flat_layout(dtype):
    return gl.BlockedLayout([128 // dtype.primitive_bitwidth], [32], [4], [0])


@gluon.jit
def _locate(sizes, blocks, splits):
    """The program's place, and its first tile of keys."""
    across = ceil_div(sizes.keys, HALVES * TILE)
    return tiles.locate(gl.program_id(0) // across, sizes, splits, blocks), gl.program_id(0) % across * HALVES


@gluon.jit
def _producer(query_source, key_source, by_query, by_key, sizes, blocks, splits):
    place, step = _locate(sizes, blocks, splits)
    first_row, end = tiles.split_rows(place, sizes, splits)
    for turn in range(end - first_row):
        row = first_row + turn
        pipeline.send(query_source, by_query, turn, place, sizes, row, place.block * CONSUMERS * TILE, CONSUMERS, 1)
        pipeline.send(key_source, by_key, turn, place, sizes, row, step * TILE, HALVES, 1)


@gluon.jit
def _words(mask, place, sizes, row, step):
    row, last = gl.minimum(row, sizes.rows - 1), sizes.keys - 1
    first = packing.word_of(mask, place, sizes, row, step * TILE)
    return first, packing.word_of(mask, place, sizes, row, gl.minimum(step * TILE + TILE, last))


@gluon.jit
def _step(by_query, by_key, turn, words, biases, sums, scale, PART: gl.constexpr, SPEC: gl.constexpr):
    """One row. There are no `words` where the mask hides nothing."""
    slot = consumer_wait(by_query.pipeline, turn)
    consumer_wait(by_key.pipeline, turn)
    own, new_sums = slot * CONSUMERS + PART, ()
    for half in gl.static_range(HALVES):
        pending = start_product(by_query, own, by_key, slot * HALVES + half, 0)
        pending_dp = start_product(by_query, own, by_key, slot * HALVES + half, 1)
        lse_log2, delta = pipeline.vector(by_query, 0, own, 1), pipeline.vector(by_query, 1, own, 1)
        bias = pipeline.as_bias(biases[1].load(_flat_layout(biases[1].dtype))) if half else biases[0]
        scores = warpgroup_mma_wait(1, deps=[pending]) * (scale * LOG2_E) + bias
        if len(words) > 0:
            scores = pipeline.hide(scores, words[half], float("-inf"))
        p = gl.exp2(scores - lse_log2)
        pipeline.delay_wait(by_key, turn, SPEC)
        new_sums += (sums[half] + p * (warpgroup_mma_wait(0, deps=[pending_dp]) - delta),)
    consumer_release(by_query.pipeline, slot)
    consumer_release(by_key.pipeline, slot)
    return new_sums


@gluon.jit
def _consumer(
    by_query, by_key, parked, bias, mask, d_bias, sizes, blocks, splits, scale, PART: gl.constexpr, SPEC: gl.constexpr
):
    place, step = _locate(sizes, blocks, splits)
    block, steps = place.block * CONSUMERS + PART, ceil_div(sizes.keys, TILE)
    number = packing.tile_number(place, sizes, blocks * CONSUMERS, block, steps, step)
    first_half = bias + number * (TILE * TILE) + gl.arange(0, TILE * TILE, _flat_layout(parked.dtype))
    parked = parked.index(PART)
    parked.store(gl.load(first_half + TILE * TILE, step + 1 < steps, float("-inf")))
    biases, sums = (pipeline.as_bias(gl.load(first_half)), parked), (pipeline.zeros(TILE), pipeline.zeros(TILE))

    first_row, end = tiles.split_rows(place, sizes, splits)
    if mask is None:
        for turn in range(end - first_row):
            sums = _step(by_query, by_key, turn, (), biases, sums, scale, PART, SPEC)
    else:
        words = _words(mask, place, sizes, first_row, step)
        for turn in range(end - first_row):
            following = _words(mask, place, sizes, first_row + turn + 1, step)
            if words[0] & words[1] == -1:
                sums = _step(by_query, by_key, turn, (), biases, sums, scale, PART, SPEC)
            else:
                sums = _step(by_query, by_key, turn, words, biases, sums, scale, PART, SPEC)
            words = following

    queries = block * TILE + gl.arange(0, TILE, gl.SliceLayout(1, wgmma_layout(TILE)))
    for half in gl.static_range(HALVES):
        keys = (step + half) * TILE + gl.arange(0, TILE, gl.SliceLayout(0, wgmma_layout(TILE)))
        tiles.store_bias_gradient(d_bias, place, sizes, splits, queries, keys, sums[half])


@gluon.jit(do_not_specialize=[*Sizes._fields, "blocks", "splits"])
def triangle_attention_hopper_d_bias(
    q, k, v, d_out, lse_log2, delta, bias, mask, d_bias, rows, heads, queries, keys, section, blocks, splits, scale,
    SPEC: gl.constexpr,
):  # fmt: skip
    query_source, key_source = Source((q, d_out), (lse_log2, delta)), Source((k, v), ())
    by_query = pipeline.make_stream(query_source, SPEC.stages, CONSUMERS)
    by_key = pipeline.make_stream(key_source, SPEC.stages, HALVES)
    parked = gl.allocate_shared_memory(bias.dtype.element_ty, [CONSUMERS, TILE * TILE], plain_layout(1))
    sizes = Sizes(rows, heads, queries, keys, section)
    gl.warp_specialize(
        [
            (_consumer, (by_query, by_key, parked, bias, mask, d_bias, sizes, blocks, splits, scale, 0, SPEC)),
            (_consumer, (by_query, by_key, parked, bias, mask, d_bias, sizes, blocks, splits, scale, 1, SPEC)),
            (_producer, (query_source, key_source, by_query, by_key, sizes, blocks, splits)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[pipeline.CONSUMER_REGISTERS, pipeline.PRODUCER_REGISTERS],
    )
