"""The backward's first and last kernels, which every backend uses. They are the only ones that see g and beta."""

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk.common import LOG2_E, MIN_LOG_DECAY, activate_gates, inverse_norm, load_gates, locate_chunk
from fusewright.gdn.chunk.backward import common
from fusewright.gdn.chunk.backward.common import CHUNK, TILE, load_tokens, split_beta, tile_at
from fusewright.gdn.chunk.portable.inverse import invert

HEADS_AT_ONCE = tl.constexpr(8)


@triton.jit
def _gates(gates, span, head, first):
    """Of a chunk, with the decay's log in base 2."""
    tokens = first + tl.arange(0, CHUNK)
    g, beta = load_gates(gates, span.batch, head, tokens, tokens < span.end)
    g, beta = activate_gates(gates, head, g, beta, tokens < span.end)
    return g * LOG2_E, beta


@triton.jit
def _inverse_norms(vectors, SPEC: tl.constexpr):
    wide = vectors.to(tl.float32)
    return inverse_norm(tl.sum(wide * wide, 1)) if SPEC.l2norm else tl.full([CHUNK], 1.0, tl.float32)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def gdn_backward_prepare(
    q,
    k,
    gates,
    cu_seqlens,
    table,
    inverses,
    scores,
    factors,
    levels,
    last_levels,
    scale,
    sequences,
    tokens,
    SPEC: tl.constexpr,
):
    """For one chunk of one head, all that needs no state. With D the decays between its tokens, the matrices are

    inverse(I + strictly_lower(K Kᵀ · D) diag(beta))   and   scale · lower(Q Kᵀ · D) diag(beta).
    """
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    chunk, head = tl.program_id(0) // SPEC.heads, tl.program_id(0) % SPEC.heads
    slot, half, key_head = chunk // 2, chunk % 2, head // (SPEC.heads // SPEC.key_heads)
    span, tile_first = locate_chunk(cu_seqlens, slot, sequences, tokens, TILE)
    first = tile_first + half * CHUNK
    row, count = span.batch * tokens + first, span.end - first
    if table is not None:
        if (head == 0) & (half == 0):
            tl.store(table + 2 * slot, row)
            tl.store(table + 2 * slot + 1, tl.minimum(count, TILE))
    if tile_first < span.end:
        places, columns = tl.arange(0, CHUNK), tl.arange(0, SPEC.key_width)
        queries = load_tokens(q, row, count, key_head, columns, SPEC.key_dim)
        keys = load_tokens(k, row, count, key_head, columns, SPEC.key_dim)
        g, beta = _gates(gates, span, head, first)
        earlier, _ = _gates(gates, span, head, tl.where(half == 1, tile_first, span.end))
        sums, before = tl.cumsum(g), tl.sum(earlier)
        total = tl.sum(tl.where(places == CHUNK - 1, sums, 0.0))
        query_factors, key_factors = _inverse_norms(queries, SPEC) * scale, _inverse_norms(keys, SPEC)

        entry, tile_entry = tl.program_id(0).to(tl.int64), slot.to(tl.int64) * SPEC.heads + head
        own = levels + tile_entry * 4 * TILE + half * CHUNK + places
        mantissa, power = split_beta(beta)
        tl.store(own + common.QUERY_LEVEL * TILE, before + sums + tl.log2(tl.abs(query_factors)))
        tl.store(own + common.KEY_LEVEL * TILE, before + sums + tl.log2(key_factors))
        tl.store(own + common.WRITE_LEVEL * TILE, before + sums - tl.log2(key_factors * mantissa))
        tl.store(own + common.POWER * TILE, power)
        tl.store(last_levels + tile_entry, before + total, half == 1)
        if count > 0:
            own, weights = factors + entry * 4 * CHUNK + places, beta * key_factors
            tl.store(own + common.READ * CHUNK, -tl.exp2(sums) * key_factors)
            tl.store(own + common.WRITE * CHUNK, tl.exp2(total - sums) * weights)
            tl.store(own + common.QUERY * CHUNK, tl.exp2(sums) * query_factors)
            tl.store(own + common.DECAY * CHUNK, tl.exp2(total))

            square = entry * CHUNK * CHUNK + places[:, None] * CHUNK + places[None, :]
            decays = tl.exp2(sums[:, None] - sums[None, :]) * weights[None, :]
            decays = tl.where(places[:, None] >= places[None, :], decays, 0.0)
            tl.store(scores + square, tl.dot(queries, keys.T) * decays * query_factors[:, None])
            tl.store(inverses + square, invert(tl.dot(keys, keys.T) * decays * key_factors[:, None]))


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
