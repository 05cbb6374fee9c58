"""MLA decode for 16 or 32 query rows a block, in tiles of 16 or 32 keys, with mma.sync and cp.async.

There are no warp roles. Each of 4 or 8 warps has a group of the latent columns, in both products, so its share of the
queries and of the output stays in registers, and it unpacks each key once. A step has three phases:

    phase        each warp                                                  then
    score        its columns' share of Q K^T, and RoPE's for 8 tokens       a barrier, which frees the tile's slot
    softmax      refills the slot; adds up the shares for its rows; P       waits for the next tile, with a barrier
    accumulate   O += P V, from the keys that it still has in registers

Shared memory at 512 + 64 columns: for each stage and 16 keys, 18 KiB of 16-bit rows, 9 of FP8, 10.25 of "fp8_block" or
4.5 of MXFP4; and for each 16 rows and 16 keys, 1 KiB of scores for each column group, and 1 for RoPE. That is
83 KiB for the usual block over bf16, 47 over FP8 and 30 over MXFP4.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fusewright.device import softmax, split_kv
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier
from fusewright.mla.decode import common
from fusewright.mla.decode.ampere import layouts, operands, tiles
from fusewright.mla.decode.ampere.operands import LATENT, ROPE
from fusewright.mla.decode.nvidia import unpack
from fusewright.mla.decode.nvidia.loads import page_lanes, scan_lanes


@gluon.jit
def _allocate_scores(GROUPS: gl.constexpr, SPEC: gl.constexpr):
    LAYOUT: gl.constexpr = layouts.shared(3, 4 * SPEC.block_n, 4)
    return gl.allocate_shared_memory(gl.float32, [GROUPS, SPEC.block_m, SPEC.block_n], LAYOUT)


@gluon.jit
def _allocate_weights(DTYPE: gl.constexpr, SPEC: gl.constexpr):
    """In "fp8_block" they hold a scale, so each column group has its own."""
    BLOCKED: gl.constexpr = SPEC.format == "fp8_block"
    SHAPE: gl.constexpr = [SPEC.column_groups, SPEC.block_m, SPEC.block_n] if BLOCKED else [SPEC.block_m, SPEC.block_n]
    return gl.allocate_shared_memory(DTYPE, SHAPE, layouts.shared(len(SHAPE), 2 * SPEC.block_n, 8))


@gluon.jit
def _score(queries, keys, SPEC: gl.constexpr):
    """Each column group's share of the scores."""
    terms, scale = queries
    GROUPS: gl.constexpr = terms[0].shape[0]
    PRODUCT: gl.constexpr = terms[0].type.layout.parent
    keys = keys.reshape([SPEC.block_n, GROUPS, terms[0].shape[2]]).permute((1, 2, 0))
    keys = gl.convert_layout(keys, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)
    shares = gl.zeros([GROUPS, SPEC.block_m, SPEC.block_n], gl.float32, PRODUCT)
    for term in gl.static_range(len(terms)):
        shares = mma_v2(terms[term], keys, shares)
    return shares * scale


@gluon.jit
def _accumulate(out, shared_weights, shared_decay, values, SPEC: gl.constexpr):
    """out × decay + weights × values."""
    GROUPS: gl.constexpr = SPEC.column_groups
    PRODUCT: gl.constexpr = out.type.layout
    if SPEC.format == "fp8_block":
        weights = shared_weights.load(gl.DotOperandLayout(0, PRODUCT, 2))
    else:
        weights = shared_weights.load(gl.SliceLayout(0, gl.DotOperandLayout(0, PRODUCT, 2)))[None, :, :]
        weights = weights.broadcast_to([GROUPS, SPEC.block_m, SPEC.block_n])
    values = values.reshape([SPEC.block_n, GROUPS, SPEC.latent // GROUPS]).permute((1, 0, 2))
    values = gl.convert_layout(values, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)
    decay = shared_decay.load(gl.SliceLayout(1, gl.SliceLayout(0, PRODUCT)))[:, None][None, :, :]
    return mma_v2(weights, values, out * decay)


@gluon.jit
def _attend(call, segment, descend, SPEC: gl.constexpr):
    """The output [column groups, rows, columns of a group], what normalises each row, and its LSE in base 2."""
    GROUPS: gl.constexpr = SPEC.column_groups
    GAIN: gl.constexpr = operands.gain(SPEC.format, SPEC.has_fp8)
    SOFTMAX: gl.constexpr = layouts.softmax(3, SPEC.block_m, SPEC.block_n, gl.num_warps())
    SCORES: gl.constexpr = gl.SliceLayout(0, SOFTMAX)

    # Copies go last: they fill the memory pipeline, and a load behind them waits.
    keys, first_tiles, loaded, queries, shared_shares = tiles.allocate(call, SPEC), (), (), (), ()
    for stage in gl.static_range(SPEC.stages):
        first_tiles += (tiles.find(call, segment, stage, SPEC),)
    for part in gl.static_range(len(keys.words)):
        loaded += (operands.load_queries(call, segment, part, SPEC),)
    if SPEC.format == "mxfp4":
        first_exponents = tiles.load_exponents(call, tiles.find_exponents(call, segment, 0, SPEC), SPEC)
        exponents = tiles.load_exponents(call, tiles.find_exponents(call, segment, 1, SPEC), SPEC)
    for stage in gl.static_range(SPEC.stages):
        tiles.copy(call, first_tiles[stage], keys, stage, SPEC)
    scale = common.score_scale(call, SPEC)
    initial_sum = common.initial_sum(call, segment, descend, page_lanes(SPEC), SPEC)
    for part in gl.static_range(len(keys.words)):
        queries += (operands.query_terms(loaded[part], keys.words[part], part, SPEC),)
        shared_shares += (_allocate_scores(loaded[part].shape[0], SPEC),)
    if SPEC.format == "mxfp4":
        tiles.store_scales(keys, first_exponents)

    shared_weights = _allocate_weights(queries[LATENT][0][0].dtype, SPEC)
    shared_decay = gl.allocate_shared_memory(gl.float32, [SPEC.block_m], layouts.shared(1))
    rows = gl.arange(0, SPEC.block_m, gl.SliceLayout(1, SCORES))
    tokens = gl.arange(0, SPEC.block_n, gl.SliceLayout(0, SCORES))[None, :]
    limits = (common.key_limits(call, segment, rows) - segment.begin)[:, None]
    row_max = gl.full([SPEC.block_m], softmax.LOWEST, gl.float32, rows.type.layout)
    scaled_max, sums = row_max, gl.zeros([SPEC.block_m, SPEC.block_n], gl.float32, SCORES)
    PRODUCT: gl.constexpr = layouts.product(GROUPS, SPEC.block_m, gl.num_warps())
    out, slot = gl.zeros([GROUPS, SPEC.block_m, SPEC.latent // GROUPS], gl.float32, PRODUCT), 0
    async_copy.wait_group(SPEC.stages - 1)

    for step in range(segment.steps):
        next_tile = tiles.find(call, segment, step + SPEC.stages, SPEC)
        if SPEC.format == "mxfp4":
            next_exponents = tiles.find_exponents(call, segment, step + 2, SPEC)
        latent = tiles.load_keys(keys, slot, LATENT, SPEC)
        shares = _score(queries[LATENT], latent, SPEC)
        if SPEC.rope > 0:
            shared_shares[ROPE].store(_score(queries[ROPE], tiles.load_keys(keys, slot, ROPE, SPEC), SPEC))
        if SPEC.format == "fp8_block":
            block_scales = tiles.load_block_scales(keys, slot, SOFTMAX, SPEC)
        shared_shares[LATENT].store(shares)
        barrier()  # the shares are written, and the tile is in registers

        tiles.copy(call, next_tile, keys, slot, SPEC)
        slot = gl.where(slot == SPEC.stages - 1, 0, slot + 1)
        if SPEC.format == "mxfp4":
            tiles.store_scales(keys, exponents)
            exponents = tiles.load_exponents(call, next_exponents, SPEC)
        summands = shared_shares[LATENT].load(SOFTMAX)
        scores = gl.sum(summands * block_scales if SPEC.format == "fp8_block" else summands, 0)
        if SPEC.rope > 0:
            scores += gl.sum(shared_shares[ROPE].load(SOFTMAX), 0)
        if GAIN != 1:
            scores += scores * 0.0  # a NaN key came as an infinity
        scores = common.capped(call, scores * scale, SPEC)
        scores = gl.where(tokens < limits - step * SPEC.block_n, scores, -float("inf"))
        old_max = row_max
        row_max, decay, weights = softmax.step(scores, old_max)
        sums = sums * decay[:, None] + weights
        if SPEC.format == "fp8_block":
            # Weights times scales must fit fp16, so each token moves its largest exponent into its score.
            exponent, inverse = unpack.powers_above(gl.max(gl.abs(block_scales), 0), -125)
            scores = scores - row_max[:, None] + exponent.to(gl.float32)  # a huge score would swallow it
            scaled_max, decay, weights = softmax.step(scores, scaled_max + (old_max - row_max))
            weights = weights[None, :, :] * (block_scales * inverse[None, :, :])
        shared_weights.store(weights.to(shared_weights.dtype))
        shared_decay.store(decay)
        values = operands.as_values(latent, SPEC)
        async_copy.wait_group(SPEC.stages - 1)  # its barrier also covers the weights

        out = _accumulate(out, shared_weights, shared_decay, values, SPEC)

    tiles.finish(keys)
    row_sum = gl.sum(sums, 1) + initial_sum
    factor = split_kv.inverse(row_sum) * (1 / GAIN)
    if SPEC.format == "fp8_block":
        factor *= gl.exp2(scaled_max)
    return out, factor, row_max + gl.log2(row_sum)


@gluon.jit
def _store(outputs, out, count, SPEC: gl.constexpr):
    rows = gl.arange(0, SPEC.block_m, gl.SliceLayout(1, out.type.layout))[:, None]
    columns = gl.arange(0, SPEC.latent, gl.SliceLayout(0, out.type.layout))[None, :]
    gl.store(outputs + rows * SPEC.latent + columns, out.to(outputs.dtype.element_ty), rows < count)


@gluon.jit
def _epilogue(call, segment, out, factor, lse, SPEC: gl.constexpr):
    """Stores the result, or a partial result."""
    split_kv.store_lse(call, segment, gl.arange(0, SPEC.block_m, lse.type.layout), lse, SPEC)
    out, count = operands.true_order(out, SPEC), split_kv.row_count(call, segment)
    factor = gl.convert_layout(factor, gl.SliceLayout(1, out.type.layout))
    if segment.steps == segment.tiles:
        outputs = call.tensors.out + split_kv.first_output_row(call, segment) * SPEC.latent
        _store(outputs, out * (factor * common.value_scale(call, SPEC))[:, None], count, SPEC)
    else:
        if SPEC.partial_scales > 0:
            rows, peaks = gl.arange(0, SPEC.block_m, factor.type.layout), split_kv.row_peaks((out,), 1)
            factor = split_kv.scale_partial(call, segment, rows, peaks, factor, 0, SPEC)
        _store(split_kv.own_partial_rows(call, segment, SPEC)[0], out * factor[:, None], count, SPEC)


@gluon.jit
def mla_decode_ampere(call, SPEC: gl.constexpr):
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    cursor = split_kv.locate(call, scan_lanes(), SPEC)[0]
    descend = common.queries_descend(call, scan_lanes())
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        out, factor, lse = _attend(call, segment, descend, SPEC)
        _epilogue(call, segment, out, factor, lse, SPEC)
