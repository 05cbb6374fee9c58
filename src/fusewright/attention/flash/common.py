"""Device functions that all of attention's kernels share, in Triton and in Gluon.

A program keeps one block, of queries or of keys, and streams past it the tiles that the mask leaves.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusewright.attention.flash import config
from fusewright.device.softmax import LN_2, LOG2_E

TILE, LIST_HEADER = tl.constexpr(config.TILE), tl.constexpr(config.LIST_HEADER)
WORD = tl.constexpr(32)
NO_ROW = tl.constexpr(2**30 + 2**29)  # after every row, and clear of overflow
MARK_SCAN = tl.constexpr(128)  # marks that are read at a time


# The tile scheduler: which block a program keeps, and which tiles it streams.
class Block(NamedTuple):
    """Queries of one head, or keys of one KV head."""

    batch: Any
    head: Any
    first: Any


class Mainloop(NamedTuple):
    """The steps over what a block sees under one head's mask. Those that need masking come first."""

    partial: Any
    steps: Any
    number: Any  # of its list of tiles


@triton.jit
def tile_count(length):
    return (length + (TILE - 1)) // TILE


@triton.jit
def block_count(call):
    return call.sizes.head_count * call.sizes.blocks


@triton.jit
def locate_block(call, number, SPEC: tl.constexpr):
    """Heads go in sections that fit in L2. Within one, the blocks that a causal mask makes longest go first.

    Counting from the end puts the one short section first, so that the last has short blocks for every program.
    """
    sizes, from_end = call.sizes, block_count(call) - 1 - number
    before = from_end // (sizes.section * sizes.blocks) * sizes.section
    section, place = tl.minimum(sizes.section, sizes.head_count - before), from_end - before * sizes.blocks
    head, rank = sizes.first_head + before + place % section, place // section
    heads = sizes.heads // sizes.group if SPEC.keeps_keys else sizes.heads
    first = (sizes.blocks - 1 - rank) * SPEC.block_n if SPEC.keeps_keys else rank * SPEC.block_m
    return Block(head // heads, head % heads, first)


@triton.jit
def mask_number(call, batch, head):
    return batch * call.sizes.mask_batch_step + head // call.sizes.mask_group


@triton.jit
def _list(call, number, SPEC: tl.constexpr):
    length = tile_count(call.sizes.queries if SPEC.keeps_keys else call.sizes.keys)
    lists = call.tensors.by_key if SPEC.keeps_keys else call.tensors.by_query
    return lists + number.to(tl.int64) * (LIST_HEADER + length), length


@triton.jit
def mainloop(call, block, mask, SPEC: tl.constexpr):
    """`mask` is a `mask_number`. A call with no mask has no lists: its tiles follow from the diagonal."""
    PARTS: tl.constexpr = TILE // (SPEC.block_m if SPEC.keeps_keys else SPEC.block_n)
    queries, keys, diagonal = call.sizes.queries, call.sizes.keys, call.sizes.diagonal
    first = block.first // TILE * TILE
    number = mask * tile_count(keys if SPEC.keeps_keys else queries) + block.first // TILE
    if call.sizes.masked != 0:
        tile_list, _ = _list(call, number, SPEC)
        partial, tiles = tl.load(tile_list).to(tl.int32), tl.load(tile_list + 1).to(tl.int32)
    elif SPEC.keeps_keys:
        skipped = tl.maximum(first - diagonal, 0) // TILE
        first_full = tile_count(tl.where(first + TILE > keys, queries, tl.maximum(first + TILE - 1 - diagonal, 0)))
        partial, tiles = tl.minimum(first_full, tile_count(queries)) - skipped, tile_count(queries) - skipped
    else:
        tiles = tile_count(tl.minimum(tl.maximum(tl.minimum(first + TILE, queries) + diagonal, 0), keys))
        partial = tiles - tl.minimum(tl.maximum(first + 1 + diagonal, 0), keys) // TILE
    return Mainloop(partial * PARTS, tiles * PARTS, number)


@triton.jit
def step_start(call, loop, step, SPEC: tl.constexpr):
    """The first key of a step or, in a kernel that keeps keys, its first query. It may lie past the end."""
    SIZE: tl.constexpr = SPEC.block_m if SPEC.keeps_keys else SPEC.block_n
    PARTS: tl.constexpr = TILE // SIZE
    step = tl.cast(step, tl.int32)  # the interpreter counts in Python's integers
    tile_list, length = _list(call, loop.number, SPEC)
    place = tl.where(step < loop.partial, step // PARTS, length - 1 - (step - loop.partial) // PARTS)
    listed = tl.load(tile_list + LIST_HEADER + place, call.sizes.masked != 0, 0).to(tl.int32)
    later = loop.steps // PARTS - 1 - step // PARTS
    tile = tl.where(call.sizes.masked != 0, listed, length - 1 - later if SPEC.keeps_keys else later)
    return tile * TILE + step % PARTS * SIZE


@triton.jit
def padded_row(call, batch, head, row):
    """A query's index in `lse_log2` and `delta`."""
    return (batch * call.sizes.heads + head).to(tl.int64) * (tile_count(call.sizes.queries) * TILE) + row


# Masking: which pairs of a partial tile are hidden.
class Ranges(NamedTuple):
    """For each key, the rows that it is hidden from: two ranges, and all before `lowest`."""

    start: Any
    end: Any
    second_start: Any
    second_end: Any
    lowest: Any


@triton.jit
def hidden_ranges(call, mask, keys):
    """`mask` is a `mask_number`. Keys past the end are hidden from every row."""
    real, given = keys < call.sizes.keys, keys < call.sizes.keys * call.sizes.masked
    bounds = call.tensors.bounds + (mask.to(tl.int64) * call.sizes.keys + keys) * 4
    return Ranges(
        tl.load(bounds, given, 0),
        tl.load(bounds + 1, given, 0),
        tl.load(bounds + 2, given, 0),
        tl.load(bounds + 3, given, 0),
        tl.where(real, tl.maximum(keys - call.sizes.diagonal, 0), NO_ROW),
    )


@triton.jit
def is_hidden(ranges, rows):
    first = (rows >= ranges.start) & (rows < ranges.end)
    return first | (rows >= ranges.second_start) & (rows < ranges.second_end) | (rows < ranges.lowest)


@triton.jit
def _bits_from(row, first_rows):
    place = row - first_rows
    return tl.where(place < WORD, -1 << tl.minimum(tl.maximum(place, 0), WORD - 1), 0)


@triton.jit
def visible_words(ranges, first_rows):
    """The inverse of `is_hidden`, for 32 rows at once: bit i is set if row `first_rows` + i sees the key."""
    first = _bits_from(ranges.start, first_rows) & ~_bits_from(ranges.end, first_rows)
    second = _bits_from(ranges.second_start, first_rows) & ~_bits_from(ranges.second_end, first_rows)
    return _bits_from(ranges.lowest, first_rows) & ~(first | second)


@triton.jit
def hide_unless(scores, words, bits):
    """-inf where `words` lacks `bits`. With `tl.where`, the conditions are packed into registers, which is slower."""
    asm: tl.constexpr = """{
        .reg .pred seen; .reg .b32 bit;
        and.b32 bit, $2, $3;
        setp.ne.b32 seen, bit, 0;
        selp.f32 $0, $1, 0fFF800000, seen;
    }"""
    return tl.inline_asm_elementwise(asm, "=f,f,r,r", [scores, words, bits], tl.float32, True, 1)


# The softmax, which works in base 2.
@triton.jit
def apply_cap(call, products, SPEC: tl.constexpr):
    """The dot products, or under a soft cap their tanh. `scale_log2` turns either into scores."""
    if SPEC.capped:
        exponent = products * call.sizes.cap_scale
        root = tl.rsqrt(tl.exp2(exponent) + 1.0)  # a division costs more
        products = 1.0 - 2.0 * root * root
        if SPEC.large_cap:  # near 0 the closed form cancels, by an amount that the cap magnifies
            x = exponent * (LN_2 / 2)
            products = tl.where(tl.abs(x) < 0.1, x + x * x * x * (x * x * (2 / 15) - 1 / 3), products)
    return products


@triton.jit
def times_cap_slope(weights, capped, SPEC: tl.constexpr):
    """The weights times the soft cap's derivative. The maximum turns a masked score's -inf into 0."""
    if SPEC.capped:
        weights *= tl.maximum(1.0 - capped * capped, 0.0)
    return weights


@triton.jit
def finalize_softmax(call, head, row_max, row_sum):
    """Adds the head's sink. Returns what each row of the output must be multiplied by, and its LSE."""
    sink = tl.load(call.tensors.sinks + head, call.sizes.with_sinks != 0, -float("inf")) * LOG2_E
    new_max = tl.maximum(row_max, sink)
    decay = tl.exp2(row_max - new_max)
    total = row_sum * decay + tl.exp2(sink - new_max)
    return tl.where(total == 0.0, 0.0, decay / total), (new_max + tl.log2(total)) * LN_2


@triton.jit
def store_lse(call, block, rows, lse):
    first = (block.batch * call.sizes.heads + block.head).to(tl.int64) * call.sizes.queries
    tl.store(call.tensors.lse + first + rows, lse, rows < call.sizes.queries)


# NaN and infinity. A hidden pair has a weight of 0, and 0 × NaN is NaN. The main loops pay nothing to prevent that.
# A block whose result is not finite is marked instead, and computed again in a slower way that leaves hidden pairs out.
@triton.jit
def nonfinite(tile):
    return tile.to(tl.float32) * 0.0 != 0.0


@triton.jit
def nonfinite_rows(tile):
    return tl.sum(tile.to(tl.float32) * 0.0, 1) != 0.0


@triton.jit
def zero_nonfinite(tile):
    return tl.where(nonfinite(tile), 0.0, tile.to(tl.float32)).to(tile.dtype)


@triton.jit
def mark_place(block, heads, length):
    """There is a mark for each tile of each head."""
    return (block.batch * heads + block.head) * tile_count(length) + block.first // TILE


@triton.jit
def _mark(mark, sums):
    """A sum that overflows only costs a needless second pass."""
    found = nonfinite(sums).to(tl.int32)
    tl.store(mark + 0 * found, found, found != 0)


@triton.jit
def mark_dq(call, block, dq):
    _mark(call.tensors.query_marks + mark_place(block, call.sizes.heads, call.sizes.queries), tl.sum(dq, 1))


@triton.jit
def mark_dk(call, block, dk):
    """dV needs no test: if it is not finite, nor is dK."""
    kv_heads = call.sizes.heads // call.sizes.group
    _mark(call.tensors.key_marks + mark_place(block, kv_heads, call.sizes.keys), tl.sum(dk, 1))


@triton.jit
def block_at(number, heads, blocks, SIZE: tl.constexpr):
    head = number // blocks
    return Block(head // heads, head % heads, number % blocks * SIZE)


# Rows of one head in global memory. Rows and columns past the end read as zeros.
@triton.jit
def row_pointers(tensor, strides, batch, head, rows, columns, length, DIM: tl.constexpr):
    """Pointers into [batch, length, heads, DIM], and which of them lie inside it."""
    start = tensor + batch.to(tl.int64) * (strides[0] // 2) + head.to(tl.int64) * (strides[2] // 2)
    pointers = start + rows[:, None].to(tl.int64) * (strides[1] // 2) + columns[None, :]
    return pointers, (rows[:, None] < length) & (columns[None, :] < DIM)


@triton.jit
def load_rows(tensor, strides, batch, head, rows, columns, length, DIM: tl.constexpr):
    pointers, inside = row_pointers(tensor, strides, batch, head, rows, columns, length, DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def packed_pointers(tensor, block, rows, columns, length, heads, DIM: tl.constexpr):
    """Pointers into a contiguous [batch, length, heads, DIM], and which of them lie inside it."""
    tokens = block.batch.to(tl.int64) * length + rows[:, None]
    pointers = tensor + (tokens * heads + block.head) * DIM + columns[None, :]
    return pointers, (rows[:, None] < length) & (columns[None, :] < DIM)


@triton.jit
def store_rows(tensor, block, tile, length, heads, DIM: tl.constexpr):
    rows, columns = block.first + tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
    pointers, inside = packed_pointers(tensor, block, rows, columns, length, heads, DIM)
    tl.store(pointers, tile.to(tensor.dtype.element_ty), inside)


@triton.jit
def load_q(call, batch, head, rows, SPEC: tl.constexpr):
    columns = tl.arange(0, SPEC.width)
    return load_rows(call.tensors.q, call.strides.q, batch, head, rows, columns, call.sizes.queries, SPEC.dim)


@triton.jit
def load_d_out(call, batch, head, rows, SPEC: tl.constexpr):
    tensor, strides, columns = call.tensors.d_out, call.strides.d_out, tl.arange(0, SPEC.value_width)
    return load_rows(tensor, strides, batch, head, rows, columns, call.sizes.queries, SPEC.value_dim)


@triton.jit
def load_kv(call, batch, head, keys, SPEC: tl.constexpr):
    tensors, strides, length = call.tensors, call.strides, call.sizes.keys
    k = load_rows(tensors.k, strides.k, batch, head, keys, tl.arange(0, SPEC.width), length, SPEC.dim)
    v = load_rows(tensors.v, strides.v, batch, head, keys, tl.arange(0, SPEC.value_width), length, SPEC.value_dim)
    return k, v
