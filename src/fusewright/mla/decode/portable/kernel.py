"""MLA decode in Triton, for any GPU, format, width and strides.

A block takes 16 or 32 query rows, and tiles of 16 or 32 keys, with the columns in chunks of 128.
"""

import triton
import triton.language as tl

from fusewright.device import softmax, split_kv
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.split_kv import MAX_BLOCK_SPLITS, SCAN, STRIP
from fusewright.formats.device import decode_e2m1, decode_e4m3, decode_e4m3fnuz, decode_e8m0
from fusewright.mla.decode import common
from fusewright.mla.decode.entry import entry_point

CHUNK = tl.constexpr(128)  # also the columns under one scale of "fp8_block"


@triton.constexpr_function
def _chunks(columns):
    return -(-columns // 128)


@triton.constexpr_function
def _chunk_width(columns, chunk):
    return min(128, max(32, 1 << (columns - 128 * chunk - 1).bit_length()))


@triton.jit
def _load_chunk(rows, live, stride, FIRST: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr):
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + columns.to(tl.int64) * stride, live[:, None] & (columns < END), 0)


@triton.jit
def _load_queries(rows, live, COLUMNS: tl.constexpr, SPEC: tl.constexpr):
    chunks = ()
    for chunk in tl.static_range(_chunks(COLUMNS)):
        values = _load_chunk(rows, live, 1, chunk * CHUNK, _chunk_width(COLUMNS, chunk), COLUMNS)
        if values.dtype == tl.uint8:
            values = decode_e4m3fnuz(values) if SPEC.fnuz_queries else decode_e4m3(values, SPEC.has_fp8)
            values = values.to(tl.bfloat16)
        chunks += (values,)
    return chunks


@triton.jit
def _load_keys(
    call, rows, scales, live, stride,
    chunk: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    """One chunk of each row, exactly, in 16 bits. The scales of the two FP8 formats are left out."""
    WIDTH: tl.constexpr = _chunk_width(COLUMNS, chunk)
    FIRST: tl.constexpr = chunk * CHUNK
    if FORMAT == "native":
        keys = _load_chunk(rows.to(call.tensors.data.dtype), live, stride, FIRST, WIDTH, COLUMNS)
    elif FORMAT == "mxfp4":
        codes = _load_chunk(rows, live, stride, FIRST // 2, WIDTH // 2, COLUMNS // 2)
        # Not by `tl.join`: after one, Triton lays operands out for sums of 32 terms, and gets those of 16 wrong.
        nibbles = codes[:, :, None] >> (4 * tl.arange(0, 2)).to(tl.uint8)[None, None, :]
        blocks = decode_e2m1(nibbles).reshape(SPEC.block_n, WIDTH // 32, 32)
        exponents = _load_chunk(scales, live, call.strides.scale_column, FIRST // 32, WIDTH // 32, COLUMNS // 32)
        keys = (blocks * decode_e8m0(exponents)[:, :, None]).to(tl.bfloat16).reshape(SPEC.block_n, WIDTH)
    elif FORMAT == "bf16_bytes":  # which may be unaligned
        pairs = _load_chunk(rows, live, stride, 2 * FIRST, 2 * WIDTH, 2 * COLUMNS).reshape(SPEC.block_n, WIDTH, 2)
        low, high = tl.split(pairs.to(tl.uint16))
        keys = (low | high << 8).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        bits = _load_chunk(rows, live, stride, FIRST, WIDTH, COLUMNS)
        keys = decode_e4m3fnuz(bits) if SPEC.fnuz_keys else decode_e4m3(bits, SPEC.has_fp8)
        if FORMAT == "fp8_block" or call.tensors.q.dtype.element_ty != tl.float16:
            keys = keys.to(tl.bfloat16)
    return keys


@triton.jit
def _block_scales(rows, live, stride, FIRST: tl.constexpr):
    parts = _load_chunk(rows, live, stride, FIRST, 4, FIRST + 4).to(tl.uint32) << 8 * tl.arange(0, 4)[None, :]
    return tl.sum(parts, 1).to(tl.float32, bitcast=True)[None, :]


@triton.jit
def _two_terms(values):
    high = values.to(tl.float32).to(tl.bfloat16)
    return high, (values.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _scores(q, keys):
    if q.dtype == keys.dtype:
        scores = tl.dot(q, tl.trans(keys))
    elif q.dtype == tl.float16:  # two bf16 terms hold an fp16 exactly
        high, low = _two_terms(q)
        scores = tl.dot(high, tl.trans(keys), tl.dot(low, tl.trans(keys)))
    else:
        high, low = _two_terms(keys)
        scores = tl.dot(q, tl.trans(high), tl.dot(q, tl.trans(low)))
    return scores


@triton.jit
def _attend(call, segment, descend, SPEC: tl.constexpr):
    """The unnormalised output in chunks, with each row's largest score and sum of weights."""
    strides = call.strides
    ROPE_FORMAT: tl.constexpr = "bf16_bytes" if SPEC.format == "fp8_block" else SPEC.format
    rows = tl.arange(0, SPEC.block_m)
    q_rows, real = common.query_rows(call, segment, rows), rows < split_kv.row_count(call, segment)
    q_latent = _load_queries(q_rows, real, SPEC.latent, SPEC)
    q_rope = _load_queries(q_rows + SPEC.latent, real, SPEC.rope, SPEC)
    limits, scale = common.key_limits(call, segment, rows), common.score_scale(call, SPEC)
    row_max = tl.full([SPEC.block_m], softmax.LOWEST, tl.float32)
    row_sum = tl.zeros_like(row_max) + common.initial_sum(call, segment, descend, tl.arange(0, SCAN), SPEC)
    out = ()
    for chunk in tl.static_range(_chunks(SPEC.latent)):
        out += (tl.zeros([SPEC.block_m, _chunk_width(SPEC.latent, chunk)], tl.float32),)

    for step in range(segment.steps):
        tokens = segment.begin + step * SPEC.block_n + tl.arange(0, SPEC.block_n)
        live = tokens < segment.end
        pages, in_page = common.key_pages(call, segment, tokens, SPEC)
        latent, rope = common.key_rows(call, pages, in_page, SPEC)
        scales, rope_scales = latent, rope
        if SPEC.format == "mxfp4":
            scales = common.scale_rows(call, pages, in_page)
            rope_scales = scales + tl.cast(strides.scale_column, tl.int64) * (SPEC.latent // 32)

        scores = tl.zeros([SPEC.block_m, SPEC.block_n], tl.float32)
        values, factors = (), ()
        for chunk in tl.static_range(_chunks(SPEC.latent)):
            keys = _load_keys(call, latent, scales, live, strides.data_column, chunk, SPEC.latent, SPEC.format, SPEC)
            values += (keys,)
            if SPEC.format == "fp8_block":
                factors += (_block_scales(latent, live, strides.data_column, SPEC.latent + 4 * chunk),)
            else:
                factors += (1.0,)
            scores += _scores(q_latent[chunk], values[chunk]) * factors[chunk]
        for chunk in tl.static_range(_chunks(SPEC.rope)):
            keys = _load_keys(call, rope, rope_scales, live, strides.rope_column, chunk, SPEC.rope, ROPE_FORMAT, SPEC)
            scores += _scores(q_rope[chunk], keys)

        scores = tl.where(tokens[None, :] < limits[:, None], common.capped(call, scores * scale, SPEC), -float("inf"))
        row_max, decay, weights = softmax.step(scores, row_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        updated = ()
        for chunk in tl.static_range(_chunks(SPEC.latent)):
            total = out[chunk] * decay[:, None]
            if SPEC.format == "fp8_block":  # with a scale in it, even the largest weight would be rounded
                rounded, rest = _two_terms(weights * factors[chunk])
                total = tl.dot(rest, values[chunk], total)
            else:
                rounded = weights.to(values[chunk].dtype)
            updated += (tl.dot(rounded, values[chunk], total),)
        out = updated
    return out, row_max, row_sum


@triton.jit
def _store(outputs, out, factor, count, SPEC: tl.constexpr):
    rows = tl.arange(0, SPEC.block_m)
    for chunk in tl.static_range(_chunks(SPEC.latent)):
        columns = chunk * CHUNK + tl.arange(0, _chunk_width(SPEC.latent, chunk))[None, :]
        inside = (rows < count)[:, None] & (columns < SPEC.latent)
        tl.store(outputs + rows[:, None] * SPEC.latent + columns, out[chunk] * factor[:, None], inside)


@triton.jit
def mla_decode_portable(call, SPEC: tl.constexpr):
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    cursor = split_kv.locate(call, tl.arange(0, SCAN), SPEC)[0]
    descend = common.queries_descend(call, tl.arange(0, SCAN))
    while split_kv.has_work(cursor):
        segment, cursor = split_kv.advance(call, cursor, SPEC)
        out, row_max, row_sum = _attend(call, segment, descend, SPEC)
        split_kv.store_lse(call, segment, tl.arange(0, SPEC.block_m), row_max + tl.log2(row_sum), SPEC)
        factor, count = split_kv.inverse(row_sum), split_kv.row_count(call, segment)
        if segment.steps == segment.tiles:
            outputs = call.tensors.out + split_kv.first_output_row(call, segment) * SPEC.latent
            _store(outputs, out, factor * common.value_scale(call, SPEC), count, SPEC)
        else:
            if SPEC.partial_scales > 0:
                peaks = tl.zeros_like(factor)
                for chunk in tl.static_range(len(out)):  # the last may be narrower
                    peaks = tl.maximum(peaks, split_kv.row_peaks((out[chunk],), 1))
                factor = split_kv.scale_partial(call, segment, tl.arange(0, SPEC.block_m), peaks, factor, 0, SPEC)
            _store(split_kv.own_partial_rows(call, segment, SPEC)[0], out, factor, count, SPEC)


@triton.jit
def _combine_axes(BLOCK_SPLITS: tl.constexpr, SPEC: tl.constexpr):
    strips, splits = tl.arange(0, MAX_BLOCK_SPLITS // BLOCK_SPLITS)[:, None], tl.arange(0, BLOCK_SPLITS)[None, :]
    return strips, splits, tl.arange(0, STRIP)[None, None, :]


@triton.jit
def mla_combine_portable(call, SPEC: tl.constexpr):
    split_kv.combine(call, tl.arange(0, SCAN), _combine_axes, common.value_scale, SPEC)


entry = entry_point(triton.jit)
