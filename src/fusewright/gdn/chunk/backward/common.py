"""What the backward's kernels share: where tiles lie, and the rows of the small arrays that pass between them.

A tile is two chunks of one sequence. Each tile has a slot in the scratch arrays; with cu_seqlens some slots are empty.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusewright.gdn.chunk.common import span_of

CHUNK = tl.constexpr(64)
TILE = tl.constexpr(128)

# The rows of `factors` [chunks, heads, 4, CHUNK], which the scans multiply tokens by. G sums g within the chunk.
READ = tl.constexpr(0)  # −exp(G) / |k|
WRITE = tl.constexpr(1)  # beta · exp(G[−1] − G) / |k|
QUERY = tl.constexpr(2)  # scale · exp(G) / |q|
DECAY = tl.constexpr(3)  # exp(G[−1]), for every token

# The rows of `levels` [tiles, heads, 4, TILE]. G sums g within the tile, in base 2, and beta is mantissa × power.
# A query or key i meets the write of token j with the weight exp2(its level − j's write level) × j's power.
QUERY_LEVEL = tl.constexpr(0)  # G + log2(|scale| / |q|)
KEY_LEVEL = tl.constexpr(1)  # G − log2 |k|
WRITE_LEVEL = tl.constexpr(2)  # G + log2(|k| / mantissa)
POWER = tl.constexpr(3)  # a power of two with beta's sign, or 0

# The rows of `dots` [tiles, heads, 6, TILE], from which the gates' gradients follow. Writes lack beta's power.
QUERY_DOT = tl.constexpr(0)  # q · dq
READ_DOT = tl.constexpr(1)  # k · the gradient of k where it reads the state
WRITE_DOT = tl.constexpr(2)  # k · the gradient of k where it writes
LATER_DOT = tl.constexpr(3)  # the part of that which comes from later tiles
ERROR_DOT = tl.constexpr(4)  # error · dv
STATE_DOT = tl.constexpr(5)  # parts of the state before the tile · the gradient of the state after it
DOTS = tl.constexpr(6)


class Spec(NamedTuple):
    """What the kernels are compiled for."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    key_width: int  # the power of two that holds key_dim
    sign: float  # of the scale
    l2norm: bool
    pdl: bool


@triton.jit
def sequence_at(cu_seqlens, sequence, tokens):
    """Its first row among all B × T, its length, and the slot of its first tile."""
    span = span_of(cu_seqlens, sequence, tokens)
    slot = sequence * ((tokens + TILE - 1) // TILE) if cu_seqlens is None else span.start // TILE + sequence
    return span.batch * tokens + span.start, span.end - span.start, slot


@triton.jit
def tile_at(table, slot, tokens):
    """Its first row, and its number of tokens."""
    if table is None:
        tiles = (tokens + TILE - 1) // TILE
        start = slot % tiles * TILE
        return slot // tiles * tokens + start, tl.minimum(tokens - start, TILE)
    else:
        return tl.load(table + 2 * slot), tl.load(table + 2 * slot + 1)


@triton.jit
def split_beta(beta):
    """Its mantissa and its power. Leaving out a power of two changes no rounding, and spares a division by beta."""
    bits = beta.to(tl.int32, bitcast=True)
    return (bits & 0x7FFFFF | 0x3F800000).to(tl.float32, bitcast=True), (bits & -0x800000).to(tl.float32, bitcast=True)


@triton.jit
def token_pointers(tensor, row, head):
    """A chunk's tokens in a tensor [B × T, heads, dim], which comes with its first two strides."""
    start, row_stride, head_stride = tensor
    return start + (row + tl.arange(0, CHUNK)).to(tl.int64) * row_stride + head.to(tl.int64) * head_stride


@triton.jit
def load_tokens(tensor, row, count, head, columns, DIM: tl.constexpr):
    inside = (tl.arange(0, CHUNK) < count)[:, None] & (columns < DIM)[None, :]
    return tl.load(token_pointers(tensor, row, head)[:, None] + columns[None, :], inside, 0.0)


@triton.jit
def load_transposed(tensor, row, count, head, columns, DIM: tl.constexpr):
    inside = (tl.arange(0, CHUNK) < count)[None, :] & (columns < DIM)[:, None]
    return tl.load(token_pointers(tensor, row, head)[None, :] + columns[:, None], inside, 0.0)
