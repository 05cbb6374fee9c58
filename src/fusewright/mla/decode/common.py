"""Device functions of every decode kernel, in Triton or Gluon: addresses, scales, and checks on the indices."""

import triton
import triton.language as tl

from fusewright.device.softmax import LOG2_E
from fusewright.device.split_kv import quotient


@triton.jit
def query_rows(call, segment, rows):
    """A pointer to each of the M-block's query rows."""
    rows += segment.first_row
    token = quotient(rows, call.sizes.heads)
    token, head = segment.first_query + token, rows - token * call.sizes.heads
    offsets = token.to(tl.int64) * call.strides.q_token + head.to(tl.int64) * call.strides.q_head
    return call.tensors.q + segment.request.to(tl.int64) * call.strides.q_request + offsets


@triton.jit
def key_limits(call, segment, rows):
    """The end of the keys that each of the M-block's rows sees."""
    later_queries = segment.queries - 1 - quotient(segment.first_row + rows, call.sizes.heads)
    return segment.end - tl.maximum(later_queries, 0) * call.sizes.causal


@triton.jit
def key_pages(call, segment, tokens, SPEC: tl.constexpr):
    """Each token's page, clamped into the cache, and its row there. Without a table, a request has one page."""
    pages, in_page = segment.request, tokens.to(tl.uint32)
    if call.tensors.table is not None:
        row = call.tensors.table + segment.request.to(tl.int64) * call.sizes.table_row
        entries = (in_page // SPEC.page_size).to(tl.int64) * call.strides.table_column
        pages = tl.load(row + entries, tokens < segment.end, 0)
        pages, in_page = tl.minimum(tl.maximum(pages, 0), call.sizes.pages - 1), in_page % SPEC.page_size
    return pages.to(tl.uint32).to(tl.int64), in_page.to(tl.int64)


@triton.jit
def key_rows(call, pages, in_page, SPEC: tl.constexpr):
    """Byte pointers to each token's latent part and to its RoPE part."""
    BYTES: tl.constexpr = tl.pointer_type(tl.uint8)
    strides = call.strides
    latent = call.tensors.data.to(BYTES) + (pages * strides.data_page + in_page * strides.data_token)
    if call.tensors.rope is not None:
        rope = call.tensors.rope.to(BYTES) + (pages * strides.rope_page + in_page * strides.rope_token)
    else:
        QUARTERS: tl.constexpr = 8 if SPEC.format == "native" else 2 if SPEC.format == "mxfp4" else 4
        SCALES: tl.constexpr = SPEC.latent // 32 if SPEC.format == "fp8_block" else 0
        rope = latent + tl.cast(strides.data_column, tl.int64) * (SPEC.latent * QUARTERS // 4 + SCALES)
    return latent, rope


@triton.jit
def scale_rows(call, pages, in_page):
    """A pointer to each token's MXFP4 scales."""
    return call.tensors.scale + (pages * call.sizes.scale_page + in_page * call.strides.scale_token)


@triton.jit
def value_scale(call, SPEC: tl.constexpr):
    scale = 1.0
    if SPEC.format == "fp8":
        scale = tl.load(call.tensors.scale)
    return scale


@triton.jit
def score_scale(call, SPEC: tl.constexpr):
    """Turns a dot product of stored numbers into a score in base 2."""
    scale = call.sizes.sm_scale * LOG2_E * value_scale(call, SPEC)
    if call.tensors.q_scale is not None:
        scale *= tl.load(call.tensors.q_scale)
    return scale


@triton.jit
def capped(call, scores, SPEC: tl.constexpr):
    """Applies the soft cap, if there is one, to scores in base 2."""
    if SPEC.capped:
        cap = call.sizes.soft_cap * LOG2_E
        x = scores * (1.0 / cap)
        # Near 0 the closed form cancels, by an amount that a large cap would magnify.
        series = x + x * x * x * (x * x * (2 / 15) - 1 / 3)
        scores = cap * tl.where(tl.abs(x) < 0.1, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))
    return scores


@triton.jit
def _outside(values, most):
    return (values < 0) | (values > most)


@triton.jit
def queries_descend(call, lanes):
    """Whether `qo_indptr` descends anywhere. Requests may then share output rows, so all of them count as invalid."""
    descend = False
    if call.tensors.qo_indptr is not None:
        found = lanes * 0
        for first in range(0, call.sizes.requests, lanes.shape[0]):
            offsets, real = call.tensors.qo_indptr + first + lanes, first + lanes < call.sizes.requests
            found |= (tl.load(offsets, real, 0) > tl.load(offsets + 1, real, 0)).to(tl.int32)
        descend = tl.max(found, 0) != 0
    return descend


@triton.jit
def _extent_is_invalid(call, request, SPEC: tl.constexpr):
    tensors, sizes = call.tensors, call.sizes
    if tensors.qo_indptr is None:
        end = tl.load(tensors.lengths + request)
        invalid = _outside(end, sizes.capacity)
        if tensors.starts is not None:
            invalid |= _outside(tl.load(tensors.starts + request), end)
    else:
        real = request < sizes.requests
        begin, end = tl.load(tensors.lengths + request, real, 0), tl.load(tensors.lengths + request + 1, real, 0)
        invalid = _outside(begin, end) | (end > quotient(sizes.capacity, SPEC.page_size))
        invalid |= tl.load(tensors.qo_indptr + request, request == 0, 0) != 0
        invalid |= tl.load(tensors.qo_indptr + request + 1, real, 0) > sizes.queries
        if tensors.last_page_lengths is not None:
            invalid |= _outside(tl.load(tensors.last_page_lengths + request, real, 0), SPEC.page_size)
    return invalid


@triton.jit
def _a_page_is_invalid(call, segment, lanes, SPEC: tl.constexpr):
    end = tl.minimum(segment.begin + segment.steps * SPEC.block_n, segment.end)
    stop = tl.where(end > segment.begin, quotient(end - 1, SPEC.page_size) + 1, 0)
    row = call.tensors.table + segment.request.to(tl.int64) * call.sizes.table_row
    found = lanes * 0
    for first in range(quotient(segment.begin, SPEC.page_size), stop, lanes.shape[0]):
        entries = first + lanes
        pages = tl.load(row + entries.to(tl.int64) * call.strides.table_column, entries < stop, 0)
        found |= _outside(pages, call.sizes.pages - 1).to(tl.int32)
    return tl.max(found, 0) != 0


@triton.jit
def is_invalid(call, segment, descend, lanes, SPEC: tl.constexpr):
    """Whether the segment depends on an index that was clamped. `descend` is from `queries_descend`."""
    invalid = _extent_is_invalid(call, segment.request, SPEC) | descend
    if call.tensors.table is not None:
        invalid |= _a_page_is_invalid(call, segment, lanes, SPEC)
    return invalid


@triton.jit
def initial_sum(call, segment, descend, lanes, SPEC: tl.constexpr):
    """Where the sum of weights starts: 0, or NaN, which reaches the output and the LSE, also through the combine."""
    return tl.where(is_invalid(call, segment, descend, lanes, SPEC), float("nan"), 0.0)
