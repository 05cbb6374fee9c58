"""The small kernels that go before and after every backend's backward. Importing this needs Triton."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import packing, tiles
from fusewright.pairformer.attention.tiles import Sizes, ceil_div

PADDING = tl.constexpr(128)  # a multiple of every block of queries
BLOCK = tl.constexpr(64)


class Statistics(NamedTuple):
    """Each is fp32 [batch, rows, heads, queries], padded with zeros."""

    lse_log2: Any
    delta: Any  # the sum of out · d_out


@triton.jit
def start(place, sizes, row):
    """Where a row's statistics begin."""
    return tiles.line(place, sizes, row) * ceil_div(sizes.queries, PADDING) * PADDING


@triton.jit(do_not_specialize=Sizes._fields)
def triangle_attention_statistics(out, lse, d_out, statistics, rows, heads, queries, keys, section, SPEC: tl.constexpr):
    sizes = Sizes(rows, heads, queries, keys, heads)
    place = tiles.locate(tl.program_id(0), sizes, rows, ceil_div(queries, PADDING))
    row, first = place.group, place.block * PADDING
    upstream = tiles.load(d_out, place, row, first, queries, PADDING, SPEC).to(tl.float32)
    result = tiles.load(out, place, row, first, queries, PADDING, SPEC).to(tl.float32)
    own = first + tl.arange(0, PADDING)
    natural = tl.load(lse + tiles.line(place, sizes, row) * queries + own, own < queries, 0.0)
    tl.store(statistics.lse_log2 + start(place, sizes, row) + own, natural * LOG2_E)
    tl.store(statistics.delta + start(place, sizes, row) + own, tl.sum(upstream * result, 1))


@triton.jit(do_not_specialize=Sizes._fields)
def triangle_attention_empty_rows(mask, d_out, dv, rows, heads, queries, keys, section, SPEC: tl.constexpr):
    """The other kernels give a hidden key no gradient. In a row with no valid key, every value has an equal share."""
    sizes = Sizes(rows, heads, queries, keys, heads)
    place = tiles.locate(tl.program_id(0), sizes, rows, 1)
    if packing.lead_of(mask, place, sizes, place.group) == packing.EMPTY:
        total = tl.zeros([BLOCK, SPEC.width], tl.float32)
        for first in range(0, queries, BLOCK):
            total += tiles.load(d_out, place, place.group, first, queries, BLOCK, SPEC).to(tl.float32)
        shares = tl.broadcast_to(tl.sum(total, 0)[None, :] / keys, BLOCK, SPEC.width)
        for first in range(0, keys, BLOCK):
            tiles.store(dv, place, place.group, first, first + tl.arange(0, BLOCK) < keys, shares, SPEC)
