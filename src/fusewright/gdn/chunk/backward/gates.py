"""From g and beta to the vectors that the large kernels use, and from those kernels' dot products back."""

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk.backward import common
from fusewright.gdn.chunk.backward.common import CHUNK, TILE, split_beta, tile_at
from fusewright.gdn.chunk.common import LOG2_E, MIN_LOG_DECAY, activate_gates, load_gates, locate_chunk

HEADS_AT_ONCE = tl.constexpr(8)


@triton.jit
def locate(cu_seqlens, table, chunk, is_first_head, sequences, tokens):
    """A chunk's sequence, and the first token of its tile. It also enters the tile in the table."""
    span, tile_first = locate_chunk(cu_seqlens, chunk // 2, sequences, tokens, TILE)
    if table is not None:
        count = tl.minimum(span.end - tile_first, TILE)
        tl.store(table + chunk, tl.where(chunk % 2 == 0, tile_first, count), is_first_head)
    return span, tile_first


@triton.jit
def chunk_gates(gates, span, tile_first, chunk, head, places):
    """In base 2: g's running sum in the chunk, its total, and the total of the tile's earlier chunk. Then beta."""
    AXIS: tl.constexpr = len(places.shape) - 1
    own, earlier = tile_first + chunk % 2 * CHUNK + places, tile_first + places
    is_own, is_earlier = own < span.end, (earlier < span.end) & (chunk % 2 == 1)
    g, beta = load_gates(gates, span.batch, head, own, is_own)
    before, _ = load_gates(gates, span.batch, head, earlier, is_earlier)
    g, beta = activate_gates(gates, head, g, beta, is_own)
    before = activate_gates(gates, head, before, beta, is_earlier)[0]
    sums = tl.cumsum(g * LOG2_E, AXIS)
    total = tl.sum(tl.where(places == CHUNK - 1, sums, 0.0), AXIS, keep_dims=True)
    return sums, total, tl.sum(before * LOG2_E, AXIS, keep_dims=True), beta


@triton.jit
def store_vectors(vectors, gates, query_factors, key_factors, chunk, head, places, wanted, SPEC: tl.constexpr):
    """`gates` are `chunk_gates`'s. The factors are the inverse norms, and the queries' include the scale."""
    factors, levels, last_levels = vectors
    sums, total, before, beta = gates
    own = factors + (chunk.to(tl.int64) * SPEC.heads + head) * 4 * CHUNK + places
    tl.store(own + common.READ * CHUNK, -tl.exp2(sums) * key_factors, wanted)
    tl.store(own + common.WRITE * CHUNK, tl.exp2(total - sums) * beta * key_factors, wanted)
    tl.store(own + common.QUERY * CHUNK, tl.exp2(sums) * query_factors, wanted)
    tl.store(own + common.DECAY * CHUNK, tl.exp2(total), wanted)
    entry = (chunk // 2).to(tl.int64) * SPEC.heads + head
    own = levels + entry * 4 * TILE + chunk % 2 * CHUNK + places
    mantissa, power = split_beta(beta)
    tl.store(own + common.QUERY_LEVEL * TILE, before + sums + tl.log2(tl.abs(query_factors)), wanted)
    tl.store(own + common.KEY_LEVEL * TILE, before + sums + tl.log2(key_factors), wanted)
    tl.store(own + common.WRITE_LEVEL * TILE, before + sums - tl.log2(key_factors * mantissa), wanted)
    tl.store(own + common.POWER * TILE, power, wanted)
    tl.store(last_levels + entry + places * 0, before + total, wanted & (places == 0) & (chunk % 2 == 1))


@triton.jit(do_not_specialize=["tokens"])
def gdn_backward_gates(gates, table, dots, last_levels, dg, d_beta, parameter_sums, tokens, SPEC: tl.constexpr):
    """For one tile of some heads. A token's g scales all that is written before it and read from it on."""
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    slot, places = tl.program_id(0), tl.arange(0, TILE)[None, :]
    given_heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    heads, is_head = tl.minimum(given_heads, SPEC.heads - 1), given_heads < SPEC.heads
    row, count = tile_at(table, slot, tokens)
    present, entries = (places < count) & is_head, slot.to(tl.int64) * SPEC.heads + heads
    raw_g, raw_beta = load_gates(gates, row // tokens, heads, row % tokens + places, present)
    g, beta = activate_gates(gates, heads, raw_g, raw_beta, present)
    mantissa, power = split_beta(beta)

    own = dots + entries * common.DOTS * TILE + places
    reads = tl.load(own + common.QUERY_DOT * TILE, present, 0.0) + tl.load(own + common.READ_DOT * TILE, present, 0.0)
    writes = tl.load(own + common.WRITE_DOT * TILE, present, 0.0)
    later = tl.load(own + common.LATER_DOT * TILE, present, 0.0) * power
    passing = tl.sum(tl.load(own + common.STATE_DOT * TILE, count > 0, 0.0), 1, keep_dims=True)
    passing *= tl.exp2(tl.load(last_levels + entries, count > 0, 0.0))
    d_decay = tl.cumsum(reads - (writes * power - later), 1, reverse=True) + (tl.cumsum(later, 1) - later) + passing
    d_decay = tl.where(~present | (g <= MIN_LOG_DECAY), 0.0, d_decay)
    # Either quotient is beta's gradient. The first is more accurate where keys repeat, and the second holds at 0 too.
    errors = tl.load(own + common.ERROR_DOT * TILE, present, 0.0)
    is_large = tl.abs(beta) >= 0.5
    d_weight = tl.where(is_large, errors, writes) / tl.where(is_large, beta, mantissa)

    if gates.max_beta is not None:
        d_weight *= beta / (1.0 + tl.exp(raw_beta.to(tl.float32)))
    if gates.a_log is not None:
        tl.store(parameter_sums + 2 * entries, tl.sum(d_decay * g, 1, keep_dims=True), is_head)
        biased = raw_g.to(tl.float32)
        if gates.dt_bias is not None:
            biased += tl.load(gates.dt_bias + heads).to(tl.float32)
        d_decay *= -tl.exp(tl.load(gates.a_log + heads).to(tl.float32)) / (1.0 + tl.exp(-biased))
        tl.store(parameter_sums + 2 * entries + 1, tl.sum(d_decay, 1, keep_dims=True), is_head)
    offsets = (row + places).to(tl.int64) * SPEC.heads + heads
    tl.store(dg + offsets, d_decay, present)
    tl.store(d_beta + offsets, d_weight, present)
