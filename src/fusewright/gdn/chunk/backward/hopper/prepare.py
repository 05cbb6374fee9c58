"""For one chunk of one key head, all that the backward can compute without a state.

Tile: Q Kᵀ and K Kᵀ [64, 64] stay in registers, and the key head's value heads follow each other.
Warp roles: one warpgroup. For the gates, each warp has a value head or two. Three or four blocks share an SM.
Shared memory: up to 37 KiB. The two results and the eliminators take the place of q and k.
Barriers: one, for q and k.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from fusewright.device.hopper import make_barriers, plain_layout, tile_layout, wgmma_layout
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier, reinterpret, tma_load, tma_store
from fusewright.gdn.chunk.backward.common import CHUNK
from fusewright.gdn.chunk.backward.gates import chunk_gates, locate, store_vectors
from fusewright.gdn.chunk.backward.hopper.slots import allocate, matrix
from fusewright.gdn.chunk.common import inverse_norm
from fusewright.gdn.chunk.hopper import inverse
from fusewright.gdn.chunk.tiles import diagonals, narrow, start_product


@gluon.constexpr_function
def _gate_layout():
    return gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])


@gluon.jit
def _inverse_norms(products, present):
    """From the diagonal of X Xᵀ."""
    own, fixed = diagonals()
    return gl.where(present, inverse_norm(gl.sum(gl.where(own == fixed, products, 0.0), 1)), 1.0)


@gluon.jit
def _by_token(vector):
    return gl.convert_layout(vector, gl.SliceLayout(0, _gate_layout()))[None, :]


@gluon.jit
def _share(rows):
    """Puts [members, 64] in shared memory, from where each row can be loaded alone."""
    MEMBERS: gl.constexpr = rows.shape[0]
    shared = gl.allocate_shared_memory(gl.float32, [MEMBERS, CHUNK], plain_layout(2), rows)
    return reinterpret(shared, gl.float32, [MEMBERS, CHUNK], plain_layout(1))


@gluon.jit
def _store_matrices(descs, scores, lower, all_sums, all_weights, first_entry, GROUP: gl.constexpr):
    inverse_desc, scores_desc = descs
    LAYOUT: gl.constexpr = wgmma_layout(CHUNK)
    staged_inverse, staged_scores = allocate(inverse_desc, 1), allocate(scores_desc, 1)
    eliminators = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], tile_layout(CHUNK))
    peaks = gl.maximum(gl.max(gl.abs(scores), 1), 1e-30)  # the steps round to fp16, whose range is small
    scores *= (1.0 / peaks)[:, None]
    for member in range(GROUP):
        sums, weights = all_sums.index(member), all_weights.index(member)
        exponents = sums.load(gl.SliceLayout(1, LAYOUT))[:, None] - sums.load(gl.SliceLayout(0, LAYOUT))[None, :]
        own, fixed = diagonals()
        decays = gl.exp2(gl.where(own >= fixed, exponents, 0.0)) * weights.load(gl.SliceLayout(0, LAYOUT))[None, :]
        barrier()  # no warp still reads the last head's eliminators
        eliminators.store(inverse.eliminators(lower * decays))
        tma.store_wait(0)  # its results have left
        fence_async_shared()
        barrier()
        own, fixed = diagonals()
        inverted, solved = (own == fixed).to(gl.float32), scores * decays
        for step in gl.static_range(4):
            inverted, first = inverse.start_step(inverted, eliminators, 3 - step)
            solved, second = inverse.start_step(solved, eliminators, 3 - step)
            inverted, solved, first, second = warpgroup_mma_wait(0, deps=[inverted, solved, first, second])
        matrix(staged_inverse, 0).store(narrow(inverted, inverse_desc.dtype))
        matrix(staged_scores, 0).store(narrow(solved * peaks[:, None], scores_desc.dtype))
        fence_async_shared()
        barrier()
        tma_store(inverse_desc, [first_entry + member, 0, 0], staged_inverse.index(0))
        tma_store(scores_desc, [first_entry + member, 0, 0], staged_scores.index(0))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["sequences", "tokens"])
def gdn_backward_prepare(
    q_desc,
    k_desc,
    inverse_desc,
    scores_desc,
    gates,
    cu_seqlens,
    table,
    vectors,
    scale,
    sequences,
    tokens,
    SPEC: gl.constexpr,
):
    GROUP: gl.constexpr = SPEC.heads // SPEC.key_heads
    landed = make_barriers(1, 1).index(0)
    fence_async_shared()
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    chunk, key_head = gl.program_id(0) // SPEC.key_heads, gl.program_id(0) % SPEC.key_heads
    span, tile_first = locate(cu_seqlens, table, chunk, key_head == 0, sequences, tokens)
    first = tile_first + chunk % 2 * CHUNK
    if tile_first < span.end:
        q, k, row = allocate(q_desc, 1), allocate(k_desc, 1), span.batch * tokens + first
        mbarrier.expect(landed, 2 * k_desc.block_type.nbytes)
        tma_load(q_desc, [key_head, row, 0], landed, q.index(0))
        tma_load(k_desc, [key_head, row, 0], landed, k.index(0))
        members = gl.arange(0, 4 if GROUP <= 4 else 8, gl.SliceLayout(1, _gate_layout()))[:, None]
        places = gl.arange(0, CHUNK, gl.SliceLayout(0, _gate_layout()))[None, :]
        heads = key_head * GROUP + gl.minimum(members, GROUP - 1)
        own_gates = chunk_gates(gates, span, tile_first, chunk, heads, places)

        mbarrier.wait(landed, 0)
        queries, keys = matrix(q, 0), matrix(k, 0)
        present = first + gl.arange(0, CHUNK, gl.SliceLayout(1, wgmma_layout(CHUNK))) < span.end
        if SPEC.l2norm:
            squares = start_product(queries, queries.permute((1, 0)))
        scores, lower = start_product(queries, keys.permute((1, 0))), start_product(keys, keys.permute((1, 0)))
        if SPEC.l2norm:
            squares, scores, lower = warpgroup_mma_wait(0, deps=[squares, scores, lower])
            query_norms, key_norms = _inverse_norms(squares, present), _inverse_norms(lower, present)
            scores, lower = scores * query_norms[:, None], lower * key_norms[:, None]
            query_factors, key_factors = _by_token(query_norms) * scale, _by_token(key_norms)
        else:
            scores, lower = warpgroup_mma_wait(0, deps=[scores, lower])
            key_factors = gl.full_like(own_gates[0], 1.0)
            query_factors = key_factors * scale
        store_vectors(vectors, own_gates, query_factors, key_factors, chunk, heads, places, members < GROUP, SPEC)
        if first < span.end:
            sums, weights = _share(own_gates[0]), _share(own_gates[3] * key_factors)
            barrier()
            own, fixed = diagonals()
            is_seen = (own >= fixed) & present[:, None]  # the other rows may hold NaN
            scores, lower = gl.where(is_seen, scores * scale, 0.0), gl.where(is_seen, -lower, 0.0)
            entry = chunk * SPEC.heads + key_head * GROUP
            _store_matrices((inverse_desc, scores_desc), scores, lower, sums, weights, entry, GROUP)
