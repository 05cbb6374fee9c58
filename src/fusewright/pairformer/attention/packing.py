"""The bias and the mask as the kernels read them. Each call packs both anew. Importing this needs Triton.

The bias becomes whole tiles, padded with -inf, which hides the keys past the end. A tile's elements lie in the order of
a tensor core's accumulator, so that 16-byte loads bring each thread its own scores' bias with no exchange. A 16-bit
bias keeps its values, and any other becomes fp32 in base 2.

The mask becomes a bit for each key, and each row's `lead`: how many keys come before its first hidden one, or `EMPTY`.
Tiles within the lead skip the mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import tiles
from fusewright.pairformer.attention.call import Call
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div

WORD = tl.constexpr(64)  # keys
WORDS_AT_ONCE = tl.constexpr(16)
EMPTY = tl.constexpr(-1)
NO_HIDDEN_KEY = tl.constexpr(2**31 - 1)
SUNKEN = tl.constexpr(-8192.0)  # a query whose whole bias is below this is raised to 0, or fp32 would lose its scores


class Mask(NamedTuple):
    words: Any  # int64 [batch, rows, words]. Bits past the last key are set
    leads: Any  # int32 [batch, rows]


@triton.jit
def _load_bias(lines, key_stride, first, inside, keys, COUNT: tl.constexpr):
    columns = first + tl.arange(0, COUNT)
    inside = inside[:, None] & (columns < keys)[None, :]
    tile = tl.load(lines[:, None] + columns[None, :].to(tl.int64) * key_stride, inside, 0.0)
    return tl.where(inside, tile.to(tl.float32), float("-inf"))


@triton.jit(
    do_not_specialize="batch_stride head_stride query_stride key_stride heads queries keys blocks steps".split()
)
def triangle_pack_bias(
    bias, packed, batch_stride, head_stride, query_stride, key_stride, heads, queries, keys, blocks, steps,
    KEPT: tl.constexpr, STREAMED: tl.constexpr, BY_KEY: tl.constexpr,
):  # fmt: skip
    number = tl.program_id(0).to(tl.int64)
    step, block, head = number % steps, number // steps % blocks, number // steps // blocks
    QUERIES: tl.constexpr = STREAMED if BY_KEY else KEPT
    KEYS: tl.constexpr = KEPT if BY_KEY else STREAMED
    own = (step if BY_KEY else block) * QUERIES + tl.arange(0, QUERIES)
    lines = bias + head // heads * batch_stride + head % heads * head_stride + own * query_stride
    tile = _load_bias(lines, key_stride, (block if BY_KEY else step) * KEYS, own < queries, keys, KEYS)

    top = tl.max(tile, 1)
    if tl.min(tl.where(top > float("-inf"), top, 0.0)) < SUNKEN:
        for first in range(0, keys, KEYS):
            top = tl.maximum(top, tl.max(_load_bias(lines, key_stride, first, own < queries, keys, KEYS), 1))
        tile -= tl.where((top < SUNKEN) & (top > float("-inf")), top, 0.0)[:, None]

    PAIRS: tl.constexpr = 32 // packed.dtype.element_ty.primitive_bitwidth
    if PAIRS == 1:
        tile *= LOG2_E
    if BY_KEY:
        tile = tl.trans(tile)
    tile = tile.to(packed.dtype.element_ty).reshape(KEPT // 16, 2, 8, STREAMED // 8 // PAIRS, PAIRS, 4, 2)
    flat = tile.permute(3, 0, 2, 5, 4, 1, 6).reshape(KEPT * STREAMED)
    tl.store(packed + number * (KEPT * STREAMED) + tl.arange(0, KEPT * STREAMED), flat)


@triton.jit
def unpack_bias(flat, KEPT: tl.constexpr, STREAMED: tl.constexpr):
    """A packed tile as fp32 [KEPT, STREAMED] in base 2."""
    PAIRS: tl.constexpr = 32 // flat.dtype.primitive_bitwidth
    tile = flat.reshape(STREAMED // 8 // PAIRS, KEPT // 16, 8, 4, PAIRS, 2, 2).permute(1, 5, 2, 0, 4, 3, 6)
    tile = tile.reshape(KEPT, STREAMED).to(tl.float32)
    if PAIRS == 2:
        tile *= LOG2_E
    return tile


@triton.jit
def tile_number(place, sizes, blocks, block, steps, step):
    return ((place.batch.to(tl.int64) * sizes.heads + place.head) * blocks + block) * steps + step


@triton.jit
def bias_tile(packed, place, sizes, blocks, steps, step, KEPT: tl.constexpr, STREAMED: tl.constexpr):
    number = tile_number(place, sizes, blocks, place.block, steps, step)
    return unpack_bias(tl.load(packed + number * (KEPT * STREAMED) + tl.arange(0, KEPT * STREAMED)), KEPT, STREAMED)


@triton.jit(do_not_specialize=["batch_stride", "row_stride", "key_stride", "rows", "keys"])
def triangle_pack_mask(given, mask, batch_stride, row_stride, key_stride, rows, keys):
    number, count = tl.program_id(0).to(tl.int64), tiles.ceil_div(keys, WORD)
    given += number // rows * batch_stride + number % rows * row_stride
    bits, lead, seen = tl.arange(0, WORD), NO_HIDDEN_KEY, 0
    for first in range(0, count, WORDS_AT_ONCE):
        words = first + tl.arange(0, WORDS_AT_ONCE)
        columns = words[:, None] * WORD + bits[None, :]
        valid = tl.load(given + columns.to(tl.int64) * key_stride, columns < keys, 0) != 0
        shown = valid | (columns >= keys)
        tl.store(mask.words + number * count + words, tl.sum(shown.to(tl.int64) << bits[None, :], 1), words < count)
        lead = tl.minimum(lead, tl.min(tl.where(shown, NO_HIDDEN_KEY, columns)))
        seen = tl.maximum(seen, tl.max(valid.to(tl.int32)))
    tl.store(mask.leads + number, tl.where(seen > 0, lead, EMPTY))


@triton.jit
def lead_of(mask, place, sizes, row):
    return tl.load(mask.leads + place.batch.to(tl.int64) * sizes.rows + row)


@triton.jit
def word_of(mask, place, sizes, row, key):
    """The word that holds a key's bit."""
    number = place.batch.to(tl.int64) * sizes.rows + row
    return tl.load(mask.words + number * tiles.ceil_div(sizes.keys, WORD) + key // WORD)


@triton.jit
def is_valid(mask, place, sizes, row, keys):
    word = word_of(mask, place, sizes, row, tl.minimum(keys, sizes.keys - 1))
    return (word >> (keys % WORD).to(tl.int64)) & 1 != 0


@triton.jit
def clear_steps(mask, place, sizes, ROWS: tl.constexpr, STREAMED: tl.constexpr):
    """How many tiles of keys come before the first in which a row of the group hides any."""
    count = tiles.ceil_div(sizes.keys, STREAMED)
    if mask is not None:
        for index in tl.static_range(ROWS):
            lead = lead_of(mask, place, sizes, tiles.row_of(place, sizes, index, ROWS))
            count = tl.minimum(count, tl.maximum(lead, 0) // STREAMED)
    return count


@triton.jit
def hide(scores, word, first, columns, hidden):
    """`columns` counts the scores' keys from `first`. They lie in one word."""
    # Bits 1 and 2 of a column come from the lane. Shifting by those first leaves constants to test against.
    shifted = (word >> (first % WORD)) >> (columns & 6).to(tl.int64)
    return tl.where(((shifted >> (columns & ~6).to(tl.int64)) & 1 != 0)[None, :], scores, hidden)


@triton.jit
def hidden_scores(mask, place, sizes, ROWS: tl.constexpr):
    """What a hidden key scores in each row of the group. A row with no valid key weighs them all alike."""
    scores = ()
    if mask is not None:
        for index in tl.static_range(ROWS):
            lead = lead_of(mask, place, sizes, tiles.row_of(place, sizes, index, ROWS))
            scores += (tl.where(lead == EMPTY, 0.0, float("-inf")),)
    return scores


def packed_dtype(bias: Tensor) -> torch.dtype:
    return bias.dtype if bias.itemsize == 2 else torch.float32


def pack_bias(
    plan: Plan, call: Call, kept: int, streamed: int, *, by_key: bool = False, multiple: int = 1, wide: bool = False
) -> Tensor:
    """[batch × heads, blocks, steps, kept × streamed]. Blocks of queries, or of keys, come in a `multiple`."""
    batch, _, heads, queries, keys = (bias := call.bias).shape
    blocks = multiple * ceil_div(keys if by_key else queries, kept * multiple)
    steps = ceil_div(queries if by_key else keys, streamed)
    packed = plan.empty((batch * heads, blocks, steps, kept * streamed), torch.float32 if wide else packed_dtype(bias))
    plan.launch(
        triangle_pack_bias, (batch * heads * blocks * steps,), num_warps=8, num_stages=1, bias=bias, packed=packed,
        batch_stride=bias.stride(0), head_stride=bias.stride(2), query_stride=bias.stride(3), key_stride=bias.stride(4),
        heads=heads, queries=queries, keys=keys, blocks=blocks, steps=steps,
        KEPT=kept, STREAMED=streamed, BY_KEY=by_key,
    )  # fmt: skip
    return packed


def pack_mask(plan: Plan, call: Call) -> Mask | None:
    if call.mask is None:
        return None
    batch, rows, _, keys, _ = call.k.shape
    given = call.mask.expand(batch, rows, 1, 1, keys)
    mask = Mask(
        plan.empty((batch, rows, ceil_div(keys, WORD.value)), torch.int64), plan.empty((batch, rows), torch.int32)
    )
    plan.launch(
        triangle_pack_mask, (batch * rows,), num_stages=1, given=given, mask=mask, batch_stride=given.stride(0),
        row_stride=given.stride(1), key_stride=given.stride(4), rows=rows, keys=keys,
    )  # fmt: skip
    return mask
