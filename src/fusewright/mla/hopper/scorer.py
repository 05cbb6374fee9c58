"""The warp role of the narrow kernel that multiplies keys by queries. All that depends on how keys are packed."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusewright.mla import addressing, schedule
from fusewright.mla.hopper import unpack
from fusewright.mla.hopper.loader import first_cursor
from fusewright.runtime.hopper import acquire, barrier, product_layout, publish, release, reserve, tile_layout

CHUNK = gl.constexpr(128)
ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # a row lies within one warp


class Handoff(NamedTuple):
    """What the scorer leaves for the accumulator."""

    scores: Any  # [slots, rows, tokens], in base 2
    latent: Any  # a buffer for each chunk: the loader's, or for "mxfp4" an expanded copy
    factors: Any  # "fp8_block": a buffer [slots, tokens] for each chunk, and one for the sum of weights
    ring: Any


@gluon.constexpr_function
def _format(spec, chunk):
    return "native" if spec.format == "fp8_block" and chunk * 128 >= spec.latent else spec.format


@gluon.jit
def _allocate_queries(call, keys, SPEC: gl.constexpr):
    """For each chunk a tuple of tiles. bf16 keys take fp16 queries as two bf16 terms, which loses nothing."""
    buffers, tiles = keys.latent + keys.rope, ()
    for chunk in gl.static_range(len(buffers)):
        tiles += (_allocate_query(call, buffers[chunk], CHUNK if chunk < len(keys.latent) else SPEC.rope, SPEC),)
    return tiles


@gluon.jit
def _allocate_query(call, buffer, COLUMNS: gl.constexpr, SPEC: gl.constexpr):
    WIDENED: gl.constexpr = gl.bfloat16 if SPEC.format == "mxfp4" else gl.float16
    DTYPE: gl.constexpr = WIDENED if buffer.dtype.is_int16() else buffer.dtype
    terms = ()
    for _ in gl.static_range(2 if DTYPE.is_bf16() and call.tensors.q.dtype.element_ty.is_fp16() else 1):
        terms += (gl.allocate_shared_memory(DTYPE, [SPEC.rows, COLUMNS], tile_layout(COLUMNS)),)
    return terms


@gluon.jit
def _powers_above(peaks, LEAST: gl.constexpr):
    """The exponent of a power of two above each peak, with that power's inverse."""
    exponent = gl.minimum(gl.maximum((peaks.to(gl.int32, bitcast=True) >> 23) - 126, LEAST), 126)
    return exponent, ((127 - exponent) << 23).to(gl.float32, bitcast=True)


@gluon.jit
def _stage_queries(call, segment, tiles, SPEC: gl.constexpr):
    """Puts the group's queries into shared memory. Returns what each row's products are to be multiplied by."""
    rows = gl.arange(0, SPEC.rows, gl.SliceLayout(1, ROW_LAYOUT))
    source, real = addressing.query_rows(call, segment, rows), rows < addressing.row_count(call, segment)
    chunks = ()
    for chunk in gl.static_range(len(tiles)):
        columns = chunk * CHUNK + gl.arange(0, tiles[chunk][0].shape[1], gl.SliceLayout(0, ROW_LAYOUT))
        chunks += (gl.load(source[:, None] + columns[None, :], real[:, None], 0.0),)

    scale = gl.full([SPEC.rows], 1.0, gl.float32, gl.SliceLayout(0, product_layout(SPEC.rows)))
    NORMALISED: gl.constexpr = chunks[0].dtype.is_bf16() and tiles[0][0].dtype.is_fp16()
    if NORMALISED:  # bf16 outranges fp16, so each row is brought to just under 2^15
        peaks = gl.zeros([SPEC.rows], gl.float32, gl.SliceLayout(1, ROW_LAYOUT))
        for chunk in gl.static_range(len(tiles)):
            peaks = gl.maximum(peaks, gl.max(gl.abs(chunks[chunk].to(gl.float32)), 1))
        _, inverse = _powers_above(peaks, -100)
        inverse *= 32768.0
        scale = gl.convert_layout(1.0 / inverse, scale.type.layout)
    for chunk in gl.static_range(len(tiles)):
        q = chunks[chunk]
        if NORMALISED:
            q = q.to(gl.float32) * inverse[:, None]
        elif q.dtype != tiles[chunk][0].dtype:
            q = q.to(gl.float16).to(gl.float32)
        q = unpack.query_order(q, _format(SPEC, chunk))
        tiles[chunk][0].store(q.to(tiles[chunk][0].dtype))
        if len(tiles[chunk]) == 2:
            tiles[chunk][1].store((q - q.to(gl.bfloat16).to(gl.float32)).to(gl.bfloat16))
    fence_async_shared()  # the tensor cores read what ordinary stores just wrote
    barrier()
    return scale * addressing.score_scale(call, SPEC)


@gluon.jit
def _multiply(keys, terms, pending, ADD: gl.constexpr):
    for term in gl.static_range(len(terms)):
        pending = warpgroup_mma(keys, terms[term].permute((1, 0)), pending, use_acc=ADD or term > 0, is_async=True)
    return pending


@gluon.jit
def _native_scores(keys, slot, queries, unused):
    buffers, pending = keys.latent + keys.rope, unused
    fence_async_shared()
    for chunk in gl.static_range(len(buffers)):
        pending = _multiply(buffers[chunk].index(slot), queries[chunk], pending, chunk > 0)
    return warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def _packed_scores(keys, slot, queries, unused, handoff, handoff_slot, SPEC: gl.constexpr):
    """Widens each chunk while the tensor cores multiply the one before it."""
    PRODUCT: gl.constexpr = unused.type.layout
    buffers, pending = keys.latent + keys.rope, unused
    for chunk in gl.static_range(len(buffers)):
        if SPEC.format == "fp8":
            widened = unpack.fp8_keys(buffers[chunk].index(slot), PRODUCT)
        else:
            expanded = unpack.expand_mxfp4(buffers[chunk].index(slot), keys.scales[chunk].index(slot))
            if chunk < len(keys.latent):
                handoff.latent[chunk].index(handoff_slot).store(unpack.mxfp4_values(expanded))
            widened = unpack.mxfp4_keys(expanded, PRODUCT)
        pending = _multiply(widened, queries[chunk], pending, chunk > 0)
        if chunk > 0:
            warpgroup_mma_wait(len(queries[chunk]), deps=[operand])  # noqa: F821 (frees that chunk's registers)
        operand = widened
    scores, _ = warpgroup_mma_wait(0, deps=[pending, operand])
    return scores


@gluon.constexpr_function
def _token_layout(chunks):
    """[token, chunk]: a thread has the tokens it has in a product, and all their scales."""
    registers = [[0, 1 << bit] for bit in range(chunks.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, chunks])


@gluon.jit
def _block_scales(buffer, LAYOUT: gl.constexpr):
    scales = buffer.load(_token_layout(buffer.shape[1]))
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
    """Each chunk has a product of its own, which is scaled while the next is under way."""
    PRODUCT: gl.constexpr = unused.type.layout
    scores = unused
    if len(keys.rope) > 0:
        fence_async_shared()
        rope_scores = _multiply(keys.rope[0].index(slot), queries[len(scales)], unused, False)
    for chunk in gl.static_range(len(scales)):
        widened = unpack.fp8_keys(keys.latent[chunk].index(slot), PRODUCT)
        started = _multiply(widened, queries[chunk], unused, False)
        if chunk > 0:
            product, _ = warpgroup_mma_wait(1, deps=[pending, operand])  # noqa: F821
            scores += product * scales[chunk - 1][:, None]
        elif len(keys.rope) > 0:
            scores = warpgroup_mma_wait(1, deps=[rope_scores])
        pending, operand = started, widened
    product, _ = warpgroup_mma_wait(0, deps=[pending, operand])
    return scores + product * scales[len(scales) - 1][:, None]


@gluon.jit
def _fold_block_scales(scores, scales, handoff, slot):
    """Weights times scales must fit fp16. So a token's largest scale joins its score, and leaves the sum again."""
    peaks = gl.abs(scales[0])
    for chunk in gl.static_range(1, len(scales)):
        peaks = gl.maximum(peaks, gl.abs(scales[chunk]))
    exponent, inverse = _powers_above(peaks, -90)
    for chunk in gl.static_range(len(scales)):
        handoff.factors[chunk].index(slot).store(scales[chunk] * inverse)
    handoff.factors[len(scales)].index(slot).store(inverse)
    return scores + exponent.to(gl.float32)[:, None]


@gluon.jit
def score_role(call, keys, handoff, SPEC: gl.constexpr):
    PRODUCT: gl.constexpr = product_layout(SPEC.rows)
    queries = _allocate_queries(call, keys, SPEC)
    unused = gl.zeros([SPEC.tokens, SPEC.rows], gl.float32, PRODUCT)
    cursor, turn = first_cursor(call, SPEC), 0
    while schedule.has_work(call, cursor):
        segment, cursor = schedule.advance(call, cursor, SPEC)
        scale = _stage_queries(call, segment, queries, SPEC)[None, :]
        for _step in range(segment.steps):
            slot = acquire(keys.ring, turn)
            handoff_slot = reserve(handoff.ring, turn) if SPEC.format == "mxfp4" else slot
            if SPEC.format == "native":
                scores = _native_scores(keys, slot, queries, unused)
            elif SPEC.format == "fp8_block":
                scales = _block_scales(keys.scales[0].index(slot), gl.SliceLayout(1, PRODUCT))
                scores = _block_scores(keys, slot, queries, unused, scales)
            else:
                scores = _packed_scores(keys, slot, queries, unused, handoff, handoff_slot, SPEC)

            scores = addressing.capped(call, scores * scale, SPEC)
            if SPEC.format == "fp8_block":
                scores = _fold_block_scales(scores, scales, handoff, slot)
            handoff.scores.index(handoff_slot).store(scores.permute((1, 0)))
            if SPEC.format == "mxfp4":
                fence_async_shared()  # for the expanded values
            publish(handoff.ring, handoff_slot)
            if SPEC.format == "mxfp4":
                release(keys.ring, slot)
            turn += 1
