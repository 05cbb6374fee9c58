"""Device functions of both backends' kernels. They take their indices as arguments, so they serve Triton and Gluon.

Programs work out how to share a batch from its lengths, so a captured graph stays balanced. The tiles of all requests
lie end to end, and are cut into `shares` equal parts. A request that a cut falls in is split. A share has at most two
parts of split requests, and so two slots for partial results: slot 0 for a request that began in an earlier share, and
slot 1 for one that begins in this share and goes on. Where the shares suffice, each request starts a new one.

Keys count from the first that a request's queries see, and so do tiles.
"""

import triton
import triton.language as tl

from fusewright.device.softmax import LOG2_E


@triton.jit
def measure(length, max_length, reach, BLOCK_N: tl.constexpr):
    """Whether a length is valid, the tokens before the first key, the keys, and the tiles, at least one."""
    is_valid = (length >= 0) & (length <= max_length)
    length = tl.where(is_valid, length, 0).to(tl.int32)
    count = tl.minimum(length, reach)
    return is_valid, length - count, count, tl.maximum(divided(count + (BLOCK_N - 1), BLOCK_N), 1)


@triton.jit
def divided(x, by):
    """For numbers that are not negative, which takes fewer instructions."""
    return (x.to(tl.uint32) // tl.cast(by, tl.uint32)).to(tl.int32)


@triton.jit
def _lay_out(lengths, live, max_length, reach, shares, BLOCK_N: tl.constexpr):
    """Each request's tiles, the room that it takes and where that ends, the sum of the room, and a share's size."""
    tiles = tl.where(live, measure(lengths, max_length, reach, BLOCK_N)[3], 0)
    room, total = tiles, tl.sum(tiles, 0)
    size = divided(total + shares - 1, shares)
    if lengths.shape[0] > 1:  # to go on to a second request costs a share as much as a few tiles
        least = size
        for slack in tl.static_range(2, -1, -2):
            whole = divided(tiles + (least + slack - 1), least + slack)
            used = tl.sum(whole, 0)
            size = tl.where(used <= shares, least + slack, size)
            room = tl.where(used <= shares, whole * size, room)
            total = tl.where(used <= shares, used * size, total)
    return tiles, room, tl.cumsum(room, 0), total, size


@triton.jit
def find_share(share, lengths, live, max_length, reach, shares, BLOCK_N: tl.constexpr):
    """The share's first request, its first tile in that request, and how many tiles it has, which may be 0 or less."""
    tiles, room, ends, total, size = _lay_out(lengths, live, max_length, reach, shares, BLOCK_N)
    start = share * size
    is_before = live & (ends <= start) & (lengths.shape[0] > 1)
    request, before = tl.sum(is_before.to(tl.int32), 0), tl.sum(tl.where(is_before, room, 0), 0)
    spare = tl.sum(tl.where(ends == start + size, room - tiles, 0), 0)
    return request, start - before, tl.minimum(size, total - start) - spare


@triton.jit
def find_places(keys, skipped, capacity, RING: tl.constexpr):
    """Where these keys lie among their request's tokens."""
    if RING:
        places = keys + skipped % tl.maximum(capacity, 1)
        places = tl.where(places >= capacity, places - capacity, places)
    else:
        places = keys + skipped
    return places.to(tl.uint32)


@triton.jit
def wide(x):
    """In 64 bits, for a number that is not negative. The product of two such is one instruction."""
    return x.to(tl.int64) if x.dtype.primitive_bitwidth == 64 else x.to(tl.uint32).to(tl.int64)


@triton.jit
def find_offsets(page, places, page_stride, row_stride, PAGE_SIZE: tl.constexpr, UNIT: tl.constexpr):
    return (
        wide(page) * wide(page_stride) + wide(places % PAGE_SIZE if PAGE_SIZE else places) * wide(row_stride)
    ) * UNIT


@triton.jit
def find_rows(in_slot, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """The query token and the head of rows of a slot, which has BLOCK_M rows for each KV head of each block of rows."""
    unit = in_slot.to(tl.uint32) // BLOCK_M
    rows = unit // KV_HEADS * BLOCK_M + in_slot.to(tl.uint32) % BLOCK_M
    return (rows // GROUP).to(tl.int32), (unit % KV_HEADS * GROUP + rows % GROUP).to(tl.int32)


@triton.jit
def fp16_range(largest):
    """The power of two that brings values up to `largest` to the top of fp16's range, and its inverse."""
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 16), 254)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def normalise(peak, total, sink, is_valid):
    """For each row, the factor of its weighted sum and its final maximum and sum. `sink` may be None."""
    gain = 1.0
    if sink is not None:
        sink = sink.to(tl.float32) * LOG2_E
        new_peak = tl.maximum(peak, sink)
        gain, peak = tl.exp2(peak - new_peak), new_peak
        total = total * gain + tl.exp2(sink - peak)
    total = tl.where(is_valid, total, float("nan"))
    return gain / tl.where(total == 0, 1.0, total), peak, total


@triton.jit
def find_split(batch, lengths, requests, max_length, reach, shares, BLOCK_N: tl.constexpr):
    """The split request whose number among those is the third program id: its index, first share and parts, or zeros.

    It may come before `pdl_wait`: the kernel ahead admitted this one after its own wait, so the lengths are final.
    """
    given = tl.load(lengths + batch, batch < requests, other=0, cache_modifier=".cg")
    _, room, ends, _, size = _lay_out(given, batch < requests, max_length, reach, shares, BLOCK_N)
    firsts, lasts = divided(ends - room, size), divided(ends - 1, size)
    is_split = (batch < requests) & (lasts > firsts)
    found = is_split & (tl.cumsum(is_split.to(tl.int32), 0) == tl.program_id(2) + 1)
    request, first = tl.sum(tl.where(found, batch, 0), 0), tl.sum(tl.where(found, firsts, 0), 0)
    return request, first, tl.sum(tl.where(found, lasts - firsts + 1, 0), 0)


@triton.jit
def find_slots(share, is_first, slot_rows):
    """The first row of a part's slot."""
    return (2 * share + is_first) * slot_rows


@triton.jit
def find_results(request, tokens, heads, queries, HEADS: tl.constexpr):
    """Where rows lie in the output, and in the LSE."""
    first = wide(request) * wide(queries) * HEADS
    return first + wide(tokens) * HEADS + wide(heads), first + wide(heads) * wide(queries) + wide(tokens)
