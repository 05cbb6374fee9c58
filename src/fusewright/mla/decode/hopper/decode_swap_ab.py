"""MLA decode for 16 or 32 query rows a block, over a 16-bit or FP8 cache.

A and B are swapped: a tile's 64 keys, and then the value columns, are WGMMA's M, and the query rows are its N, so
nothing is padded. Four warpgroups form a pipeline:

    role          does                       waits on                              signals
    producer      copies keys                keys.free                             keys.full
    score         S^T = K Q^T                keys.full, scores_ready.free          scores_ready.full
    softmax       the weights P              scores_ready.full                     weights_ready.full
    accumulate    O^T += V^T P^T, epilogue   weights_ready.full, keys.full (FP8)   keys.free, scores_ready.free

Shared memory at 512 + 64 columns: 144 KiB of keys (2 stages of 16 bits, or 4 of FP8; 123 KiB for 3 of "fp8_block"),
and for each 16 query rows 18 KiB of queries and 12 KiB of scores and weights (24 KiB for "fp8_block").
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusewright.device import hopper, softmax, split_kv
from fusewright.device.hopper import consumer_release, consumer_wait, opaque_zero, producer_commit, tile_layout
from fusewright.device.versions import barrier
from fusewright.mla.decode import common
from fusewright.mla.decode.hopper import producer
from fusewright.mla.decode.hopper.producer import await_start
from fusewright.mla.decode.nvidia import unpack
from fusewright.mla.decode.nvidia.loads import page_lanes, scan_lanes

CHUNK = gl.constexpr(128)
ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # a row lies within one warp
SLOTS = gl.constexpr(2)
SCORES_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 8, [1, 0]))


class Handoff(NamedTuple):
    """What the scorer and the softmax pass on. Each buffer has SLOTS slots, which the accumulator frees."""

    scores: Any  # [rows, tokens] in base 2
    factors: Any  # "fp8_block": [tokens] for each chunk, then the exponent taken out of those, and 2^-exponent
    scores_ready: Any
    weights: Any  # [rows, tokens]; in "fp8_block" for each chunk
    decays: Any
    inverse_sums: Any  # written with a segment's last tile
    weights_ready: Any


@gluon.jit
def allocate_buffers(COUNT: gl.constexpr, DTYPE: gl.constexpr, shape, LAYOUT: gl.constexpr):
    buffers = ()
    for _ in gl.static_range(COUNT):
        buffers += (gl.allocate_shared_memory(DTYPE, (SLOTS,) + shape, LAYOUT),)
    return buffers


@gluon.jit
def _allocate_handoff(keys, SPEC: gl.constexpr):
    CHUNKS: gl.constexpr = len(keys.latent)
    BLOCKED: gl.constexpr = SPEC.format == "fp8_block"
    DTYPE: gl.constexpr = keys.latent[0].dtype if SPEC.format == "native" else gl.float16
    scores_ready = hopper.make_pipeline(SLOTS, 1, 1)
    return Handoff(
        gl.allocate_shared_memory(gl.float32, [SLOTS, SPEC.block_m, SPEC.block_n], SCORES_LAYOUT),
        allocate_buffers(CHUNKS + 2 if BLOCKED else 0, gl.float32, (SPEC.block_n,), hopper.plain_layout(1)),
        scores_ready,
        allocate_buffers(CHUNKS if BLOCKED else 1, DTYPE, (SPEC.block_m, SPEC.block_n), tile_layout(SPEC.block_n)),
        gl.allocate_shared_memory(gl.float32, [SLOTS, SPEC.block_m], hopper.plain_layout(1)),
        gl.allocate_shared_memory(gl.float32, [SLOTS, SPEC.block_m], hopper.plain_layout(1)),
        hopper.Pipeline(hopper.make_barriers(SLOTS, 1), scores_ready.free),
    )


@gluon.jit
def _allocate_queries(call, buffers, SPEC: gl.constexpr):
    """For each chunk a tuple of tiles. bf16 keys take fp16 queries as two bf16 terms, which loses nothing."""
    tiles = ()
    for chunk in gl.static_range(len(buffers)):
        tiles += (_allocate_query(call, buffers[chunk], CHUNK if chunk * CHUNK < SPEC.latent else SPEC.rope, SPEC),)
    return tiles


@gluon.jit
def _allocate_query(call, buffer, COLUMNS: gl.constexpr, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = gl.float16 if buffer.dtype.is_int16() else buffer.dtype
    terms = ()
    for _ in gl.static_range(2 if DTYPE.is_bf16() and call.tensors.q.dtype.element_ty.is_fp16() else 1):
        terms += (gl.allocate_shared_memory(DTYPE, [1, SPEC.block_m, COLUMNS], tile_layout(COLUMNS)),)
    return terms


@gluon.jit
def _indexed(tiles, index):
    chunks = ()
    for chunk in gl.static_range(len(tiles)):
        terms = ()
        for term in gl.static_range(len(tiles[chunk])):
            terms += (tiles[chunk][term].index(index),)
        chunks += (terms,)
    return chunks


@gluon.jit
def _load_queries(call, segment, tiles, SPEC: gl.constexpr):
    rows = gl.arange(0, SPEC.block_m, gl.SliceLayout(1, ROW_LAYOUT))
    source, real = common.query_rows(call, segment, rows), rows < split_kv.row_count(call, segment)
    chunks = ()
    for chunk in gl.static_range(len(tiles)):
        columns = chunk * CHUNK + gl.arange(0, tiles[chunk][0].shape[1], gl.SliceLayout(0, ROW_LAYOUT))
        chunks += (gl.load(source[:, None] + columns[None, :], real[:, None], 0.0),)
    return chunks


@gluon.jit
def _stage_queries(call, segment, tiles, SPEC: gl.constexpr):
    """Puts the M-block's queries into shared memory. Returns the scale of each row's scores."""
    chunks = _load_queries(call, segment, tiles, SPEC)
    scale = gl.full([SPEC.block_m], 1.0, gl.float32, gl.SliceLayout(0, hopper.wgmma_layout(SPEC.block_m)))
    NORMALISED: gl.constexpr = chunks[0].dtype.is_bf16() and tiles[0][0].dtype.is_fp16()
    if NORMALISED:  # bf16 outranges fp16, so each row is brought to just under 2^15
        peaks = gl.zeros([SPEC.block_m], gl.float32, gl.SliceLayout(1, ROW_LAYOUT))
        for chunk in gl.static_range(len(tiles)):
            peaks = gl.maximum(peaks, gl.max(gl.abs(chunks[chunk].to(gl.float32)), 1))
        _, inverse = unpack.powers_above(peaks, -100)
        inverse *= 32768.0
        scale = gl.convert_layout(1.0 / inverse, scale.type.layout)
        if SPEC.block_m > 16:  # too many to keep in registers, so they are loaded again
            barrier()
            chunks = _load_queries(call, segment, tiles, SPEC)
    for chunk in gl.static_range(len(tiles)):
        q = chunks[chunk]
        if NORMALISED:
            q = q.to(gl.float32) * inverse[:, None]
        elif q.dtype != tiles[chunk][0].dtype:
            q = q.to(gl.float16).to(gl.float32)
        if SPEC.format != "fp8_block" or chunk * CHUNK < SPEC.latent:  # whose RoPE columns are not packed
            q = unpack.query_order(q, SPEC.format)
        tiles[chunk][0].store(q.to(tiles[chunk][0].dtype))
        if len(tiles[chunk]) == 2:
            tiles[chunk][1].store((q - q.to(gl.bfloat16).to(gl.float32)).to(gl.bfloat16))
    fence_async_shared()  # the tensor cores read what ordinary stores just wrote
    barrier()
    return scale * common.score_scale(call, SPEC)


@gluon.jit
def _issue_qk(keys, terms, pending, ADD: gl.constexpr):
    for term in gl.static_range(len(terms)):
        pending = warpgroup_mma(keys, terms[term].permute((1, 0)), pending, use_acc=ADD or term > 0, is_async=True)
    return pending


@gluon.jit
def _native_scores(buffers, slot, queries, unused):
    pending = unused
    for chunk in gl.static_range(len(buffers)):
        pending = _issue_qk(buffers[chunk].index(slot), queries[chunk], pending, chunk > 0)
    return warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def _fp8_scores(buffers, slot, queries, unused):
    """While the tensor cores multiply one chunk, the next is upcast and the one after that is loaded."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, unused.type.layout, 2)
    pending, ahead = unused, buffers[0].index(slot).load(OPERAND)
    for chunk in gl.static_range(len(buffers)):
        packed = ahead
        if chunk + 1 < len(buffers):
            ahead = buffers[chunk + 1].index(slot).load(OPERAND)
        upcast = unpack.upcast_keys(packed)
        pending = _issue_qk(upcast, queries[chunk], pending, chunk > 0)
        if chunk > 0:
            warpgroup_mma_wait(len(queries[chunk]), deps=[operand])  # noqa: F821 (frees that chunk's registers)
        operand = upcast
    return warpgroup_mma_wait(0, deps=[pending, operand])[0]


@gluon.jit
def _block_scales(buffer, LAYOUT: gl.constexpr):
    scales = buffer.load(hopper.row_owner_layout(1, buffer.shape[1]))
    if buffer.shape[1] == 2:
        parts = gl.split(scales)
    else:
        even, odd = gl.split(scales.reshape([64, 2, 2]))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        parts = first, second, third, fourth
    converted = ()
    for chunk in gl.static_range(len(parts)):
        converted += (gl.convert_layout(parts[chunk], LAYOUT),)
    return converted


@gluon.jit
def _block_scores(keys, slot, queries, unused, scales):
    """Each chunk has its own scale, so it needs its own accumulator."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, unused.type.layout, 2)
    scores, ahead = unused, keys.latent[0].index(slot).load(OPERAND)
    if len(keys.rope) > 0:
        scores = _native_scores(keys.rope, slot, queries[len(scales) :], unused)
    for chunk in gl.static_range(len(scales)):
        upcast = unpack.upcast_keys(ahead)
        if chunk + 1 < len(scales):
            ahead = keys.latent[chunk + 1].index(slot).load(OPERAND)
        product = warpgroup_mma_wait(0, deps=[_issue_qk(upcast, queries[chunk], unused, False), upcast])[0]
        scores += product * scales[chunk][:, None]
    return scores


@gluon.jit
def _store_block_factors(scales, factors, slot):
    """Weights times scales must fit fp16, so each token moves its largest exponent into its score."""
    peaks = gl.abs(scales[0])
    for chunk in gl.static_range(1, len(scales)):
        peaks = gl.maximum(peaks, gl.abs(scales[chunk]))
    exponent, inverse = unpack.powers_above(peaks, -90)
    for chunk in gl.static_range(len(scales)):
        factors[chunk].index(slot).store(scales[chunk] * inverse)
    factors[len(scales)].index(slot).store(exponent.to(gl.float32))
    factors[len(scales) + 1].index(slot).store(inverse)


@gluon.jit
def score_role(call, start, keys, handoff, SPEC: gl.constexpr):
    ACC_LAYOUT: gl.constexpr = hopper.wgmma_layout(SPEC.block_m)
    buffers = keys.latent + keys.rope
    query_tiles = _allocate_queries(call, buffers, SPEC)
    unused = gl.zeros([SPEC.block_n, SPEC.block_m], gl.float32, ACC_LAYOUT)

    cursor, turn = await_start(start, SPEC), 0
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        scale = _stage_queries(call, segment, _indexed(query_tiles, opaque_zero(turn)), SPEC)[None, :]
        for step in range(segment.steps):
            queries = _indexed(query_tiles, opaque_zero(turn))
            slot = consumer_wait(keys.pipeline, turn)
            if (SPEC.format == "native" or SPEC.format == "fp8_block") and step >= producer.tma_steps(
                call, segment, SPEC
            ):
                fence_async_shared()
            if SPEC.format == "native":
                scores = _native_scores(buffers, slot, queries, unused)
            elif SPEC.format == "fp8":
                scores = _fp8_scores(buffers, slot, queries, unused)
            else:
                scales = _block_scales(keys.scales[0].index(slot), gl.SliceLayout(1, ACC_LAYOUT))
                scores = _block_scores(keys, slot, queries, unused, scales)

            handoff_slot = hopper.producer_acquire(handoff.scores_ready, turn)
            if SPEC.format == "fp8_block":
                _store_block_factors(scales, handoff.factors, handoff_slot)
            handoff.scores.index(handoff_slot).store((scores * scale).permute((1, 0)))
            producer_commit(handoff.scores_ready, handoff_slot)
            turn += 1


@gluon.jit
def softmax_role(call, start, handoff, SPEC: gl.constexpr):
    """Reads the scores with each row inside one warp, where WGMMA had spread it over four."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ROW_LAYOUT)
    BY_TOKEN: gl.constexpr = gl.SliceLayout(0, ROW_LAYOUT)
    CHUNKS: gl.constexpr = len(handoff.weights)
    rows = gl.arange(0, SPEC.block_m, BY_ROW)
    cursor, turn = await_start(start, SPEC), 0
    descend = common.queries_descend(call, scan_lanes())
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        limits = common.key_limits(call, segment, rows) - segment.begin
        row_max = gl.full([SPEC.block_m], softmax.LOWEST, gl.float32, BY_ROW)
        row_sum = gl.zeros_like(row_max) + common.initial_sum(call, segment, descend, page_lanes(SPEC), SPEC)

        for step in range(segment.steps):
            slot = consumer_wait(handoff.scores_ready, turn)
            scores = common.capped(call, handoff.scores.index(slot).load(ROW_LAYOUT), SPEC)
            if SPEC.format == "fp8_block":
                scores += handoff.factors[CHUNKS].index(slot).load(BY_TOKEN)[None, :]
            seen = gl.arange(0, SPEC.block_n, BY_TOKEN)[None, :] < (limits - step * SPEC.block_n)[:, None]
            row_max, decay, weights = softmax.step(gl.where(seen, scores, -float("inf")), row_max)

            terms, scaled = weights, (weights,)
            if SPEC.format == "fp8_block":
                terms, scaled = weights * handoff.factors[CHUNKS + 1].index(slot).load(BY_TOKEN)[None, :], ()
                for chunk in gl.static_range(CHUNKS):
                    scaled += (weights * handoff.factors[chunk].index(slot).load(BY_TOKEN)[None, :],)
            for chunk in gl.static_range(CHUNKS):
                handoff.weights[chunk].index(slot).store(scaled[chunk].to(handoff.weights[0].dtype))
            handoff.decays.index(slot).store(decay)
            row_sum = row_sum * decay + gl.sum(terms, 1)
            if step == segment.steps - 1:
                handoff.inverse_sums.index(slot).store(split_kv.inverse(row_sum))
            fence_async_shared()  # the tensor cores read what ordinary stores have written
            producer_commit(handoff.weights_ready, slot)
            turn += 1
        split_kv.store_lse(call, segment, rows, row_max + gl.log2(row_sum), SPEC)


@gluon.jit
def _decayed(out, handoff, slot):
    decay, decayed = handoff.decays.index(slot).load(gl.SliceLayout(0, out[0].type.layout))[None, :], ()
    for chunk in gl.static_range(len(out)):
        decayed += (out[chunk] * decay,)
    return decayed


@gluon.jit
def _add_values(out, buffers, buffer_slot, handoff, turn):
    """out [columns, rows] = out × decay + values × weights."""
    slot = consumer_wait(handoff.weights_ready, turn)
    out, weights, pending = _decayed(out, handoff, slot), handoff.weights[0].index(slot).permute((1, 0)), ()
    for chunk in gl.static_range(len(out)):
        values = buffers[chunk].index(buffer_slot).permute((1, 0))
        pending += (warpgroup_mma(values, weights, out[chunk], is_async=True),)
    return warpgroup_mma_wait(0, deps=pending)


@gluon.jit
def _add_fp8_values(out, keys, handoff, turn):
    """`_add_values` for FP8. During one chunk's WGMMA, the next is upcast and the one after that is loaded."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, out[0].type.layout, 2)
    key_slot = consumer_wait(keys.pipeline, turn)
    packed = keys.latent[0].index(key_slot).permute((1, 0)).load(OPERAND)
    ahead = keys.latent[1].index(key_slot).permute((1, 0)).load(OPERAND)
    upcast = unpack.upcast_values(packed)
    slot = consumer_wait(handoff.weights_ready, turn)
    out, pending = _decayed(out, handoff, slot), ()
    for chunk in gl.static_range(len(out)):
        if chunk > 0:
            packed, previous = ahead, upcast
            if chunk + 1 < len(out):
                ahead = keys.latent[chunk + 1].index(key_slot).permute((1, 0)).load(OPERAND)
            upcast = unpack.upcast_values(packed)
        weights = handoff.weights[chunk % len(handoff.weights)].index(slot).permute((1, 0))
        pending += (warpgroup_mma(upcast, weights, out[chunk], is_async=True),)
        if chunk > 0:
            warpgroup_mma_wait(1, deps=[previous])  # frees that chunk's registers
    return warpgroup_mma_wait(0, deps=pending + (upcast,))[: len(out)]


@gluon.jit
def _store(outputs, out, factor, count, SPEC: gl.constexpr):
    DTYPE: gl.constexpr = outputs.dtype.element_ty
    for chunk in gl.static_range(len(out)):
        tile = unpack.true_order((out[chunk] * factor[None, :]).to(DTYPE).permute((1, 0)), SPEC.format)
        tile = gl.convert_layout(tile, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
        rows = gl.arange(0, SPEC.block_m, gl.SliceLayout(1, tile.type.layout))[:, None]
        columns = chunk * CHUNK + gl.arange(0, CHUNK, gl.SliceLayout(0, tile.type.layout))[None, :]
        gl.store(outputs + rows * SPEC.latent + columns, tile, rows < count)


@gluon.jit
def epilogue(call, segment, handoff, turn, out, value_scale, STORE: gl.constexpr, SPEC: gl.constexpr):
    """Normalises `out`, and stores it as the result or as a partial result. `turn` is the next segment's first."""
    factor = handoff.inverse_sums.index((turn - 1) % SLOTS).load(gl.SliceLayout(0, out[0].type.layout))
    consumer_release(handoff.weights_ready, (turn - 1) % SLOTS)
    count = split_kv.row_count(call, segment)
    if segment.steps == segment.tiles:
        outputs = call.tensors.out + split_kv.first_output_row(call, segment) * SPEC.latent
        STORE(outputs, out, factor if value_scale is None else factor * value_scale, count, SPEC)
    else:
        if SPEC.partial_scales > 0:
            rows, peaks = gl.arange(0, SPEC.block_m, factor.type.layout), split_kv.row_peaks(out, 0)
            factor = split_kv.scale_partial(call, segment, rows, peaks, factor, 0, SPEC)
        STORE(split_kv.own_partial_rows(call, segment, SPEC)[0], out, factor, count, SPEC)


@gluon.jit
def accumulate_role(call, start, keys, handoff, SPEC: gl.constexpr):
    ACC_LAYOUT: gl.constexpr = hopper.wgmma_layout(SPEC.block_m)
    cursor, turn = await_start(start, SPEC), 0
    value_scale = common.value_scale(call, SPEC)
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        out = ()
        for _chunk in gl.static_range(len(keys.latent)):
            out += (gl.zeros([CHUNK, SPEC.block_m], gl.float32, ACC_LAYOUT),)

        for step in range(segment.steps):
            if SPEC.format == "native":
                out = _add_values(out, keys.latent, turn % SPEC.stages, handoff, turn)
            else:
                out = _add_fp8_values(out, keys, handoff, turn)
            consumer_release(keys.pipeline, turn % SPEC.stages)
            if step < segment.steps - 1:
                consumer_release(handoff.weights_ready, turn % SLOTS)
            turn += 1

        if segment.steps > 0:
            epilogue(call, segment, handoff, turn, out, value_scale, _store, SPEC)


@gluon.jit
def mla_decode_swap_ab(call, SPEC: gl.constexpr):
    start, keys = producer.allocate_start(), producer.allocate_keys(call, CHUNK, 1, SPEC)
    handoff = _allocate_handoff(keys, SPEC)
    gl.warp_specialize(
        [
            (accumulate_role, (call, start, keys, handoff, SPEC)),
            (producer.producer_role, (call, start, keys, SPEC)),
            (softmax_role, (call, start, handoff, SPEC)),
            (score_role, (call, start, keys, handoff, SPEC)),
        ],
        [4, 4, 4],
        SPEC.registers,
    )
