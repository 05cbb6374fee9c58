"""The backward, as three kernels that each compute the weights again. Every sum stays in one program's registers.

    dQ       queries stay for a few rows, and keys stream past
    dK, dV   keys stay for a few rows, and queries stream past. Its scores are transposed
    dBias    a tile of queries and keys stays, and rows stream past

So there are no atomics and no tensor of N³, and the gradients repeat bit for bit.
"""

import triton
import triton.language as tl

from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import packing, tiles
from fusewright.pairformer.attention.statistics import start
from fusewright.pairformer.attention.tiles import Sizes, ceil_div


@triton.jit
def _load_statistics(statistics, place, sizes, row, first, COUNT: tl.constexpr):
    places = start(place, sizes, row) + first + tl.arange(0, COUNT)
    return tl.load(statistics.lse_log2 + places), tl.load(statistics.delta + places)


@triton.jit
def _product_nt(left, right, SPEC: tl.constexpr):
    return tl.dot(left, tl.trans(right), input_precision=SPEC.precision)


@triton.jit
def _accumulate(total, weights, right, SPEC: tl.constexpr):
    return tl.dot(weights.to(right.dtype), right, total, input_precision=SPEC.precision)


@triton.jit(do_not_specialize=[*Sizes._fields, "blocks"])
def triangle_attention_dq(
    q, k, v, bias, mask, d_out, statistics, dq, rows, heads, queries, keys, section, blocks, scale, SPEC: tl.constexpr
):
    sizes = Sizes(rows, heads, queries, keys, section)
    place = tiles.locate(tl.program_id(0), sizes, ceil_div(rows, SPEC.rows), blocks)
    first_query, steps, kept, sums = place.block * SPEC.kept, ceil_div(keys, SPEC.streamed), (), ()
    for index in tl.static_range(SPEC.rows):
        row = tiles.row_of(place, sizes, index, SPEC.rows)
        lse_log2, delta = _load_statistics(statistics, place, sizes, row, first_query, SPEC.kept)
        kept += (tiles.load(q, place, row, first_query, queries, SPEC.kept, SPEC), lse_log2)
        kept += (tiles.load(d_out, place, row, first_query, queries, SPEC.kept, SPEC), delta)
        sums += (tl.zeros([SPEC.kept, SPEC.width], tl.float32),)

    clear = packing.clear_steps(mask, place, sizes, SPEC.rows, SPEC.streamed)
    for masked in tl.static_range(1 if mask is None else 2):
        for step in tl.range(clear if masked else 0, steps if masked else clear, num_stages=SPEC.loop_stages):
            first, updated = step * SPEC.streamed, ()
            shared = packing.bias_tile(bias, place, sizes, blocks, steps, step, SPEC.kept, SPEC.streamed)
            for index in tl.static_range(SPEC.rows):
                row = tiles.row_of(place, sizes, index, SPEC.rows)
                k_tile = tiles.load(k, place, row, first, keys, SPEC.streamed, SPEC)
                v_tile = tiles.load(v, place, row, first, keys, SPEC.streamed, SPEC)
                scores = _product_nt(kept[4 * index], k_tile, SPEC) * (scale * LOG2_E) + shared
                dp = _product_nt(kept[4 * index + 2], v_tile, SPEC)
                if masked:
                    word = packing.word_of(mask, place, sizes, row, first)
                    scores = packing.hide(scores, word, first, tl.arange(0, SPEC.streamed), float("-inf"))
                ds = tl.exp2(scores - kept[4 * index + 1][:, None]) * (dp - kept[4 * index + 3][:, None])
                updated += (_accumulate(sums[index], ds, k_tile, SPEC),)
            sums = updated

    inside = first_query + tl.arange(0, SPEC.kept) < queries
    for index in tl.static_range(SPEC.rows):
        row = place.group * SPEC.rows + index
        tiles.store(dq, place, row, first_query, inside & (row < rows), sums[index] * scale, SPEC)


@triton.jit(do_not_specialize=[*Sizes._fields, "blocks"])
def triangle_attention_dkv(
    q, k, v, bias, mask, d_out, statistics, dk, dv, rows, heads, queries, keys, section, blocks, scale,
    SPEC: tl.constexpr,
):  # fmt: skip
    sizes = Sizes(rows, heads, queries, keys, section)
    place = tiles.locate(tl.program_id(0), sizes, ceil_div(rows, SPEC.rows), blocks)
    first_key, steps, kept, sums = place.block * SPEC.kept, ceil_div(queries, SPEC.streamed), (), ()
    for index in tl.static_range(SPEC.rows):
        row = tiles.row_of(place, sizes, index, SPEC.rows)
        kept += (tiles.load(k, place, row, first_key, keys, SPEC.kept, SPEC),)
        kept += (tiles.load(v, place, row, first_key, keys, SPEC.kept, SPEC),)
        sums += (tl.zeros([SPEC.kept, SPEC.width], tl.float32), tl.zeros([SPEC.kept, SPEC.width], tl.float32))

    for step in tl.range(steps, num_stages=SPEC.loop_stages):
        first, updated = step * SPEC.streamed, ()
        shared = packing.bias_tile(bias, place, sizes, blocks, steps, step, SPEC.kept, SPEC.streamed)
        for index in tl.static_range(SPEC.rows):
            row = tiles.row_of(place, sizes, index, SPEC.rows)
            q_tile = tiles.load(q, place, row, first, queries, SPEC.streamed, SPEC)
            upstream = tiles.load(d_out, place, row, first, queries, SPEC.streamed, SPEC)
            lse_log2, delta = _load_statistics(statistics, place, sizes, row, first, SPEC.streamed)
            scores = _product_nt(kept[2 * index], q_tile, SPEC) * (scale * LOG2_E) + shared
            dp = _product_nt(kept[2 * index + 1], upstream, SPEC)
            p = tl.exp2(scores - lse_log2[None, :])
            updated += (_accumulate(sums[2 * index], p * (dp - delta[None, :]), q_tile, SPEC),)
            updated += (_accumulate(sums[2 * index + 1], p, upstream, SPEC),)
        sums = updated

    own = first_key + tl.arange(0, SPEC.kept)
    for index in tl.static_range(SPEC.rows):
        row, dk_tile, dv_tile = tiles.row_of(place, sizes, index, SPEC.rows), sums[2 * index], sums[2 * index + 1]
        if mask is not None:  # a key's sums involve no other key, so the mask can wait until they are complete
            valid = packing.is_valid(mask, place, sizes, row, own)[:, None]
            dk_tile, dv_tile = tl.where(valid, dk_tile, 0.0), tl.where(valid, dv_tile, 0.0)
        inside = (own < keys) & (place.group * SPEC.rows + index < rows)
        tiles.store(dk, place, row, first_key, inside, dk_tile * scale, SPEC)
        tiles.store(dv, place, row, first_key, inside, dv_tile, SPEC)


@triton.jit(do_not_specialize=[*Sizes._fields, "blocks", "splits"])
def triangle_attention_d_bias(
    q, k, v, bias, mask, d_out, statistics, d_bias, rows, heads, queries, keys, section, blocks, splits, scale,
    SPEC: tl.constexpr,
):  # fmt: skip
    sizes, steps = Sizes(rows, heads, queries, keys, section), ceil_div(keys, SPEC.streamed)
    place, step = tiles.locate(tl.program_id(0) // steps, sizes, splits, blocks), tl.program_id(0) % steps
    first_query, first_key = place.block * SPEC.kept, step * SPEC.streamed
    own = packing.bias_tile(bias, place, sizes, blocks, steps, step, SPEC.kept, SPEC.streamed)
    total = tl.zeros([SPEC.kept, SPEC.streamed], tl.float32)
    first_row, end = tiles.split_rows(place, sizes, splits)
    for offset in tl.range(end - first_row, num_stages=SPEC.loop_stages):
        row = first_row + offset
        q_tile = tiles.load(q, place, row, first_query, queries, SPEC.kept, SPEC)
        upstream = tiles.load(d_out, place, row, first_query, queries, SPEC.kept, SPEC)
        k_tile = tiles.load(k, place, row, first_key, keys, SPEC.streamed, SPEC)
        v_tile = tiles.load(v, place, row, first_key, keys, SPEC.streamed, SPEC)
        lse_log2, delta = _load_statistics(statistics, place, sizes, row, first_query, SPEC.kept)
        scores, dp = _product_nt(q_tile, k_tile, SPEC) * (scale * LOG2_E) + own, _product_nt(upstream, v_tile, SPEC)
        if mask is not None:
            word = packing.word_of(mask, place, sizes, row, first_key)
            scores = packing.hide(scores, word, first_key, tl.arange(0, SPEC.streamed), float("-inf"))
        total += tl.exp2(scores - lse_log2[:, None]) * (dp - delta[:, None])
    lines, columns = first_query + tl.arange(0, SPEC.kept), first_key + tl.arange(0, SPEC.streamed)
    tiles.store_bias_gradient(d_bias, place, sizes, splits, lines, columns, total)
