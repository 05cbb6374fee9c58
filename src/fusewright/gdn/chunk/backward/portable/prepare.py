"""For one chunk of one head, all that the backward can compute without a state."""

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk.backward.common import CHUNK, load_tokens
from fusewright.gdn.chunk.backward.gates import chunk_gates, locate, store_vectors
from fusewright.gdn.chunk.common import inverse_norm
from fusewright.gdn.chunk.portable.inverse import invert


@triton.jit
def _inverse_norms(vectors, SPEC: tl.constexpr):
    wide = vectors.to(tl.float32)
    return inverse_norm(tl.sum(wide * wide, 1)) if SPEC.l2norm else tl.full([CHUNK], 1.0, tl.float32)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def gdn_backward_prepare(
    q, k, inverses, scores, gates, cu_seqlens, table, vectors, scale, sequences, tokens, SPEC: tl.constexpr
):
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    chunk, head = tl.program_id(0) // SPEC.heads, tl.program_id(0) % SPEC.heads
    span, tile_first = locate(cu_seqlens, table, chunk, head == 0, sequences, tokens)
    first, key_head = tile_first + chunk % 2 * CHUNK, head // (SPEC.heads // SPEC.key_heads)
    row, count = span.batch * tokens + first, span.end - first
    if tile_first < span.end:
        places, columns = tl.arange(0, CHUNK), tl.arange(0, SPEC.key_width)
        queries = load_tokens(q, row, count, key_head, columns, SPEC.key_dim)
        keys = load_tokens(k, row, count, key_head, columns, SPEC.key_dim)
        own = chunk_gates(gates, span, tile_first, chunk, head, places)
        query_factors, key_factors = _inverse_norms(queries, SPEC) * scale, _inverse_norms(keys, SPEC)
        store_vectors(vectors, own, query_factors, key_factors, chunk, head, places, places >= 0, SPEC)
        if count > 0:
            sums, _, _, beta = own
            square = tl.program_id(0).to(tl.int64) * CHUNK * CHUNK + places[:, None] * CHUNK + places[None, :]
            decays = tl.exp2(sums[:, None] - sums[None, :]) * (beta * key_factors)[None, :]
            decays = tl.where(places[:, None] >= places[None, :], decays, 0.0)
            inverse = invert(tl.dot(keys, keys.T) * decays * key_factors[:, None])
            tl.store(inverses + square, inverse)
            products = tl.dot(queries, keys.T) * decays
            peaks = tl.maximum(tl.max(tl.abs(products), 1), 1e-30)  # for the small range of fp16
            solved = tl.dot((products * (1.0 / peaks)[:, None]).to(tl.float16), inverse.to(tl.float16))
            tl.store(scores + square, solved * (peaks * query_factors)[:, None])
