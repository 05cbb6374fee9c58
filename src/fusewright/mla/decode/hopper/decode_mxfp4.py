"""MLA decode for 16 query rows a block over an MXFP4 cache, with A and B swapped, in tiles of 64 keys.

    role (warps)     does                          waits on                        signals
    producer (2)     copies codes                  keys.free                       keys.full
    factor (2)       scales to bf16 factors        keys.free                       keys.full
    score (4 + 4)    dequantizes, S^T = K Q^T      keys.full, scores_ready.free    scores_ready.full
    softmax (4)      the weights P                 keys.full, scores_ready.full    keys.free, weights_ready.full
    accumulate (4)   O^T += V^T P^T, epilogue      weights_ready.full              scores_ready.free

Shared memory at 512 + 64 columns: 61 KiB of codes and factors (3 stages), 128 KiB of the bf16 values that the scorers
leave for the accumulator, 18 KiB of queries and 16 KiB of scores.

A code's bits, moved to a bf16's sign and lowest exponent bits, are 2^-126 of its value. One multiplication by a factor
gives value × scale / GROWTH. A tile with an extreme scale takes two, which are exact for every scale.
Codes are held as int16, so a column is (block, element, byte, nibble). A strip is a buffer's columns that lie in the
same byte, in the order (block, nibble, element), which takes no moves between threads.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusewright.device import hopper, softmax, split_kv
from fusewright.device.hopper import consumer_release, consumer_wait, opaque_zero, producer_commit, tile_layout
from fusewright.device.versions import barrier, reinterpret
from fusewright.mla.decode import common
from fusewright.mla.decode.hopper import decode_swap_ab as swap_ab
from fusewright.mla.decode.hopper import producer
from fusewright.mla.decode.hopper.decode_swap_ab import CHUNK, ROW_LAYOUT, SCORES_LAYOUT, SLOTS
from fusewright.mla.decode.hopper.producer import await_start
from fusewright.mla.decode.nvidia import unpack
from fusewright.mla.decode.nvidia.loads import load_scales, page_lanes, scan_lanes

GROWTH = gl.constexpr(2.0**31)
BIAS = gl.constexpr(126 - 31)  # from a scale's byte to the exponent field of its factor
MIN_ORDINARY, MAX_ORDINARY = gl.constexpr(64), gl.constexpr(159)  # the bytes of 2^-63 and 2^32
BY_TOKEN = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))


class Handoff(NamedTuple):
    """What the scorers and the softmax pass on. Each buffer has SLOTS slots, which the accumulator frees."""

    scores: Any  # [rows, tokens] in base 2, for each scorer
    strips: Any  # the values in bf16, [tokens, 64] each
    scores_ready: Any
    decays: Any
    inverse_sums: Any  # written with a segment's last tile
    weights_ready: Any


@gluon.jit
def _allocate_handoff(SPEC: gl.constexpr):
    scores_ready = hopper.make_pipeline(SLOTS, 2, 1)
    return Handoff(
        swap_ab.allocate_buffers(2, gl.float32, (SPEC.block_m, SPEC.block_n), SCORES_LAYOUT),
        swap_ab.allocate_buffers(SPEC.latent // 64, gl.bfloat16, (SPEC.block_n, 64), tile_layout(64)),
        scores_ready,
        gl.allocate_shared_memory(gl.float32, [SLOTS, SPEC.block_m], hopper.plain_layout(1)),
        gl.allocate_shared_memory(gl.float32, [SLOTS, SPEC.block_m], hopper.plain_layout(1)),
        hopper.Pipeline(hopper.make_barriers(SLOTS, 1), scores_ready.free),
    )


@gluon.jit
def _is_extreme(keys, slot):
    farthest = keys.scales[len(keys.scales) - 1].index(slot).load(gl.BlockedLayout([2], [32], [4], [0]))
    return gl.max(farthest, 0) > MAX_ORDINARY - MIN_ORDINARY


@gluon.jit
def _true_scales(factors):
    """2^-127 is the one scale that bf16 holds as a subnormal. 255 becomes infinity, then NaN."""
    bits = gl.maximum(factors.to(gl.uint16, bitcast=True).to(gl.int32) - (BIAS << 7), 0x40)
    return bits.to(gl.int16).to(gl.bfloat16, bitcast=True)


@gluon.jit
def _tokens(segment, step, SPEC: gl.constexpr):
    return segment.begin + step * SPEC.block_n + gl.arange(0, SPEC.block_n, BY_TOKEN)


@gluon.jit
def _scale_rows(call, segment, step, SPEC: gl.constexpr):
    return common.scale_rows(call, *common.key_pages(call, segment, _tokens(segment, step, SPEC), SPEC))


@gluon.jit
def _load_scales(call, rows, live, FIRST: gl.constexpr, BLOCKS: gl.constexpr):
    return load_scales(call, rows, live, FIRST, BLOCKS, gl.BlockedLayout([1, BLOCKS], [32, 1], [2, 1], [1, 0]))


@gluon.jit
def _prefetch_scales(rows, live):
    asm: gl.constexpr = "{ .reg .pred live; setp.ne.b32 live, $2, 0; @live prefetch.global.L2 [$1]; }"
    gl.inline_asm_elementwise(asm, "=r,l,r", [rows, live.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _store_factors(buffers, slot, scales):
    least = gl.full([scales[0].shape[0]], 127, gl.uint32, BY_TOKEN)
    most = least
    for chunk in gl.static_range(len(scales)):
        buffers[chunk].index(slot).store(((scales[chunk] + BIAS) << 7).to(gl.uint16).to(gl.bfloat16, bitcast=True))
        least = gl.minimum(least, gl.convert_layout(gl.min(scales[chunk], 1), BY_TOKEN, assert_trivial=True))
        most = gl.maximum(most, gl.convert_layout(gl.max(scales[chunk], 1), BY_TOKEN, assert_trivial=True))
    farthest = gl.maximum(least - MIN_ORDINARY, most - MIN_ORDINARY)  # a scale below it wraps round
    buffers[len(scales)].index(slot).store(gl.max(farthest.reshape([2, 32]), 1))


@gluon.jit
def factor_role(call, start, keys, SPEC: gl.constexpr):
    """Turns a tile's scales into bf16 factors, with a thread for each token."""
    cursor, turn = await_start(start, SPEC), 0
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        rows, next_rows = _scale_rows(call, segment, 0, SPEC), _scale_rows(call, segment, 1, SPEC)
        for step in range(segment.steps):
            live, scales = _tokens(segment, step, SPEC) < segment.end, ()
            for chunk in gl.static_range(len(keys.scales) - 1):
                scales += (_load_scales(call, rows, live, 4 * chunk, keys.scales[chunk].shape[2]),)
            rows, next_rows = next_rows, _scale_rows(call, segment, step + 2, SPEC)
            _prefetch_scales(next_rows, (_tokens(segment, step + 2, SPEC) < segment.end) & (step + 2 < segment.steps))
            slot = hopper.producer_acquire(keys.pipeline, hopper.opaque(turn))
            _store_factors(keys.scales, slot, scales)
            producer_commit(keys.pipeline, slot)
            turn += 1


@gluon.constexpr_function
def _strips(scorer, latent, rope):
    """A scorer's (buffer, byte) pairs: one byte of the RoPE columns, which V lacks, then half of the chunks."""
    chunks = latent // CHUNK.value
    own = range(scorer * chunks // 2, (scorer + 1) * chunks // 2)
    return [(chunks, scorer)] * (rope > 0) + [(chunk, byte) for chunk in own for byte in range(2)]


@gluon.jit
def _allocate_query(call, COLUMNS: gl.constexpr, SPEC: gl.constexpr):
    """fp16 queries are two bf16 terms, which loses nothing."""
    terms = ()
    for _ in gl.static_range(2 if call.tensors.q.dtype.element_ty.is_fp16() else 1):
        terms += (gl.allocate_shared_memory(gl.bfloat16, [2, SPEC.block_m, COLUMNS], tile_layout(COLUMNS)),)
    return terms


@gluon.jit
def _allocate_queries(call, keys, SPEC: gl.constexpr):
    """For each of a scorer's strips, its terms. Each is [scorer, rows, columns]."""
    queries = ()
    for strip in gl.static_range(len(keys.rope) + len(keys.latent)):
        queries += (_allocate_query(call, (SPEC.rope if strip < len(keys.rope) else CHUNK) // 2, SPEC),)
    return queries


@gluon.jit
def _stage_queries(call, segment, tiles, scorer, STRIPS: gl.constexpr, SPEC: gl.constexpr):
    rows = gl.arange(0, SPEC.block_m, gl.SliceLayout(1, ROW_LAYOUT))
    source, real = common.query_rows(call, segment, rows), rows < split_kv.row_count(call, segment)
    strips = ()
    for strip in gl.static_range(len(tiles)):
        if strip == 0 or STRIPS[strip][1] == 0:
            columns = gl.arange(0, 2 * tiles[strip][0].shape[2], gl.SliceLayout(0, ROW_LAYOUT))
            q = gl.load(source[:, None] + STRIPS[strip][0] * CHUNK + columns[None, :], real[:, None], 0.0)
            by_byte = gl.split(q.reshape([SPEC.block_m, q.shape[1] // 32, 8, 2, 2]).permute((0, 1, 4, 2, 3)))
        strips += (by_byte[STRIPS[strip][1]].reshape([SPEC.block_m, tiles[strip][0].shape[2]]),)
    for strip in gl.static_range(len(tiles)):
        q = strips[strip]
        if not q.dtype.is_bf16():
            q = q.to(gl.float16).to(gl.float32)
        tiles[strip][0].index(scorer).store(q.to(gl.bfloat16))
        if len(tiles[strip]) == 2:
            tiles[strip][1].index(scorer).store((q - q.to(gl.bfloat16).to(gl.float32)).to(gl.bfloat16))
    fence_async_shared()  # the tensor cores read what ordinary stores just wrote
    barrier()


@gluon.constexpr_function
def _codes_layout(blocks):
    """[token, block, element]: a thread has the tokens that it has in a product, and two elements of every block."""
    registers = [[0, 0, 1], [8, 0, 0]] + [[0, 1 << bit, 0] for bit in range(blocks.bit_length() - 1)]
    lanes = [[0, 0, 2], [0, 0, 4], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], [64, blocks, 8])


@gluon.jit
def _load_codes(keys, BUFFER: gl.constexpr, slot):
    """Returns the codes, and the factor of each."""
    codes, factors = (keys.latent + keys.rope)[BUFFER].index(slot), keys.scales[BUFFER].index(slot)
    factors = factors.load(gl.SliceLayout(2, _codes_layout(factors.shape[1])))
    factors = factors[:, :, None].broadcast_to([64, factors.shape[1], 8]).reshape(codes.shape)
    return codes.load(factors.type.layout), factors


@gluon.jit
def _times(left, right):
    return gl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r", [left, right], gl.bfloat16, True, 2)


@gluon.jit
def _dequantize(codes, factors, BYTE: gl.constexpr, EXTREME: gl.constexpr):
    low, high = unpack.spread_e2m1(codes, BYTE)
    if EXTREME:
        back = gl.full_like(low, 2.0**126)
        low, high, factors = _times(low, back), _times(high, back), _true_scales(factors)
    strip = gl.join(_times(low, factors), _times(high, factors)).reshape([64, codes.shape[1] // 8, 8, 2])
    return strip.permute((0, 1, 3, 2)).reshape([64, 2 * codes.shape[1]])


@gluon.jit
def _qk(keys, handoff, queries, ahead, slot, turn, INDEX: gl.constexpr, EXTREME: gl.constexpr, SPEC: gl.constexpr):
    """While the tensor cores multiply one strip, the next is upcast. `ahead` has the codes of the first."""
    STRIPS: gl.constexpr = _strips(INDEX, SPEC.latent, SPEC.rope)
    ACC_LAYOUT: gl.constexpr = hopper.wgmma_layout(SPEC.block_m)
    pending = gl.zeros([SPEC.block_n, SPEC.block_m], gl.float32, ACC_LAYOUT)
    for strip in gl.static_range(len(queries)):
        upcast = _dequantize(ahead[0], ahead[1], STRIPS[strip][1], EXTREME)
        upcast = gl.convert_layout(upcast, gl.DotOperandLayout(0, ACC_LAYOUT, 2), assert_trivial=True)
        if strip + 1 < len(queries) and STRIPS[strip + 1][1] == 0:
            ahead = _load_codes(keys, STRIPS[strip + 1][0], slot)
        if strip == len(keys.rope):  # as late as possible, since the accumulator frees the slot late
            handoff_slot = hopper.producer_acquire(handoff.scores_ready, turn)
        if strip >= len(keys.rope):
            handoff.strips[2 * STRIPS[strip][0] + STRIPS[strip][1]].index(handoff_slot).store(upcast)
        for term in gl.static_range(len(queries[0])):
            query = queries[strip][term].index(INDEX + opaque_zero(turn)).permute((1, 0))
            pending = warpgroup_mma(upcast, query, pending, use_acc=strip + term > 0, is_async=True)
        if strip > 0:
            warpgroup_mma_wait(len(queries[0]), deps=[operand])  # noqa: F821 (frees that strip's registers)
        operand = upcast
    return warpgroup_mma_wait(0, deps=[pending, operand])[0]


@gluon.jit
def score_role(call, start, keys, handoff, queries, INDEX: gl.constexpr, SPEC: gl.constexpr):
    STRIPS: gl.constexpr = _strips(INDEX, SPEC.latent, SPEC.rope)
    cursor, turn = await_start(start, SPEC), 0
    scale = common.score_scale(call, SPEC)
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        _stage_queries(call, segment, queries, INDEX + opaque_zero(turn), STRIPS, SPEC)
        for _ in range(segment.steps):
            slot = consumer_wait(keys.pipeline, hopper.opaque(turn))
            codes = _load_codes(keys, STRIPS[0][0], slot)
            if _is_extreme(keys, slot):
                scores = _qk(keys, handoff, queries, codes, slot, turn, INDEX, True, SPEC) * scale
            else:
                scores = _qk(keys, handoff, queries, codes, slot, turn, INDEX, False, SPEC) * (scale * GROWTH)
            handoff.scores[INDEX].index(turn & 1).store(scores.permute((1, 0)))
            producer_commit(handoff.scores_ready, turn & 1)
            turn += 1


@gluon.jit
def _weights(handoff, slot, SPEC: gl.constexpr):
    """The weights overwrite their scores, which leaves room for a third stage of keys."""
    halves = reinterpret(
        handoff.scores[0], gl.bfloat16, [2 * SLOTS, SPEC.block_m, SPEC.block_n], tile_layout(SPEC.block_n)
    )
    return halves.index(2 * slot)


@gluon.jit
def softmax_role(call, start, keys, handoff, SPEC: gl.constexpr):
    """The scorers are waiting for the slot, so as little as possible is done while this role holds it."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, ROW_LAYOUT)
    rows, tokens = gl.arange(0, SPEC.block_m, BY_ROW), gl.arange(0, SPEC.block_n, gl.SliceLayout(0, ROW_LAYOUT))
    cursor, turn = await_start(start, SPEC), 0
    descend = common.queries_descend(call, scan_lanes())
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        limits = common.key_limits(call, segment, rows) - segment.begin
        row_max = gl.full([SPEC.block_m], softmax.LOWEST, gl.float32, BY_ROW)
        row_sum = gl.zeros_like(row_max) + common.initial_sum(call, segment, descend, page_lanes(SPEC), SPEC)

        for step in range(segment.steps):
            key_slot = consumer_wait(keys.pipeline, hopper.opaque(turn))
            growth = gl.where(_is_extreme(keys, key_slot), 1.0, GROWTH)
            slot = consumer_wait(handoff.scores_ready, turn)
            scores = handoff.scores[0].index(slot).load(ROW_LAYOUT) + handoff.scores[1].index(slot).load(ROW_LAYOUT)
            # On behalf of the scorers. Its barrier also lets the weights overwrite the scores.
            consumer_release(keys.pipeline, key_slot)
            scores = common.capped(call, scores, SPEC)
            if segment.begin + (step + 1) * SPEC.block_n + segment.queries - 1 > segment.end:
                scores = gl.where(tokens[None, :] < (limits - step * SPEC.block_n)[:, None], scores, -float("inf"))
            row_max, decay, weights = softmax.step(scores, row_max)
            _weights(handoff, slot, SPEC).store((weights * growth).to(gl.bfloat16))
            handoff.decays.index(slot).store(decay)
            if step == segment.steps - 1:
                handoff.inverse_sums.index(slot).store(split_kv.inverse(row_sum * decay + gl.sum(weights, 1)))
            fence_async_shared()  # the tensor cores read what ordinary stores have written, here and in the scorers
            producer_commit(handoff.weights_ready, slot)
            row_sum = row_sum * decay + gl.sum(weights, 1)
            turn += 1
        split_kv.store_lse(call, segment, rows, row_max + gl.log2(row_sum), SPEC)


@gluon.constexpr_function
def _output_layout():
    """A chunk [rows, 128] in its true order, as the threads hold it: each has four neighbouring columns."""
    lanes = [[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [1, 0], [8, 0]], lanes, [[0, 32], [0, 64]], [], [16, 128])


@gluon.jit
def _store(outputs, out, factor, count, SPEC: gl.constexpr):
    rows = gl.arange(0, SPEC.block_m, gl.SliceLayout(1, _output_layout()))[:, None]
    columns = gl.arange(0, CHUNK, gl.SliceLayout(0, _output_layout()))[None, :]
    factor = factor[None, :]
    for chunk in gl.static_range(len(out) // 2):
        tile = gl.join(out[2 * chunk] * factor, out[2 * chunk + 1] * factor).to(outputs.dtype.element_ty)
        # (block, nibble, element, row, byte) becomes (row, block, element, byte, nibble)
        tile = tile.reshape([4, 2, 8, SPEC.block_m, 2]).permute((3, 0, 2, 4, 1)).reshape([SPEC.block_m, CHUNK])
        tile = gl.convert_layout(tile, _output_layout(), assert_trivial=True)
        gl.store(outputs + rows * SPEC.latent + chunk * CHUNK + columns, tile, rows < count)


@gluon.jit
def accumulate_role(call, start, handoff, SPEC: gl.constexpr):
    ACC_LAYOUT: gl.constexpr = hopper.wgmma_layout(SPEC.block_m)
    cursor, turn = await_start(start, SPEC), 0
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        out = ()
        for _strip in gl.static_range(len(handoff.strips)):
            out += (gl.zeros([64, SPEC.block_m], gl.float32, ACC_LAYOUT),)

        for step in range(segment.steps):
            slot = consumer_wait(handoff.weights_ready, turn)
            decay, pending = handoff.decays.index(slot).load(gl.SliceLayout(0, ACC_LAYOUT))[None, :], ()
            weights = _weights(handoff, slot, SPEC).permute((1, 0))
            for strip in gl.static_range(len(out)):
                values = handoff.strips[strip].index(slot).permute((1, 0))
                pending += (warpgroup_mma(values, weights, out[strip] * decay, is_async=True),)
            out = warpgroup_mma_wait(0, deps=pending)
            if step < segment.steps - 1:
                consumer_release(handoff.weights_ready, slot)
            turn += 1

        if segment.steps > 0:
            swap_ab.epilogue(call, segment, handoff, turn, out, None, _store, SPEC)


@gluon.constexpr_function
def _first_twice(registers):
    """The producer and the factor role share a warpgroup, and so a register count."""
    return [registers[0], *registers]


@gluon.jit
def mla_decode_mxfp4(call, SPEC: gl.constexpr):
    start, keys, handoff = (
        producer.allocate_start(),
        producer.allocate_keys(call, CHUNK, 1, SPEC),
        _allocate_handoff(SPEC),
    )
    queries = _allocate_queries(call, keys, SPEC)
    gl.warp_specialize(
        [
            (accumulate_role, (call, start, handoff, SPEC)),
            (factor_role, (call, start, keys, SPEC)),
            (producer.producer_role, (call, start, keys, SPEC)),
            (softmax_role, (call, start, keys, handoff, SPEC)),
            (score_role, (call, start, keys, handoff, queries, 0, SPEC)),
            (score_role, (call, start, keys, handoff, queries, 1, SPEC)),
        ],
        [2, 2, 4, 4, 4],
        _first_twice(SPEC.registers),
    )
