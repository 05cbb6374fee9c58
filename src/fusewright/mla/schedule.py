"""Divides a batch among the GPU's workers, on the GPU, from the actual lengths. Triton and Gluon kernels share it.

Lay the key tiles of all requests end to end. Each worker takes an equal span of that line, so it does whole
requests except at the two ends of its span. There it leaves partial results, at most two, for the merge.
With `pieces`, each request is instead cut by its own length alone, and a worker takes one piece.

Beside the workers lie the groups: each takes `SPEC.rows` of a request's query rows (tokens times heads) over the
same keys. A ragged request with more rows than the groups hold stands on the line several times.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

SCAN = tl.constexpr(128)  # requests measured at a time
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)


class Cursor(NamedTuple):
    request: Any
    offset: Any  # the request's tiles that lie behind
    remaining: Any  # the tiles that this worker has yet to do


class Segment(NamedTuple):
    """The part of one request that one worker does."""

    request: Any
    begin: Any  # its first key
    end: Any  # the end of the request's keys
    tile: Any
    steps: Any
    tiles: Any
    first_query: Any
    queries: Any
    first_row: Any  # among the request's query rows


@triton.jit
def _clamped(values, most):
    return tl.minimum(tl.maximum(values, 0), most).to(tl.int32)


@triton.jit
def _extent(call, request, SPEC: tl.constexpr):
    """The keys and the queries of one request, or of a vector of them, clamped into their tensors."""
    tensors, sizes = call.tensors, call.sizes
    real = request < sizes.requests
    if tensors.qo_indptr is None:
        end = _clamped(tl.load(tensors.lengths + request, real, 0), sizes.capacity)
        begin = end * 0
        if tensors.starts is not None:
            begin = _clamped(tl.load(tensors.starts + request, real, 0), sizes.capacity)
        first_query = end * 0
        queries = tl.where(real, sizes.queries, 0)
    else:
        entries = sizes.capacity // SPEC.page_size
        begin = _clamped(tl.load(tensors.lengths + request, real, 0), entries) * SPEC.page_size
        end = _clamped(tl.load(tensors.lengths + request + 1, real, 0), entries) * SPEC.page_size
        if tensors.last_page_lengths is not None:
            end += _clamped(tl.load(tensors.last_page_lengths + request, real, 0), SPEC.page_size) - SPEC.page_size
        # One more request, without keys, holds the queries that follow the last real one.
        first_query = tl.load(tensors.qo_indptr + request, request <= sizes.requests, sizes.queries)
        first_query = _clamped(first_query, sizes.queries)
        queries = _clamped(tl.load(tensors.qo_indptr + request + 1, real, sizes.queries), sizes.queries)
        queries = tl.maximum(queries - first_query, 0)
    return begin, tl.maximum(begin, end), first_query, queries


@triton.jit
def _tiles_and_laps(call, begin, end, queries, SPEC: tl.constexpr):
    """A request without keys takes one tile, wholly masked, which gives its output of zeros."""
    tiles = tl.maximum(tl.cdiv(end - begin, SPEC.tokens), 1)
    if call.tensors.qo_indptr is None:
        laps = tl.minimum(queries, 1)
    else:
        laps = tl.cdiv(queries * call.sizes.heads, tl.num_programs(0) * SPEC.rows)
    return tiles, laps


@triton.jit
def _costs(call, request, SPEC: tl.constexpr):
    begin, end, _, queries = _extent(call, request, SPEC)
    tiles, laps = _tiles_and_laps(call, begin, end, queries, SPEC)
    return tiles * laps


@triton.jit
def _count(call):
    return call.sizes.requests + (0 if call.tensors.qo_indptr is None else 1)


@triton.jit
def locate(call, lanes, SPEC: tl.constexpr):
    """Where this worker starts, and the length of a span. `lanes` is arange(SCAN)."""
    sizes, worker = call.sizes, tl.program_id(1)
    if sizes.pieces > 0:
        request = sizes.first_request + worker // sizes.pieces
        total = _costs(call, request, SPEC)
        span = tl.maximum(tl.cdiv(total, sizes.pieces), sizes.least_span)
        offset = worker % sizes.pieces * span
        remaining = total - offset
    else:
        costs = _costs(call, lanes, SPEC)
        ends = tl.cumsum(costs, 0)
        total = tl.sum(costs, 0)
        for first in range(SCAN, _count(call), SCAN):
            total += tl.sum(_costs(call, first + lanes, SPEC), 0)
        span = tl.maximum(tl.cdiv(total, tl.num_programs(1)), sizes.least_span)
        offset = worker * span
        remaining = total - offset
        request = tl.sum((ends <= offset).to(tl.int32), 0)
        offset -= tl.sum(tl.where(ends <= offset, costs, 0), 0)
        scanned = request * 0 + SCAN
        while (request == scanned) & (scanned < _count(call)):
            more_costs = _costs(call, scanned + lanes, SPEC)
            passed = tl.cumsum(more_costs, 0) <= offset
            request += tl.sum(passed.to(tl.int32), 0)
            offset -= tl.sum(tl.where(passed, more_costs, 0), 0)
            scanned += SCAN
    return Cursor(request, tl.maximum(offset, 0), tl.minimum(remaining, span)), span


@triton.jit
def has_work(call, cursor):
    return (cursor.remaining > 0) & (cursor.request < _count(call))


@triton.jit
def advance(call, cursor, SPEC: tl.constexpr):
    """The segment at the cursor, and the cursor after it. A request without queries gives no steps."""
    begin, end, first_query, queries = _extent(call, cursor.request, SPEC)
    tiles, laps = _tiles_and_laps(call, begin, end, queries, SPEC)
    lap = 0 if call.tensors.qo_indptr is None else cursor.offset // tiles
    tile = cursor.offset - lap * tiles
    steps = tl.minimum(tl.minimum(tiles - tile, cursor.remaining), tiles * laps)
    first_row = (lap * tl.num_programs(0) + tl.program_id(0)) * SPEC.rows
    begin += tile * SPEC.tokens
    segment = Segment(cursor.request, begin, end, tile, steps, tiles, first_query, queries, first_row)
    done = cursor.offset + steps >= tiles * laps
    request, offset = cursor.request + done.to(tl.int32), tl.where(done, 0, cursor.offset + steps)
    return segment, Cursor(request, offset, cursor.remaining - steps)
