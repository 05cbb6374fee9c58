"""Split-KV grouped-query attention in Triton, for every GPU, dtype and layout.

A program has one KV head, BLOCK_M of its rows (a row is a query token and a head of the group), and one share of the
batch's keys (common.py), which it reads BLOCK_N at a time. A second kernel merges the parts of split requests.
"""

import triton
import triton.language as tl

from fusewright.attention import kv_cache
from fusewright.attention.decode import common, launches
from fusewright.attention.decode.api import Decode
from fusewright.attention.decode.config import Config, count_shares, rows_of
from fusewright.device import softmax
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.formats.device import decode_e4m3
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target


@triton.jit(**launches.UNSPECIALIZED)
def decode_split_kv(
    q, k_cache, v_cache, lengths, table, sinks, k_scale, v_scale, out, lse, parts, part_lses, with_lse,
    requests, queries, row_blocks, shares, capacity, max_length, reach, window, lookahead, pages, scale, soft_cap,
    table_stride, q_request, q_token, q_head, k_page, k_row, k_head, v_page, v_row, v_head, k_column, v_column,
    k_scale_stride, v_scale_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, RING: tl.constexpr,
    MANY_QUERIES: tl.constexpr, Q_UNIT: tl.constexpr, UNIT: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, HAS_FP8: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    units = KV_HEADS * row_blocks
    unit, share = tl.program_id(0) % units, tl.program_id(0) // units
    kv_head, in_slot = unit % KV_HEADS, unit * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens, heads = common.find_rows(in_slot, KV_HEADS, GROUP, BLOCK_M)
    live_rows = tokens < queries
    columns, keys = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_N)
    in_rows = live_rows[:, None] & (columns < DIM)
    k_cache += kv_head.to(tl.int64) * k_head * UNIT
    v_cache += kv_head.to(tl.int64) * (k_head if v_head is None else v_head) * UNIT
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    request, tile, todo = share, 0, 2**30
    if BLOCK_B:
        live = tl.arange(0, BLOCK_B) < requests
        given = tl.load(lengths + tl.arange(0, BLOCK_B), live, other=0)
        request, tile, todo = common.find_share(share, given, live, max_length, reach, shares, BLOCK_N)
    while todo > 0:
        wide = request.to(tl.int64)
        is_valid, skipped, count, tiles = common.measure(tl.load(lengths + request), max_length, reach, BLOCK_N)
        taken = tl.minimum(tiles - tile, todo)
        end = tl.minimum(count, (tile + taken) * BLOCK_N)
        q_rows = q + (wide * q_request + tokens.to(tl.int64) * q_token + heads.to(tl.int64) * q_head) * Q_UNIT
        query, factor = tl.load(q_rows[:, None] + columns, in_rows, other=0.0), scale
        if k_scale is not None:
            factor *= tl.load(k_scale + kv_head * k_scale_stride)

        peak, total = tl.full([BLOCK_M], softmax.LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        acc, strays = tl.zeros([BLOCK_M, BLOCK_D], tl.float32), tl.zeros([BLOCK_N], tl.int32)
        for start in range(tile * BLOCK_N, end, BLOCK_N):
            present, places = keys < end - start, common.find_places(start + keys, skipped, capacity, RING)
            page, readable = request, present
            if PAGE_SIZE:
                page = tl.load(table + wide * table_stride + places // PAGE_SIZE, present, other=0)
                is_stray = (page < 0) | (page >= pages)
                readable, strays = present & ~is_stray, strays | is_stray.to(tl.int32)
            in_tile = readable[:, None] & (columns < DIM)
            offsets = common.find_offsets(page, places, k_page, k_row, PAGE_SIZE, UNIT)
            k = tl.load(k_cache + offsets[:, None] + columns.to(tl.int64) * k_column, in_tile, other=0)
            if v_page is not None:
                offsets = common.find_offsets(page, places, v_page, v_row, PAGE_SIZE, UNIT)
            v = tl.load(v_cache + offsets[:, None] + columns.to(tl.int64) * v_column, in_tile, other=0)
            if k.dtype == tl.uint8:
                k, v = decode_e4m3(k, HAS_FP8).to(query.dtype), decode_e4m3(v, HAS_FP8).to(query.dtype)

            scores, seen = tl.dot(query, tl.trans(k), input_precision="ieee") * factor, present[None, :]
            if soft_cap is not None:
                scores = softmax.tanh(scores) * soft_cap
            if MANY_QUERIES:
                ahead = (start + keys)[None, :] - (count - queries + tokens)[:, None]
                seen = seen & (ahead > -window) & (ahead <= lookahead)
            peak, rescale, weights = softmax.step(tl.where(seen, scores, float("-inf")), peak)
            total = total * rescale + tl.sum(weights, 1)
            acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

        sink = None if sinks is None else tl.load(sinks + heads, live_rows & (tile == 0), other=float("-inf"))
        gain, peak, total = common.normalise(peak, total, sink, is_valid & (tl.max(strays) == 0))
        if v_scale is not None:
            gain *= tl.load(v_scale + kv_head * v_scale_stride)
        acc, log_total = acc * gain[:, None], peak + tl.log2(total)
        if taken == tiles:
            out_rows, lse_rows = common.find_results(request, tokens, heads, queries, KV_HEADS * GROUP)
            tl.store(out + out_rows[:, None] * DIM + columns, acc.to(out.dtype.element_ty), in_rows)
            tl.store(lse + lse_rows, log_total * softmax.LN_2, live_rows & (with_lse != 0))
        elif BLOCK_B:
            slots = common.find_slots(share, tile == 0, units * BLOCK_M) + in_slot
            tl.store(parts + slots[:, None] * BLOCK_D + columns, acc, live_rows[:, None])
            tl.store(part_lses + slots, log_total, live_rows)
        request, tile, todo = request + 1, 0, todo - taken if BLOCK_B else 0


@triton.jit(**launches.UNSPECIALIZED)
def combine_splits(
    lengths, parts, part_lses, out, lse, with_lse, requests, queries, row_blocks, shares, max_length, reach,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    batch = tl.arange(0, BLOCK_B)
    request, first, count = common.find_split(batch, lengths, requests, max_length, reach, shares, BLOCK_N)
    in_slot = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    tokens, heads = common.find_rows(in_slot, KV_HEADS, GROUP, BLOCK_M)
    out_rows, lse_rows = common.find_results(request, tokens, heads, queries, KV_HEADS * GROUP)
    live = (tokens < queries) & (count > 0)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    peak, total = tl.full([BLOCK_R], softmax.LOWEST, tl.float32), tl.zeros([BLOCK_R], tl.float32)
    acc = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
    for start in range(0, count, BLOCK_S):
        each = start + tl.arange(0, BLOCK_S)[None, :]
        slots = common.find_slots(first + each, each == 0, KV_HEADS * row_blocks * BLOCK_M) + in_slot[:, None]
        present = live[:, None] & (each < count)
        partials = tl.load(parts + slots[:, :, None] * BLOCK_D + columns[None, :, :], present[:, :, None], other=0.0)
        peak, rescale, weights = softmax.step(tl.load(part_lses + slots, present, other=float("-inf")), peak)
        total = total * rescale + tl.sum(weights, 1)
        acc = acc * rescale[:, None] + tl.sum(partials * weights[:, :, None], 1)
    merged = acc / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + out_rows[:, None] * DIM + columns, merged.to(out.dtype.element_ty), live[:, None] & (columns < DIM))
    tl.store(lse + lse_rows, (peak + tl.log2(total)) * softmax.LN_2, live & (with_lse != 0) & (tl.program_id(1) == 0))


def unsupported(call: Decode, target: Target) -> str | None:
    return None


def choose(call: Decode, target: Target) -> Config:
    block_d = padded(call.q.shape[3], 16)
    block_m = min(padded(rows_of(call), 16), 64, max(16, 4096 // block_d))
    key_bytes = 2 * block_d * call.q.itemsize
    block_n = max(16, min(64, (32_768 if target.shared_bytes > 160_000 else 16_384) // key_bytes))
    stages = max(1, min(3, target.shared_bytes // (2 * block_n * key_bytes)))
    return Config(block_m, block_n, block_d, stages, count_shares(call, block_m, block_n, 2 * target.num_sms))


def build(plan: Plan, call: Decode, config: Config) -> None:
    k_cache, v_cache = kv_cache.as_stored(call.k_cache), kv_cache.as_stored(call.v_cache)
    launches.build(
        plan, call, config, (decode_split_kv, combine_splits), k_cache, v_cache,
        k_column=k_cache.stride(3), v_column=v_cache.stride(3), num_stages=config.stages,
    )  # fmt: skip
