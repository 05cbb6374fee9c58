"""Split-KV grouped-query attention on mma.sync and cp.async.

Tile: a program has one KV head, BLOCK_M of its rows (a row is a query token and a head of the group), and one share of
the batch's keys (common.py), BLOCK_N at a time. Keys and columns are the M dimension of the two GEMMs and rows the N
dimension, so a group of 8 heads fills an instruction: scores are [BLOCK_N, BLOCK_M], the output [BLOCK_D, BLOCK_M].
Each key finds its own page, so pages have any size.

Warps: four, with the same role. q stays in registers, or in shared memory if it is 16 KiB.

Shared memory: STAGES tiles of keys and of values, [BLOCK_N, WIDTH] 16-bit elements each, which is at most 64 KiB; a
tile of weights; each warp's maxima, sums and faults; and RESERVED_KIB that only limit the programs on an SM. An FP8
element holds two columns, which widen to an even and an odd tile of fp16.

Barriers: each tile is one cp.async group. One barrier follows its wait. Another follows its read into registers, and
its stage is then filled again at once, so all the stages are in flight for most of the time. The compiler adds one for
the weights.

Under PDL a program guesses its first part from the lengths and pages as they stand, and has its addresses ready before
`pdl_wait`. It reads those indices again while the first tiles arrive. If one has changed, it stores nothing and starts
again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fusewright.attention.decode import common, launches
from fusewright.attention.decode.ampere.combine import in_each_warp, log2
from fusewright.device import softmax
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.prefetch import prefetch_l2
from fusewright.device.versions import barrier, cp_async, keep_alive

STRAY, MISGUESSED = gl.constexpr(1), gl.constexpr(2)  # a program's faults, of which the greater counts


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
    """In 32 bits, with -1 for a bad one. A guess passes by L1, so that it leaves nothing stale there."""
    given = gl.load(lengths + batch, batch < requests, other=0, cache_modifier=".cg" if GUESS else "")
    return gl.where((given >= 0) & (given <= max_length), given, -1).to(gl.int32)


@gluon.jit
def _first_part(share, known, live, limits, BLOCK_B: gl.constexpr, BLOCK_N: gl.constexpr):
    max_length, reach, shares = limits
    if BLOCK_B:
        request, tile, todo = common.find_share(share, known, live, max_length, reach, shares, BLOCK_N)
    else:
        request, tile, todo = share, share * 0, common.measure(gl.sum(known, 0), max_length, reach, BLOCK_N)[3]
    return request, tile, todo


@gluon.jit
def _find_pages(table, keys, part, PAGE_SIZE: gl.constexpr, RING: gl.constexpr, GUESS: gl.constexpr = False):
    """`table` is the request's own row."""
    request, skipped, end, capacity = part
    if PAGE_SIZE:
        entries = table + common.find_places(keys, skipped, capacity, RING) // PAGE_SIZE
        page = gl.load(entries, keys < end, other=0, cache_modifier=".cg" if GUESS else "")
    else:
        page = request
    return page


@gluon.jit
def _locate(
    caches, v_page, v_row, page, keys, part, PAGE_SIZE: gl.constexpr, RING: gl.constexpr, UNIT: gl.constexpr
):  # fmt: skip
    """Pointers to a tile's keys and values, which of them to read, and STRAY for a key on a page outside the cache."""
    k_heads, v_heads, in_head, k_page, k_row, pages = caches
    _, skipped, end, capacity = part
    places, readable, faults = common.find_places(keys, skipped, capacity, RING), keys < end, keys * 0
    if PAGE_SIZE:
        is_stray = (page < 0) | (page >= pages)
        readable, faults = readable & ~is_stray, gl.where(is_stray, STRAY, faults)
    k_offsets = common.find_offsets(page, places, k_page, k_row, PAGE_SIZE, UNIT)
    v_offsets = k_offsets if v_page is None else common.find_offsets(page, places, v_page, v_row, PAGE_SIZE, UNIT)
    return k_heads + k_offsets[:, None], v_heads + v_offsets[:, None], readable[:, None] & in_head, faults


@gluon.jit
def _fill(k_tile, v_tile, source):
    """What is not read becomes zeros."""
    cp_async(k_tile, source[0], source[2], cache_modifier=".cg")
    cp_async(v_tile, source[1], source[2], cache_modifier=".cg")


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
    table_stride, q_request, q_token, q_head, k_page, k_row, k_head, v_page, v_row, v_head,
    k_scale_stride, v_scale_stride,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE_SIZE: gl.constexpr, RING: gl.constexpr,
    MANY_QUERIES: gl.constexpr, Q_UNIT: gl.constexpr, UNIT: gl.constexpr, BLOCK_B: gl.constexpr, BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr, BLOCK_D: gl.constexpr, STAGES: gl.constexpr, HAS_FP8: gl.constexpr, PDL: gl.constexpr,
    RESERVED_KIB: gl.constexpr,
):  # fmt: skip
    IS_FP8: gl.constexpr = k_cache.dtype.element_ty == gl.int16
    PACK: gl.constexpr = 2 if IS_FP8 else 1
    WIDTH: gl.constexpr = BLOCK_D // PACK
    LINE: gl.constexpr = 64 if WIDTH >= 64 else WIDTH  # the elements of a row in 128 bytes
    UNDO_FP8: gl.constexpr = 256.0 if IS_FP8 and not HAS_FP8 else 1.0
    WARPS_N: gl.constexpr = 2 if BLOCK_M >= 32 or (BLOCK_M == 16 and BLOCK_N < 64) else 4
    KEY_WARPS: gl.constexpr = min(WARPS_N, BLOCK_N // 16)  # any others repeat their scores
    Q_IN_SHARED: gl.constexpr = BLOCK_M * BLOCK_D >= 8192
    BATCH: gl.constexpr = BLOCK_B if BLOCK_B else 1
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS_N, 4 // WARPS_N], [16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(0, MMA)
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // LINE, LINE // 8], [4, 1], [1, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(8, 64 // LINE, LINE // 8, [1, 0])

    units = KV_HEADS * row_blocks if MANY_QUERIES or GROUP > BLOCK_M else KV_HEADS
    share = common.divided(gl.program_id(0), units)
    unit = gl.program_id(0) - share * units
    batch, limits = gl.arange(0, BATCH, in_each_warp(BATCH)) + (0 if BLOCK_B else share), (max_length, reach, shares)
    known = _read_lengths(lengths, batch, requests, max_length, PDL)
    kv_head, in_slot = common.wide(unit.to(gl.uint32) % KV_HEADS), unit * BLOCK_M + gl.arange(0, BLOCK_M, BY_ROW)
    tokens, heads = common.find_rows(in_slot, KV_HEADS, GROUP, BLOCK_M)
    q_rows = unit * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(0, RIGHT))[None, :]
    q_tokens, q_heads = common.find_rows(q_rows, KV_HEADS, GROUP, BLOCK_M)
    q_columns = gl.arange(0, WIDTH, gl.SliceLayout(1, RIGHT))[:, None] * PACK
    q += (common.wide(q_tokens) * common.wide(q_token) + common.wide(q_heads) * common.wide(q_head)) * Q_UNIT
    live_rows, in_q = tokens < queries, (q_tokens < queries) & (q_columns < DIM)
    keys = gl.arange(0, BLOCK_N, gl.SliceLayout(1, COPY))
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :]
    k_heads = k_cache + kv_head * common.wide(k_head) * UNIT + columns
    v_heads = v_cache + kv_head * common.wide(k_head if v_head is None else v_head) * UNIT + columns
    caches = k_heads, v_heads, columns < DIM // PACK, k_page, k_row, pages

    if PDL:  # the warps must agree on a guess, or they would not meet at the same barriers
        agreed = gl.allocate_shared_memory(gl.int32, [BATCH], PLAIN, known)
        barrier()
        known = agreed.load(in_each_warp(BATCH))
    k_tiles = gl.allocate_shared_memory(k_cache.dtype.element_ty, [STAGES, BLOCK_N, WIDTH], SHARED)
    v_tiles = gl.allocate_shared_memory(k_cache.dtype.element_ty, [STAGES, BLOCK_N, WIDTH], SHARED)
    peaks = gl.allocate_shared_memory(gl.float32, [KEY_WARPS * BLOCK_M], PLAIN)
    totals = gl.allocate_shared_memory(gl.float32, [KEY_WARPS * BLOCK_M], PLAIN)
    worst = gl.allocate_shared_memory(gl.int32, [4], PLAIN)
    if Q_IN_SHARED:
        Q_TYPE: gl.constexpr = gl.float16 if IS_FP8 else q.dtype.element_ty
        q_tiles = gl.allocate_shared_memory(Q_TYPE, [PACK, WIDTH, BLOCK_M], gl.SwizzledSharedLayout(8, 1, 8, [0, 1]))
    if RESERVED_KIB:
        reserved = gl.allocate_shared_memory(gl.int32, [RESERVED_KIB, 256], PLAIN)

    request, tile, todo = _first_part(share, known, batch < requests, limits, BLOCK_B, BLOCK_N)
    is_guess = gl.to_tensor(PDL)
    while (todo > 0) | is_guess:  # over the share's requests
        request = gl.minimum(request, requests - 1)
        length = gl.sum(gl.where(batch == request, known, 0), 0)
        is_valid, skipped, count, tiles = common.measure(length, max_length, reach, BLOCK_N)
        taken, first = gl.maximum(gl.minimum(tiles - tile, todo), 0), tile * BLOCK_N
        end = gl.minimum(count, first + taken * BLOCK_N)
        part = request, skipped, end, capacity
        own_table = table + common.wide(request) * common.wide(table_stride) if PAGE_SIZE else None

        # Fill the pipeline.
        homes, sources, faults = (), (), keys * 0
        for ahead in gl.static_range(STAGES):
            homes += (_find_pages(own_table, first + ahead * BLOCK_N + keys, part, PAGE_SIZE, RING, PDL),)  # type: ignore[assignment]
        for ahead in gl.static_range(STAGES):
            early = first + ahead * BLOCK_N + keys
            sources += (_locate(caches, v_page, v_row, homes[ahead], early, part, PAGE_SIZE, RING, UNIT),)  # type: ignore[assignment]
            faults |= sources[ahead][3]
        if PDL and is_guess:
            for ahead in gl.static_range(STAGES):
                prefetch_l2(sources[ahead][0], sources[ahead][2] & (columns % LINE == 0))
                prefetch_l2(sources[ahead][1], sources[ahead][2] & (columns % LINE == 0))
            pdl_wait(PDL)
            pdl_launch_dependents(PDL)
        for ahead in gl.static_range(STAGES):
            if ahead < taken:
                _fill(k_tiles.index(ahead), v_tiles.index(ahead), sources[ahead])
            async_copy.commit_group()

        own_q = q + common.wide(request) * common.wide(q_request) * Q_UNIT + q_columns
        query = gl.load(own_q, in_q, other=0.0)
        if IS_FP8:
            odd_query = gl.load(own_q + 1, in_q, other=0.0)
        page = _find_pages(own_table, first + STAGES * BLOCK_N + keys, part, PAGE_SIZE, RING)
        sink = None if sinks is None else gl.load(sinks + heads, live_rows & (tile == 0), other=float("-inf"))
        factor, v_factor = gl.full([BLOCK_M], UNDO_FP8, gl.float32, BY_ROW) * scale, UNDO_FP8
        if k_scale is not None:
            factor *= gl.load(k_scale + kv_head * k_scale_stride)
        if v_scale is not None:
            v_factor = UNDO_FP8 * gl.load(v_scale + kv_head * v_scale_stride)
        if PDL:  # a later part finds nothing changed. With a branch, these loads would wait for those above
            guess, known = known, _read_lengths(lengths, batch, requests, max_length, False)
            for ahead in gl.static_range(STAGES if PAGE_SIZE else 0):
                home = _find_pages(own_table, first + ahead * BLOCK_N + keys, part, PAGE_SIZE, RING)
                faults = gl.where(home == homes[ahead], faults, MISGUESSED)
            faults = gl.where(gl.max((guess != known).to(gl.int32), 0) == 0, faults, MISGUESSED)
        if IS_FP8 and query.dtype == gl.bfloat16:
            query, odd_query = query.to(gl.float32), odd_query.to(gl.float32)
            up, down = common.fp16_range(gl.max(gl.maximum(gl.abs(query), gl.abs(odd_query)), 0))
            query, odd_query = (query * up[None, :]).to(gl.float16), (odd_query * up[None, :]).to(gl.float16)
            factor *= gl.convert_layout(down, BY_ROW)
        if Q_IN_SHARED:
            q_tiles.index(0).store(query)
            if IS_FP8:
                q_tiles.index(1).store(odd_query)

        stage, peak = 0, gl.full([BLOCK_M], softmax.LOWEST, gl.float32, BY_ROW)
        sums = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA)
        acc, odd_acc = gl.zeros([WIDTH, BLOCK_M], gl.float32, MMA), gl.zeros([WIDTH, BLOCK_M], gl.float32, MMA)
        for start in range(first, first + taken * BLOCK_N, BLOCK_N):
            async_copy.wait_group(STAGES - 1)
            barrier()  # every thread's copies have landed
            k, scores = k_tiles.index(stage).load(LEFT), gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA)
            if IS_FP8:
                k, odd_k = _widen(k, HAS_FP8)
                scores = mma_v2(odd_k, q_tiles.index(1).load(RIGHT) if Q_IN_SHARED else odd_query, scores)
            scores = mma_v2(k, q_tiles.index(0).load(RIGHT) if Q_IN_SHARED else query, scores) * factor[None, :]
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
                source = _locate(caches, v_page, v_row, page, coming + keys, part, PAGE_SIZE, RING, UNIT)
                _fill(k_tiles.index(stage), v_tiles.index(stage), source)
                faults |= source[3]
                page = _find_pages(own_table, coming + BLOCK_N + keys, part, PAGE_SIZE, RING)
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
        total, fault = _gather(totals, KEY_WARPS, BY_ROW, True), gl.max(_gather(worst, 4, in_each_warp(1), False), 0)
        gain, peak, total = common.normalise(peak, total, sink, is_valid & (fault == 0))
        gain, log_total, is_guess = gain * v_factor, peak + log2(total), False
        if PDL and fault >= MISGUESSED:
            request, tile, todo = _first_part(share, known, batch < requests, limits, BLOCK_B, BLOCK_N)
        else:
            if taken == tiles:
                out_rows, lse_rows = common.find_results(request, tokens, heads, queries, KV_HEADS * GROUP)
                _store(out + out_rows * DIM, live_rows, acc, odd_acc, gain, DIM, IS_FP8)
                if with_lse != 0:
                    gl.store(lse + lse_rows, log_total * softmax.LN_2, live_rows)
            elif BLOCK_B and taken > 0:
                slots = common.find_slots(share, tile == 0, units * BLOCK_M) + in_slot
                _store(parts + slots * BLOCK_D, live_rows, acc, odd_acc, gain, BLOCK_D, IS_FP8)
                gl.store(part_lses + slots, log_total, live_rows)
            request, tile, todo = request + 1, 0, todo - taken
    if RESERVED_KIB:
        keep_alive(reserved)
