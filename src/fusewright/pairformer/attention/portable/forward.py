"""The forward: an online softmax. A block of queries stays for a few rows, which share each tile of the bias."""

import triton
import triton.language as tl

from fusewright.device import softmax
from fusewright.pairformer.attention import packing, tiles
from fusewright.pairformer.attention.tiles import Sizes, ceil_div

MAX_UNSHIFTED_LSE = tl.constexpr(55.0)  # so a sum of unshifted weights is within 2^±80, which leaves 2^±46 for v


@triton.jit
def _attend(q, k, v, bias, mask, out, lse, place, sizes, blocks, scale_log2, wanted, SPEC: tl.constexpr):
    """Stores the queries that are `wanted`."""
    first_query, steps = place.block * SPEC.kept, ceil_div(sizes.keys, SPEC.streamed)
    hidden, kept, states = packing.hidden_scores(mask, place, sizes, SPEC.rows), (), ()
    for index in tl.static_range(SPEC.rows):
        row = tiles.row_of(place, sizes, index, SPEC.rows)
        kept += (tiles.load(q, place, row, first_query, sizes.queries, SPEC.kept, SPEC),)
        zeros = tl.zeros([SPEC.kept], tl.float32)
        states += (tl.zeros([SPEC.kept, SPEC.width], tl.float32), zeros + softmax.LOWEST, zeros)

    clear = packing.clear_steps(mask, place, sizes, SPEC.rows, SPEC.streamed)
    for masked in tl.static_range(1 if mask is None else 2):
        for step in tl.range(clear if masked else 0, steps if masked else clear, num_stages=SPEC.loop_stages):
            first, updated = step * SPEC.streamed, ()
            shared = packing.bias_tile(bias, place, sizes, blocks, steps, step, SPEC.kept, SPEC.streamed)
            for index in tl.static_range(SPEC.rows):
                row = tiles.row_of(place, sizes, index, SPEC.rows)
                k_tile = tiles.load(k, place, row, first, sizes.keys, SPEC.streamed, SPEC)
                v_tile = tiles.load(v, place, row, first, sizes.keys, SPEC.streamed, SPEC)
                scores = tl.dot(kept[index], tl.trans(k_tile), input_precision=SPEC.precision) * scale_log2 + shared
                if masked:
                    word = packing.word_of(mask, place, sizes, row, first)
                    scores = packing.hide(scores, word, first, tl.arange(0, SPEC.streamed), hidden[index])
                top, decay, weights = softmax.step(scores, states[3 * index + 1])
                total = states[3 * index] * decay[:, None]
                total = tl.dot(weights.to(v_tile.dtype), v_tile, total, input_precision=SPEC.precision)
                updated += (total, top, states[3 * index + 2] * decay + tl.sum(weights, 1))
            states = updated

    for index in tl.static_range(SPEC.rows):
        row, row_sum = place.group * SPEC.rows + index, states[3 * index + 2]
        inside = wanted & (row < sizes.rows)
        tiles.store(out, place, row, first_query, inside, states[3 * index] * tl.expand_dims(1 / row_sum, 1), SPEC)
        tl.debug_barrier()  # `wanted` may come from the LSE, which each warp must read before any overwrites it
        places = tiles.line(place, sizes, row) * sizes.queries + first_query + tl.arange(0, SPEC.kept)
        tl.store(lse + places, (states[3 * index + 1] + tl.log2(row_sum)) * softmax.LN_2, inside)


@triton.jit(do_not_specialize=[*Sizes._fields, "blocks"])
def triangle_attention_forward(
    q, k, v, bias, mask, out, lse, rows, heads, queries, keys, section, blocks, scale_log2, SPEC: tl.constexpr
):
    sizes = Sizes(rows, heads, queries, keys, section)
    place = tiles.locate(tl.program_id(0), sizes, ceil_div(rows, SPEC.rows), blocks)
    inside = place.block * SPEC.kept + tl.arange(0, SPEC.kept) < queries
    _attend(q, k, v, bias, mask, out, lse, place, sizes, blocks, scale_log2, inside, SPEC)


@triton.jit
def is_out_of_range(lse):
    """Whether a softmax that subtracted no maximum may have overflowed or underflowed. It is true for NaN."""
    return ~(tl.abs(lse) <= MAX_UNSHIFTED_LSE)


@triton.jit(do_not_specialize=[*Sizes._fields, "blocks", "count"])
def triangle_attention_redo(
    q, k, v, bias, mask, out, lse, flag, rows, heads, queries, keys, section, blocks, count, scale_log2,
    SPEC: tl.constexpr,
):  # fmt: skip
    """After a kernel that subtracts no maximum, and sets `flag` if that failed: computes those queries again."""
    tl.static_assert(SPEC.rows == 1)
    sizes = Sizes(rows, heads, queries, keys, section)
    if tl.load(flag) != 0:
        for number in range(tl.program_id(0), count, tl.num_programs(0)):
            place = tiles.locate(tl.cast(number, tl.int32), sizes, rows, blocks)
            own = place.block * SPEC.kept + tl.arange(0, SPEC.kept)
            failed = is_out_of_range(
                tl.load(lse + tiles.line(place, sizes, place.group) * queries + own, own < queries, 0)
            )
            if tl.max(failed.to(tl.int32)) > 0:
                _attend(q, k, v, bias, mask, out, lse, place, sizes, blocks, scale_log2, failed, SPEC)
