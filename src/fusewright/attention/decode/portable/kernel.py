"""Split-KV grouped-query attention on a paged or dense cache.

A program has one KV head, BLOCK_M of its rows (a row is a query token and a head of the group), and one share of the
batch's keys (schedule.py). Keys are the M dimension of both GEMMs and rows the N dimension, so that a group of 8 heads
fills a tensor-core instruction: scores are [BLOCK_N, BLOCK_M], and the output is [BLOCK_D, BLOCK_M]. Shared memory
holds `num_stages` tiles of keys and of values, [BLOCK_N, BLOCK_D] each, which Triton pipelines.

Each key finds its own page, so pages have any size, and tiles begin at the first visible key. Under PDL a program
first guesses its keys from the lengths and pages as they stand, and asks L2 for them. It uses nothing of that guess.
"""

import triton
import triton.language as tl

from fusewright.attention.decode.portable import schedule
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.prefetch import prefetch_l2
from fusewright.device.softmax import LN_2, LOG2_E, LOWEST, tanh
from fusewright.formats.device import decode_e4m3


@triton.jit
def _places(keys, origin, capacity, RING: tl.constexpr):
    """Where in a request's pages these keys lie. They count from the first visible one, which lies at `origin`."""
    places = keys + origin
    if RING:
        places = tl.where(places >= capacity, places - capacity, places)
    return places.to(tl.uint32)


@triton.jit
def _origin(length, count, capacity, RING: tl.constexpr):
    origin = length - count
    if RING:
        origin = origin % tl.maximum(capacity, 1)
    return origin


@triton.jit
def _offsets(page, places, page_stride, row_stride, PAGE_SIZE: tl.constexpr, UNIT: tl.constexpr):
    rows = places % PAGE_SIZE if PAGE_SIZE else places
    return (page.to(tl.int64) * page_stride + rows.to(tl.int64) * row_stride) * UNIT


@triton.jit
def _in_fp16(q):
    """Each column times the power of two that brings it into fp16's range, and the factors that undo that."""
    exponent = tl.max(tl.abs(q.to(tl.float32)), 0).to(tl.int32, bitcast=True) & 0x7F800000
    exponent = tl.minimum(tl.maximum(exponent, 16 << 23), 254 << 23)
    up, down = (268 << 23) // 2 - exponent // 2, exponent - (14 << 23)
    return (q * (2 * up).to(tl.float32, bitcast=True)[None, :]).to(tl.float16), down.to(tl.float32, bitcast=True)


@triton.jit(
    do_not_specialize=[
        "requests", "queries", "shares", "capacity", "max_length", "reach", "window", "lookahead", "pages",
        "table_stride", "q_request", "q_token", "q_head", "k_page", "k_row", "k_head", "v_page", "v_row", "v_head",
        "k_scale_stride", "v_scale_stride", "row_blocks",
    ],
    do_not_specialize_on_alignment=["lengths", "table", "sinks", "k_scale", "v_scale"],
)  # fmt: skip
def decode_split_kv(
    q, k_cache, v_cache, lengths, table, sinks, k_scale, v_scale, out, lse, parts, part_lses,
    requests, queries, row_blocks, shares, capacity, max_length, reach, window, lookahead, pages, scale, soft_cap,
    table_stride, q_request, q_token, q_head, k_page, k_row, k_head, k_column, v_page, v_row, v_head, v_column,
    k_scale_stride, v_scale_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, RING: tl.constexpr,
    MANY_QUERIES: tl.constexpr, Q_UNIT: tl.constexpr, UNIT: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PREFETCH: tl.constexpr, HAS_FP8: tl.constexpr, PDL: tl.constexpr,
    CARRY: tl.constexpr,
):  # fmt: skip
    """PAGE_SIZE is 0 without a table, and BLOCK_B is 0 where each request has its own programs.

    Strides count in Q_UNITs or UNITs. `soft_cap` and `part_lses` are in base 2, and `scale` gives tanh's argument or,
    without a cap, scores in base 2.
    """
    IS_FP8: tl.constexpr = k_cache.dtype.element_ty == tl.uint8
    units = KV_HEADS * row_blocks if MANY_QUERIES or GROUP > BLOCK_M else KV_HEADS
    unit, share = tl.program_id(0) % units, tl.program_id(0) // units
    kv_head, rows = unit % KV_HEADS, unit // KV_HEADS * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens, heads, live_rows = rows // GROUP, kv_head * GROUP + rows % GROUP, rows < queries * GROUP
    columns, keys = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    k_cache += kv_head.to(tl.int64) * k_head * UNIT
    v_cache += kv_head.to(tl.int64) * v_head * UNIT
    request, tile, todo = share, 0, 2**30
    if BLOCK_B:
        batch = tl.arange(0, BLOCK_B)

    if PREFETCH:  # volatile loads leave nothing stale in L1
        if BLOCK_B:
            guess = tl.load(lengths + batch, batch < requests, other=0, volatile=True)
            request, tile, todo = schedule.find_share(
                share, guess, batch < requests, max_length, reach, shares, BLOCK_N
            )
        if todo > 0:
            _, length, count, tiles = schedule.measure(
                tl.load(lengths + request, volatile=True), max_length, reach, BLOCK_N
            )
            LINE: tl.constexpr = min(BLOCK_D, 1024 // k_cache.dtype.element_ty.primitive_bitwidth)
            each = tl.arange(0, PREFETCH * BLOCK_D // LINE)
            early, lines = tile * BLOCK_N + each // (BLOCK_D // LINE), each % (BLOCK_D // LINE) * LINE
            wanted = (early < tl.minimum(count, (tile + tl.minimum(todo, tiles)) * BLOCK_N)) & (lines < DIM)
            spots, home = _places(early, _origin(length, count, capacity, RING), capacity, RING), request
            if PAGE_SIZE:
                entries = table + request.to(tl.int64) * table_stride + spots // PAGE_SIZE
                home = tl.load(entries, wanted, other=0, volatile=True)
                wanted &= (home >= 0) & (home < pages)
            prefetch_l2(k_cache + _offsets(home, spots, k_page, k_row, PAGE_SIZE, UNIT) + lines, wanted)
            prefetch_l2(v_cache + _offsets(home, spots, v_page, v_row, PAGE_SIZE, UNIT) + lines, wanted)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    if BLOCK_B:
        given = tl.load(lengths + batch, batch < requests, other=0)
        request, tile, todo = schedule.find_share(share, given, batch < requests, max_length, reach, shares, BLOCK_N)
    while todo > 0:
        wide = request.to(tl.int64)
        q_rows = q + (wide * q_request + tokens.to(tl.int64) * q_token + heads.to(tl.int64) * q_head) * Q_UNIT
        in_rows = (columns < DIM)[:, None] & live_rows[None, :]
        is_valid, length, count, tiles = schedule.measure(tl.load(lengths + request), max_length, reach, BLOCK_N)
        taken, origin = tl.minimum(tiles - tile, todo), _origin(length, count, capacity, RING)
        first, end = tile * BLOCK_N, tl.minimum(count, (tile + taken) * BLOCK_N)
        page = request
        if PAGE_SIZE:
            own_table = table + wide * table_stride
            if CARRY:
                page = tl.load(
                    own_table + _places(first + keys, origin, capacity, RING) // PAGE_SIZE, first + keys < end, other=0
                )
        query = tl.load(q_rows[None, :] + columns[:, None], in_rows, other=0.0)
        factor = tl.full([BLOCK_M], scale, tl.float32)
        if IS_FP8 and query.dtype == tl.bfloat16:  # FP8 widens to fp16 in one instruction
            query, undo = _in_fp16(query)
            factor *= undo
        if k_scale is not None:
            factor *= tl.load(k_scale + kv_head * k_scale_stride)
        own = count - queries + tokens  # each row's own key

        peak = tl.full([BLOCK_M], LOWEST, tl.float32)
        sums, acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_D, BLOCK_M], tl.float32)
        strays = tl.zeros([BLOCK_N], tl.int32)
        for start in range(first, end, BLOCK_N):
            present, places = keys < end - start, _places(start + keys, origin, capacity, RING)
            readable = present
            if PAGE_SIZE:
                if not CARRY:
                    page = tl.load(own_table + places // PAGE_SIZE, present, other=0)
                is_stray = (page < 0) | (page >= pages)
                readable, strays = present & ~is_stray, strays | is_stray.to(tl.int32)
            in_tile, across = readable[:, None] & (columns < DIM)[None, :], columns.to(tl.int64)[None, :]
            k_rows = k_cache + _offsets(page, places, k_page, k_row, PAGE_SIZE, UNIT)
            v_rows = v_cache + _offsets(page, places, v_page, v_row, PAGE_SIZE, UNIT)
            k = tl.load(k_rows[:, None] + across * k_column, in_tile, other=0)
            v = tl.load(v_rows[:, None] + across * v_column, in_tile, other=0)
            if PAGE_SIZE and CARRY:  # a tile ahead, so that every stage of the pipeline is left to the keys and values
                coming = start + BLOCK_N + keys
                page = tl.load(own_table + _places(coming, origin, capacity, RING) // PAGE_SIZE, coming < end, other=0)
            if IS_FP8:
                k, v = decode_e4m3(k, HAS_FP8).to(query.dtype), decode_e4m3(v, HAS_FP8).to(query.dtype)

            scores = tl.dot(k, query, input_precision="ieee") * factor[None, :]
            if soft_cap is not None:
                scores = tanh(scores) * soft_cap
            seen = present[:, None]
            if MANY_QUERIES:
                ahead = (start + keys)[:, None] - own[None, :]
                seen = seen & (ahead > -window) & (ahead <= lookahead)
            scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 0))
            rescale, weights, peak = tl.exp2(peak - new_peak)[None, :], tl.exp2(scores - new_peak[None, :]), new_peak
            sums = sums * rescale + weights
            acc = tl.dot(tl.trans(v), weights.to(v.dtype), acc * rescale, input_precision="ieee")

        total, gain = tl.sum(sums, 0), tl.full([BLOCK_M], 1.0, tl.float32)
        if sinks is not None:  # a request's first part has them
            sink = tl.load(sinks + heads, live_rows & (tile == 0), other=float("-inf")).to(tl.float32) * LOG2_E
            new_peak = tl.maximum(peak, sink)
            gain, peak = tl.exp2(peak - new_peak), new_peak
            total = total * gain + tl.exp2(sink - peak)
        if v_scale is not None:
            gain *= tl.load(v_scale + kv_head * v_scale_stride)
        if PAGE_SIZE:
            is_valid &= tl.max(strays) == 0
        total = tl.where(is_valid, total, float("nan"))
        acc, log_total = acc * (gain / tl.where(total == 0, 1.0, total))[None, :], peak + tl.log2(total)

        if taken == tiles:
            out_rows = out + ((wide * queries + tokens) * (KV_HEADS * GROUP) + heads) * DIM
            tl.store(out_rows[None, :] + columns[:, None], acc.to(out.dtype.element_ty), in_rows)
            tl.store(lse + (wide * (KV_HEADS * GROUP) + heads) * queries + tokens, log_total * LN_2, live_rows)
        elif BLOCK_B:
            slots = ((2 * share + (tile == 0)) * units + unit) * BLOCK_M + tl.arange(0, BLOCK_M)
            tl.store(parts + slots[None, :] * BLOCK_D + columns[:, None], acc, in_rows)
            tl.store(part_lses + slots, log_total, live_rows)
        request, tile, todo = request + 1, 0, todo - taken if BLOCK_B else 0
