"""The backward: a kernel for each row's delta, one that keeps keys for dK and dV, and one that keeps queries for dQ.

The last kernel computes again the blocks whose gradients are not finite. Hopper also uses the first and the last.
"""

import triton
import triton.language as tl

from fusewright.attention.flash import common
from fusewright.attention.flash.entry import Spec
from fusewright.device import softmax
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def padded_block(call, ROWS: tl.constexpr):
    """This program's rows, in a launch that covers every head's queries rounded up to whole tiles."""
    blocks = common.tile_count(call.sizes.queries) * (common.TILE // ROWS)
    head = tl.program_id(0) // blocks
    return common.Block(head // call.sizes.heads, head % call.sizes.heads, tl.program_id(0) % blocks * ROWS)


@triton.jit
def attention_delta(call, SPEC: tl.constexpr):
    """Delta is dO · O, less the gradient of the LSE. It clears `sizes.blocks` words at `counter`, and any dQ sums."""
    block, queries = padded_block(call, SPEC.block_m), call.sizes.queries
    own, columns = block.first + tl.arange(0, SPEC.block_m), tl.arange(0, SPEC.value_width)
    pointers, inside = common.packed_pointers(
        call.tensors.out, block, own, columns, queries, call.sizes.heads, SPEC.value_dim
    )
    d_out = common.load_d_out(call, block.batch, block.head, own, SPEC)
    delta = tl.sum(tl.load(pointers, inside, 0.0).to(tl.float32) * d_out.to(tl.float32), 1)
    places = (block.batch * call.sizes.heads + block.head).to(tl.int64) * queries + own
    unused = tl.sum(tl.abs(d_out.to(tl.float32)), 1) == 0.0
    if call.tensors.d_lse is not None:
        d_lse = tl.load(call.tensors.d_lse + places, own < queries, 0.0)
        delta, unused = delta - d_lse, unused & (d_lse == 0.0)
    lse = tl.load(call.tensors.lse + places, own < queries, -float("inf"))

    # An LSE of +inf gives no weight to rows that see nothing, that the loss does not use, or that lie past the end.
    blind, places = unused | (lse == -float("inf")), common.padded_row(call, block.batch, block.head, own)
    tl.store(call.tensors.lse_log2 + places, tl.where(blind, float("inf"), lse * softmax.LOG2_E))
    tl.store(call.tensors.delta + places, tl.where(blind, 0.0, delta))
    if call.tensors.dq_sums is not None:
        tl.store(call.tensors.dq_sums + places[:, None] * SPEC.width + tl.arange(0, SPEC.width)[None, :], 0.0)
    for first in range(tl.program_id(0) * common.MARK_SCAN, call.sizes.blocks, tl.num_programs(0) * common.MARK_SCAN):
        words = first + tl.arange(0, common.MARK_SCAN)
        tl.store(call.tensors.counter + words, 0, words < call.sizes.blocks)


@triton.jit
def attention_dkv_portable(call, SPEC: tl.constexpr):
    """Scores are computed transposed, so that no computed tile needs transposing."""
    block = common.locate_block(call, tl.program_id(0), SPEC)
    keys = block.first + tl.arange(0, SPEC.block_n)
    k, v = common.load_kv(call, block.batch, block.head, keys, SPEC)
    dk, dv = tl.zeros([SPEC.block_n, SPEC.width], tl.float32), tl.zeros([SPEC.block_n, SPEC.value_width], tl.float32)

    for member in range(call.sizes.group):
        head = block.head * call.sizes.group + member
        mask = common.mask_number(call, block.batch, head)
        loop, ranges = common.mainloop(call, block, mask, SPEC), common.hidden_ranges(call, mask, keys[:, None])
        for full in tl.static_range(2):
            for step in range(loop.partial if full else 0, loop.steps if full else loop.partial):
                queries = common.step_start(call, loop, step, SPEC) + tl.arange(0, SPEC.block_m)
                places = common.padded_row(call, block.batch, head, queries)
                q = common.load_q(call, block.batch, head, queries, SPEC)
                d_out = common.load_d_out(call, block.batch, head, queries, SPEC)
                capped = common.apply_cap(call, tl.dot(k, tl.trans(q)), SPEC)
                weights = tl.exp2(capped * call.sizes.scale_log2 - tl.load(call.tensors.lse_log2 + places)[None, :])
                if not full:
                    weights = tl.where(common.is_hidden(ranges, queries[None, :]), 0.0, weights)
                dv = tl.dot(weights.to(v.dtype), d_out, dv)
                d_weights = tl.dot(v, tl.trans(d_out)) - tl.load(call.tensors.delta + places)[None, :]
                dk = tl.dot((common.times_cap_slope(weights, capped, SPEC) * d_weights).to(k.dtype), q, dk)

    kv_heads = call.sizes.heads // call.sizes.group
    common.mark_dk(call, block, dk)
    common.store_rows(call.tensors.dk, block, dk * call.sizes.sm_scale, call.sizes.keys, kv_heads, SPEC.dim)
    common.store_rows(call.tensors.dv, block, dv, call.sizes.keys, kv_heads, SPEC.value_dim)


@triton.jit
def attention_dq_portable(call, SPEC: tl.constexpr):
    block = common.locate_block(call, tl.program_id(0), SPEC)
    mask = common.mask_number(call, block.batch, block.head)
    loop = common.mainloop(call, block, mask, SPEC)
    own = block.first + tl.arange(0, SPEC.block_m)
    places = common.padded_row(call, block.batch, block.head, own)
    lse, delta = tl.load(call.tensors.lse_log2 + places)[:, None], tl.load(call.tensors.delta + places)[:, None]
    q = common.load_q(call, block.batch, block.head, own, SPEC)
    d_out = common.load_d_out(call, block.batch, block.head, own, SPEC)
    dq = tl.zeros([SPEC.block_m, SPEC.width], tl.float32)

    for full in tl.static_range(2):
        for step in range(loop.partial if full else 0, loop.steps if full else loop.partial):
            keys = common.step_start(call, loop, step, SPEC) + tl.arange(0, SPEC.block_n)
            k, v = common.load_kv(call, block.batch, block.head // call.sizes.group, keys, SPEC)
            capped = common.apply_cap(call, tl.dot(q, tl.trans(k)), SPEC)
            weights = tl.exp2(capped * call.sizes.scale_log2 - lse)
            if not full:
                weights = tl.where(
                    common.is_hidden(common.hidden_ranges(call, mask, keys[None, :]), own[:, None]), 0.0, weights
                )
            d_scores = common.times_cap_slope(weights, capped, SPEC) * (tl.dot(d_out, tl.trans(v)) - delta)
            dq = tl.dot(d_scores.to(k.dtype), k, dq)

    common.mark_dq(call, block, dq)
    common.store_rows(call.tensors.dq, block, dq * call.sizes.sm_scale, call.sizes.queries, call.sizes.heads, SPEC.dim)


@triton.jit
def _replace(tensor, block, tile, length, heads, DIM: tl.constexpr):
    """Rows that were finite keep their bits."""
    own, columns = block.first + tl.arange(0, tile.shape[0]), tl.arange(0, tile.shape[1])
    pointers, inside = common.packed_pointers(tensor, block, own, columns, length, heads, DIM)
    bad = common.nonfinite_rows(tl.load(pointers, inside, 0.0))
    tl.store(pointers, tile.to(tensor.dtype.element_ty), inside & bad[:, None])


@triton.jit
def _weigh(call, products, d_weights, hidden, places, SPEC: tl.constexpr):
    """P and dS. Both are exactly 0 for hidden pairs, and for rows that pass on no gradient."""
    lse, delta = tl.load(call.tensors.lse_log2 + places), tl.load(call.tensors.delta + places)
    hidden |= lse == float("inf")
    capped = common.apply_cap(call, products, SPEC)
    weights = tl.exp2(capped * call.sizes.scale_log2 - lse)
    d_scores = common.times_cap_slope(weights, capped, SPEC) * (d_weights - delta)
    weights += delta * 0.0  # NaN if the row's dO is not finite, which the product no longer shows
    return tl.where(hidden, 0.0, weights), tl.where(hidden, 0.0, d_scores)


@triton.jit
def _redo_keys(call, block, SPEC: tl.constexpr):
    kv_heads = call.sizes.heads // call.sizes.group
    keys = block.first + tl.arange(0, SPEC.block_n)
    k, v = common.load_kv(call, block.batch, block.head, keys, SPEC)
    dk, dv = tl.zeros([SPEC.block_n, SPEC.width], tl.float32), tl.zeros([SPEC.block_n, SPEC.value_width], tl.float32)
    for member in range(call.sizes.group):
        head = block.head * call.sizes.group + member
        mask = common.mask_number(call, block.batch, head)
        loop = common.mainloop(call, block, mask, SPEC)
        for step in range(loop.steps):
            queries = common.step_start(call, loop, step, SPEC) + tl.arange(0, SPEC.block_m)
            q = common.load_q(call, block.batch, head, queries, SPEC)
            d_out = common.zero_nonfinite(common.load_d_out(call, block.batch, head, queries, SPEC))
            hidden = common.is_hidden(common.hidden_ranges(call, mask, keys[:, None]), queries[None, :])
            places = common.padded_row(call, block.batch, head, queries)[None, :]
            weights, d_scores = _weigh(call, tl.dot(k, tl.trans(q)), tl.dot(v, tl.trans(d_out)), hidden, places, SPEC)
            dv = tl.dot(weights.to(v.dtype), d_out, dv)
            dk = tl.dot(d_scores.to(k.dtype), common.zero_nonfinite(q), dk)
    _replace(call.tensors.dk, block, dk * call.sizes.sm_scale, call.sizes.keys, kv_heads, SPEC.dim)
    _replace(call.tensors.dv, block, dv, call.sizes.keys, kv_heads, SPEC.value_dim)


@triton.jit
def _redo_queries(call, block, SPEC: tl.constexpr):
    mask = common.mask_number(call, block.batch, block.head)
    loop = common.mainloop(call, block, mask, SPEC)
    own = block.first + tl.arange(0, SPEC.block_m)
    places = common.padded_row(call, block.batch, block.head, own)[:, None]
    q = common.load_q(call, block.batch, block.head, own, SPEC)
    d_out = common.load_d_out(call, block.batch, block.head, own, SPEC)
    dq = tl.zeros([SPEC.block_m, SPEC.width], tl.float32)
    for step in range(loop.steps):
        keys = common.step_start(call, loop, step, SPEC) + tl.arange(0, SPEC.block_n)
        k, v = common.load_kv(call, block.batch, block.head // call.sizes.group, keys, SPEC)
        hidden = common.is_hidden(common.hidden_ranges(call, mask, keys[None, :]), own[:, None])
        _, d_scores = _weigh(call, tl.dot(q, tl.trans(k)), tl.dot(d_out, tl.trans(v)), hidden, places, SPEC)
        dq = tl.dot(d_scores.to(k.dtype), common.zero_nonfinite(k), dq)
    _replace(call.tensors.dq, block, dq * call.sizes.sm_scale, call.sizes.queries, call.sizes.heads, SPEC.dim)


@triton.jit
def _redo_marked(call, marks, heads, length, SPEC: tl.constexpr):
    SIZE: tl.constexpr = SPEC.block_n if SPEC.keeps_keys else SPEC.block_m
    PARTS: tl.constexpr = common.TILE // SIZE
    blocks, programs = common.tile_count(length) * PARTS, tl.num_programs(0)
    count = call.sizes.head_count * (1 if SPEC.keeps_keys else call.sizes.group) * blocks
    for first in range(tl.program_id(0), count, programs * common.MARK_SCAN):
        numbers = first + programs * tl.arange(0, common.MARK_SCAN)
        waiting = tl.where(tl.load(marks + numbers // PARTS, numbers < count, 0) != 0, numbers, count)
        number = tl.min(waiting, 0)
        while number < count:
            block = common.block_at(number, heads, blocks, SIZE)
            if SPEC.keeps_keys:
                _redo_keys(call, block, SPEC)
            else:
                _redo_queries(call, block, SPEC)
            number = tl.min(tl.where(waiting > number, waiting, count), 0)


@triton.jit
def attention_redo(call, SPEC: tl.constexpr):
    """The programs take the marked blocks in turn, of keys and then of queries. Mostly they only read the marks."""
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    _redo_marked(call, call.tensors.key_marks, call.sizes.heads // call.sizes.group, call.sizes.keys, SPEC)
    TRANSPOSED: tl.constexpr = Spec(
        SPEC.dim, SPEC.value_dim, SPEC.width, SPEC.value_width, SPEC.capped, SPEC.large_cap,
        keeps_keys=False, block_m=SPEC.block_n, block_n=SPEC.block_m, pdl=SPEC.pdl,
    )  # fmt: skip
    _redo_marked(call, call.tensors.query_marks, call.sizes.heads, call.sizes.queries, TRANSPOSED)
