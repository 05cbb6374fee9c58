"""Split-KV grouped-query attention on mma.sync and cp.async.

Tile: a program has one KV head, BLOCK_M of its rows (a row is a query token and a head of the group), and one share of
the batch's keys (common.py), BLOCK_N at a time. Keys and columns are the M dimension of the two GEMMs and rows the N
dimension, so a group of 8 heads fills an instruction: scores are [BLOCK_N, BLOCK_M], the output [BLOCK_D, BLOCK_M].
Each key finds its own page, so pages have any size.

Warps: four, with the same role. q stays in registers.

Shared memory: STAGES tiles of keys and of values, [BLOCK_N, WIDTH] 16-bit elements each, and the compiler's scratch for
the rows' maxima and the weights. An FP8 element holds two columns, which widen to an even and an odd tile of fp16.

Barriers: each tile is one cp.async group. One barrier follows its wait. Another follows its read into registers, and
its stage is then filled again at once, so all the stages are in flight for most of the time.

Under PDL a program first guesses its keys from the lengths and pages as they stand, and asks L2 for them. No result
depends on that guess.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fusewright.attention.decode import common, launches
from fusewright.attention.decode.ampere.combine import in_each_warp, log2
from fusewright.device import softmax
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.prefetch import prefetch_l2
from fusewright.device.versions import barrier, cp_async

STRAY, MISGUESSED = gl.constexpr(1), gl.constexpr(2)  # a program's faults, of which the greater counts


@gluon.constexpr_function
def _warps_along_keys(block_m, block_n):
    return 2 if block_m >= 32 or (block_m == 16 and block_n < 64) else 4


@gluon.constexpr_function
def _widening(has_fp8):
    """PTX from two keys' pairs of e4m3 to their even and their odd columns in fp16.

    Without the instruction, the fields move to where fp16 has them, which divides by 256. Adding 1 to a NaN's seven
    ones carries into the top of the exponent, and so makes it a NaN again.
    """
    if has_fp8:
        return """{ .reg .b32 t; .reg .b16 lo, hi; prmt.b32 t, $2, 0, 0x3120; mov.b32 {lo, hi}, t;
            cvt.rn.f16x2.e4m3x2 $0, lo; cvt.rn.f16x2.e4m3x2 $1, hi; }"""
    high_bytes = """shr.u32 t, {0}, 1; and.b32 t, t, 0x3F803F80; add.u32 n, t, 0x00800080;
        lop3.b32 t, n, 0x40004000, t, 0xEA; lop3.b32 {1}, {0}, 0x80008000, t, 0xEA;"""
    return f"{{ .reg .b32 s, t, n; shl.b32 s, $2, 8; {high_bytes.format('s', '$0')} {high_bytes.format('$2', '$1')} }}"


@gluon.jit
def _widen(pairs, HAS_FP8: gl.constexpr):
    return gl.inline_asm_elementwise(_widening(HAS_FP8), "=&r,=&r,r", [pairs], (gl.float16, gl.float16), True, 2)


@gluon.jit
def _read_lengths(lengths, batch, requests, max_length, GUESS: gl.constexpr):
    """In 32 bits, with -1 for a bad one. A guess is volatile, so that it leaves nothing stale in L1."""
    given = gl.load(lengths + batch, batch < requests, other=0, cache_modifier=".cg" if GUESS else "")
    return gl.where((given >= 0) & (given <= max_length), given, -1).to(gl.int32)


@gluon.jit
def _first_part(share, known, live, max_length, reach, shares, BLOCK_B: gl.constexpr, BLOCK_N: gl.constexpr):
    if BLOCK_B:
        request, tile, todo = common.find_share(share, known, live, max_length, reach, shares, BLOCK_N)
    else:
        request, tile, todo = share, share * 0, common.measure(gl.sum(known, 0), max_length, reach, BLOCK_N)[3]
    return request, tile, todo


@gluon.jit
def _find_pages(table, request, keys, span, PAGE_SIZE: gl.constexpr, RING: gl.constexpr, GUESS: gl.constexpr = False):
    """`table` is the request's own row."""
    skipped, end, capacity = span
    if PAGE_SIZE:
        entries = table + common.find_places(keys, skipped, capacity, RING) // PAGE_SIZE
        page = gl.load(entries, keys < end, other=0, cache_modifier=".cg" if GUESS else "")
    else:
        page = request
    return page


@gluon.jit
def _locate(caches, page, keys, span, columns, COLUMNS: gl.constexpr, PAGE_SIZE: gl.constexpr, RING: gl.constexpr,
            UNIT: gl.constexpr):  # fmt: skip
    """Pointers to a tile's keys and values, which of them to read, and STRAY for each key on a page outside the cache."""
    k_cache, k_page, k_row, v_cache, v_page, v_row, pages = caches
    skipped, end, capacity = span
    places, readable, faults = common.find_places(keys, skipped, capacity, RING), keys < end, keys * 0
    if PAGE_SIZE:
        is_stray = (page < 0) | (page >= pages)
        readable, faults = readable & ~is_stray, gl.where(is_stray, STRAY, faults)
    k_rows = common.find_rows(k_cache, page, places, k_page, k_row, PAGE_SIZE, UNIT)
    v_rows = common.find_rows(v_cache, page, places, v_page, v_row, PAGE_SIZE, UNIT)
    return k_rows[:, None] + columns, v_rows[:, None] + columns, readable[:, None] & (columns < COLUMNS), faults


@gluon.jit
def _fill(k_tile, v_tile, source):
    """What is not read becomes zeros."""
    cp_async(k_tile, source[0], source[2], cache_modifier=".cg")
    cp_async(v_tile, source[1], source[2], cache_modifier=".cg")


@gluon.jit
def _prefetch(source, columns, COLUMNS: gl.constexpr, FLAGS: gl.constexpr):
    for which in gl.static_range(2):
        if FLAGS & 8:
            gl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; mov.b32 $0, 0; }", "=r,l,r,r",
                [source[which].to(gl.int64, bitcast=True), gl.where(columns == 0, source[2].to(gl.int32), 0), columns * 0 + 2 * COLUMNS], gl.int32, False, 1,
            )  # fmt: skip
        else:
            prefetch_l2(source[which], source[2] & (columns % (16 if FLAGS & 2 else 64) == 0))


@gluon.jit
def _leave(board, x, WARPS: gl.constexpr, SPAN: gl.constexpr, IS_SUM: gl.constexpr):
    """Begins a reduction over keys: each of the warps, which take SPAN keys in turn, leaves its own result."""
    cut = gl.reshape(x, [x.shape[0] // (WARPS * SPAN), WARPS, SPAN, board.shape[0] // WARPS])
    own = gl.sum(gl.sum(cut, 0), 1) if IS_SUM else gl.max(gl.max(cut, 0), 1)
    board.store(gl.reshape(own, [board.shape[0]]))


@gluon.jit
def _gather(board, WARPS: gl.constexpr, LAYOUT: gl.constexpr, IS_SUM: gl.constexpr):
    """Ends it, after a barrier. The compiler's reductions take two barriers and two trips through shared memory."""
    SIZE: gl.constexpr = board.shape[0] // WARPS
    result = board.slice(0, SIZE).load(LAYOUT)
    for warp in gl.static_range(1, WARPS):
        other = board.slice(warp * SIZE, SIZE).load(LAYOUT)
        result = result + other if IS_SUM else gl.maximum(result, other)
    return result


@gluon.jit
def _store(rows, live_rows, acc, odd_acc, gain, DIM: gl.constexpr, IS_FP8: gl.constexpr):
    columns = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))[:, None] * (2 if IS_FP8 else 1)
    targets, live = rows[None, :] + columns, live_rows[None, :] & (columns < DIM)
    gl.store(targets, (acc * gain[None, :]).to(rows.dtype.element_ty), live)
    if IS_FP8:
        gl.store(targets + 1, (odd_acc * gain[None, :]).to(rows.dtype.element_ty), live)


@gluon.jit(**launches.UNSPECIALIZED)
def decode_mma(
    q, k_cache, v_cache, lengths, table, sinks, k_scale, v_scale, out, lse, parts, part_lses, with_lse,
    requests, queries, row_blocks, shares, capacity, max_length, reach, window, lookahead, pages, scale, soft_cap,
    table_stride, q_request, q_token, q_head, k_page, k_row, k_head, v_page, v_row, v_head, k_scale_stride, v_scale_stride,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE_SIZE: gl.constexpr, RING: gl.constexpr,
    MANY_QUERIES: gl.constexpr, Q_UNIT: gl.constexpr, UNIT: gl.constexpr, BLOCK_B: gl.constexpr, BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr, BLOCK_D: gl.constexpr, STAGES: gl.constexpr, HAS_FP8: gl.constexpr, PDL: gl.constexpr,
    FLAGS: gl.constexpr,
):  # fmt: skip
    IS_FP8: gl.constexpr = k_cache.dtype.element_ty == gl.int16
    PACK: gl.constexpr = 2 if IS_FP8 else 1
    WIDTH: gl.constexpr = BLOCK_D // PACK
    LINE: gl.constexpr = 64 if WIDTH >= 64 else WIDTH  # the elements of a row in 128 bytes
    UNDO_FP8: gl.constexpr = 256.0 if IS_FP8 and not HAS_FP8 else 1.0
    WARPS_N: gl.constexpr = _warps_along_keys(BLOCK_M, BLOCK_N)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS_N, 4 // WARPS_N], [16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(0, MMA)
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // LINE, LINE // 8], [4, 1], [1, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(8, 64 // LINE, LINE // 8, [1, 0])

    units = KV_HEADS * row_blocks
    unit, share = gl.program_id(0) % units, gl.program_id(0) // units
    kv_head, first_row = unit % KV_HEADS, unit // KV_HEADS * BLOCK_M
    rows, in_slot = first_row + gl.arange(0, BLOCK_M, BY_ROW), unit * BLOCK_M + gl.arange(0, BLOCK_M, BY_ROW)
    tokens, heads, live_rows = rows // GROUP, kv_head * GROUP + rows % GROUP, rows < queries * GROUP
    q_rows = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(0, RIGHT))[None, :]
    q_columns = gl.arange(0, WIDTH, gl.SliceLayout(1, RIGHT))[:, None] * PACK
    q += ((q_rows // GROUP).to(gl.int64) * q_token + (kv_head * GROUP + q_rows % GROUP).to(gl.int64) * q_head) * Q_UNIT
    in_q = (q_rows < queries * GROUP) & (q_columns < DIM)
    k_cache += kv_head.to(gl.int64) * k_head * UNIT
    v_cache += kv_head.to(gl.int64) * v_head * UNIT
    caches = k_cache, k_page, k_row, v_cache, v_page, v_row, pages
    keys, columns = (
        gl.arange(0, BLOCK_N, gl.SliceLayout(1, COPY)),
        gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :],
    )
    SIZE: gl.constexpr = BLOCK_B if BLOCK_B else 1
    batch = gl.arange(0, SIZE, in_each_warp(SIZE)) + (0 if BLOCK_B else share)
    known = _read_lengths(lengths, batch, requests, max_length, PDL)
    if PDL:  # the warps must agree on a guess, or they would not meet at the same barriers
        agreed = gl.allocate_shared_memory(gl.int32, [SIZE], PLAIN, known)
        barrier()
        known = agreed.load(in_each_warp(SIZE))
    k_tiles = gl.allocate_shared_memory(k_cache.dtype.element_ty, [STAGES, BLOCK_N, WIDTH], SHARED)
    v_tiles = gl.allocate_shared_memory(k_cache.dtype.element_ty, [STAGES, BLOCK_N, WIDTH], SHARED)
    KEY_WARPS: gl.constexpr = min(WARPS_N, BLOCK_N // 16)
    peaks = gl.allocate_shared_memory(gl.float32, [KEY_WARPS * BLOCK_M], PLAIN)
    totals = gl.allocate_shared_memory(gl.float32, [KEY_WARPS * BLOCK_M], PLAIN)
    worst = gl.allocate_shared_memory(gl.int32, [4], PLAIN)
    request, tile, todo = _first_part(share, known, batch < requests, max_length, reach, shares, BLOCK_B, BLOCK_N)

    is_guess = gl.to_tensor(PDL)
    while (todo > 0) | is_guess:
        request = gl.minimum(request, requests - 1)
        wide, length = request.to(gl.int64), gl.sum(gl.where(batch == request, known, 0), 0)
        is_valid, skipped, count, tiles = common.measure(length, max_length, reach, BLOCK_N)
        taken, first = gl.maximum(gl.minimum(tiles - tile, todo), 0), tile * BLOCK_N
        end = gl.minimum(count, first + taken * BLOCK_N)
        span, own_table = (skipped, end, capacity), table + wide * table_stride if PAGE_SIZE else None
        homes, sources, faults = (), (), keys * 0
        for ahead in gl.static_range(STAGES):
            homes = homes + (
                _find_pages(own_table, request, first + ahead * BLOCK_N + keys, span, PAGE_SIZE, RING, PDL),
            )
        for ahead in gl.static_range(STAGES):
            early = first + ahead * BLOCK_N + keys
            sources = sources + (
                _locate(caches, homes[ahead], early, span, columns, DIM // PACK, PAGE_SIZE, RING, UNIT),
            )
            faults |= sources[ahead][3]
        if PDL and is_guess:
            if FLAGS & 1:
                for ahead in gl.static_range(STAGES):
                    _prefetch(sources[ahead], columns, DIM // PACK, FLAGS)
            pdl_wait(PDL)
            pdl_launch_dependents(PDL)
        for ahead in gl.static_range(STAGES):
            if ahead < taken:
                _fill(k_tiles.index(ahead), v_tiles.index(ahead), sources[ahead])
            async_copy.commit_group()
        query = gl.load(q + wide * q_request * Q_UNIT + q_columns, in_q, other=0.0)
        if IS_FP8:
            odd_query = gl.load(q + wide * q_request * Q_UNIT + q_columns + 1, in_q, other=0.0)
        page = _find_pages(own_table, request, first + STAGES * BLOCK_N + keys, span, PAGE_SIZE, RING)
        if PDL and is_guess:
            guess, known = known, _read_lengths(lengths, batch, requests, max_length, False)
            if PAGE_SIZE:
                for ahead in gl.static_range(STAGES):
                    home = _find_pages(own_table, request, first + ahead * BLOCK_N + keys, span, PAGE_SIZE, RING)
                    faults = gl.where(home == homes[ahead], faults, MISGUESSED)
            faults = gl.where(gl.max((guess != known).to(gl.int32), 0) == 0, faults, MISGUESSED)

        sink = None if sinks is None else gl.load(sinks + heads, live_rows & (tile == 0), other=float("-inf"))
        factor, v_factor = gl.full([BLOCK_M], UNDO_FP8, gl.float32, BY_ROW) * scale, UNDO_FP8
        if k_scale is not None:
            factor *= gl.load(k_scale + kv_head * k_scale_stride)
        if v_scale is not None:
            v_factor = UNDO_FP8 * gl.load(v_scale + kv_head * v_scale_stride)
        if IS_FP8 and query.dtype == gl.bfloat16:
            query, odd_query = query.to(gl.float32), odd_query.to(gl.float32)
            up, down = common.fp16_range(gl.max(gl.maximum(gl.abs(query), gl.abs(odd_query)), 0))
            query, odd_query = (query * up[None, :]).to(gl.float16), (odd_query * up[None, :]).to(gl.float16)
            factor *= gl.convert_layout(down, BY_ROW)

        peak, sums = (
            gl.full([BLOCK_M], softmax.LOWEST, gl.float32, BY_ROW),
            gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA),
        )
        acc, odd_acc = gl.zeros([WIDTH, BLOCK_M], gl.float32, MMA), gl.zeros([WIDTH, BLOCK_M], gl.float32, MMA)
        stage = 0
        for start in range(first, first + taken * BLOCK_N, BLOCK_N):
            async_copy.wait_group(STAGES - 1)
            barrier()  # every thread's copies have landed
            k, scores = k_tiles.index(stage).load(LEFT), gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA)
            if IS_FP8:
                k, odd_k = _widen(k, HAS_FP8)
                scores = mma_v2(odd_k, odd_query, scores)
            scores = mma_v2(k, query, scores) * factor[None, :]
            if soft_cap is not None:
                scores = softmax.tanh(scores) * soft_cap
            scored = start + gl.arange(0, BLOCK_N, gl.SliceLayout(1, MMA))[:, None]
            seen = scored < end
            if MANY_QUERIES:
                past_own = scored - (count - queries + tokens)[None, :]
                seen = seen & (past_own > -window) & (past_own <= lookahead)
            scores = gl.where(seen, scores, float("-inf"))
            _leave(peaks, scores, KEY_WARPS, 16, False)
            v = v_tiles.index(stage).permute([1, 0]).load(LEFT)
            barrier()  # every warp has read the stage, and left its maxima
            tile_peak = _gather(peaks, KEY_WARPS, BY_ROW, False)
            coming = start + STAGES * BLOCK_N
            if coming < end:
                source = _locate(caches, page, coming + keys, span, columns, DIM // PACK, PAGE_SIZE, RING, UNIT)
                _fill(k_tiles.index(stage), v_tiles.index(stage), source)
                faults |= source[3]
                page = _find_pages(own_table, request, coming + BLOCK_N + keys, span, PAGE_SIZE, RING)
            async_copy.commit_group()
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)

            new_peak = gl.maximum(peak, tile_peak)
            rescale, weights, peak = gl.exp2(peak - new_peak)[None, :], gl.exp2(scores - new_peak[None, :]), new_peak
            sums = sums * rescale + weights
            narrow = gl.convert_layout(weights.to(query.dtype), RIGHT)
            if IS_FP8:
                v, odd_v = _widen(v, HAS_FP8)
                odd_acc = mma_v2(odd_v, narrow, odd_acc * rescale)
            acc = mma_v2(v, narrow, acc * rescale)

        _leave(totals, sums, KEY_WARPS, 16, True)
        _leave(worst, faults, 4, 256 // LINE, False)
        barrier()
        fault = gl.max(_gather(worst, 4, in_each_warp(1), False), 0)
        gain, peak, total = common.normalise(peak, _gather(totals, KEY_WARPS, BY_ROW, True), sink, is_valid & (fault == 0))
        log_total = peak + log2(total)
        is_guess = False
        if PDL and fault >= MISGUESSED:
            request, tile, todo = _first_part(
                share, known, batch < requests, max_length, reach, shares, BLOCK_B, BLOCK_N
            )
        else:
            if taken == tiles:
                out_rows, lse_rows, _ = common.find_results(request, in_slot, queries, KV_HEADS, GROUP, BLOCK_M)
                _store(out + out_rows * DIM, live_rows, acc, odd_acc, gain * v_factor, DIM, IS_FP8)
                if with_lse != 0:
                    gl.store(lse + lse_rows, log_total * softmax.LN_2, live_rows)
            elif BLOCK_B and taken > 0:
                slots = common.find_slots(share, tile == 0, units * BLOCK_M) + in_slot
                _store(parts + slots * BLOCK_D, live_rows, acc, odd_acc, gain * v_factor, BLOCK_D, IS_FP8)
                gl.store(part_lses + slots, log_total, live_rows)
            request, tile, todo = request + 1, 0, todo - taken
