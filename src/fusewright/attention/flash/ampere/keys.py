"""What the two backward kernels that keep keys share, and the kernel that turns their fp32 sums into dQ.

The sums lie in pieces of 8 × 8 in the order of a warp's registers, so that each atomic covers 128 adjacent bytes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.attention.flash import common
from fusewright.attention.flash.ampere import tiles
from fusewright.attention.flash.portable.backward import padded_block
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import cp_async

CONVERTED_ROWS = tl.constexpr(64)


class Slot(NamedTuple):
    """A step's queries. Slots are separate allocations, or the compiler would add barriers between them."""

    q: Any
    d_out: Any
    lse: Any
    delta: Any


@gluon.jit
def allocate_slot(dtype: gl.constexpr, SPEC: gl.constexpr):
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Slot(
        tiles.allocate(dtype, SPEC.block_m, SPEC.width),
        tiles.allocate(dtype, SPEC.block_m, SPEC.value_width),
        gl.allocate_shared_memory(gl.float32, [SPEC.block_m], plain),
        gl.allocate_shared_memory(gl.float32, [SPEC.block_m], plain),
    )


@gluon.jit
def start_slot(call, slot, batch, head, first, SPEC: gl.constexpr):
    tensors, strides, queries = call.tensors, call.strides, call.sizes.queries
    tiles.start_copy(slot.q, tensors.q, strides.q, batch, head, first, queries, SPEC.dim)
    tiles.start_copy(slot.d_out, tensors.d_out, strides.d_out, batch, head, first, queries, SPEC.value_dim)
    rows = gl.arange(0, SPEC.block_m, gl.BlockedLayout([1], [32], [SPEC.warps], [0]))
    places = common.padded_row(call, batch, head, first) + rows
    cp_async(slot.lse, tensors.lse_log2 + places)
    cp_async(slot.delta, tensors.delta + places)


@gluon.jit
def load_keys(call, block, LAYOUT: gl.constexpr, SPEC: gl.constexpr):
    """K in shared memory, and V in registers for a GEMM of that layout. The slots then reuse V's shared memory."""
    tensors, strides, keys = call.tensors, call.strides, call.sizes.keys
    dtype: gl.constexpr = tensors.k.dtype.element_ty
    k, v = tiles.allocate(dtype, SPEC.block_n, SPEC.width), tiles.allocate(dtype, SPEC.block_n, SPEC.value_width)
    tiles.start_copy(k, tensors.k, strides.k, block.batch, block.head, block.first, keys, SPEC.dim)
    tiles.start_copy(v, tensors.v, strides.v, block.batch, block.head, block.first, keys, SPEC.value_dim)
    tiles.await_copies()
    return k, tiles.left_parts(v, LAYOUT, SPEC.value_dim)


@gluon.jit
def weigh(call, slot, k, v, words, LAYOUT: gl.constexpr, SPEC: gl.constexpr):
    """Pᵀ and dSᵀ of a slot's queries, in 16 bits. For each key, `words` has a bit for each query that sees it."""
    gl.static_assert(SPEC.block_m == common.WORD)
    by_query: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    zeros = gl.zeros([SPEC.block_n, SPEC.block_m], gl.float32, LAYOUT)
    scores = common.apply_cap(call, tiles.gemm_nt(k, slot.q, zeros, SPEC.dim, False), SPEC)
    d_weights = tiles.gemm_nt(v, slot.d_out, zeros, SPEC.value_dim, True)
    # Bits 1 and 2 of a place come from the lane. Shifting by those first leaves constants to test against.
    places = gl.arange(0, SPEC.block_m, by_query)[None, :]
    scores = common.hide_unless(scores, words[:, None] >> (places & 6), 1 << (places & ~6))
    weights = gl.exp2(scores * call.sizes.scale_log2 - slot.lse.load(by_query)[None, :])
    d_scores = common.times_cap_slope(weights, scores, SPEC) * (d_weights - slot.delta.load(by_query)[None, :])
    return weights.to(slot.q.dtype), d_scores.to(slot.q.dtype)


@gluon.jit
def add_dq(call, d_scores, k, batch, head, first, SPEC: gl.constexpr):
    """`d_scores` is [keys, queries], in shared memory. A warp takes 32 queries."""
    ROWS: gl.constexpr = d_scores.shape[1]
    layout: gl.constexpr = tiles.mma_layout(ROWS // 32, SPEC.warps // (ROWS // 32))
    dq = tiles.gemm_nn(d_scores, k, gl.zeros([ROWS, SPEC.width], gl.float32, layout), True)
    pieces = dq.reshape([ROWS // 8, 8, SPEC.width // 8, 4, 2]).permute([0, 2, 4, 1, 3]).reshape([ROWS * SPEC.width])
    target = call.tensors.dq_sums + common.padded_row(call, batch, head, first) * SPEC.width
    gl.atomic_add(target + gl.arange(0, ROWS * SPEC.width, pieces.type.layout), pieces, sem="relaxed")


@gluon.jit
def store_gradients(call, block, dk, dv, SPEC: gl.constexpr):
    sizes, kv_heads = call.sizes, call.sizes.heads // call.sizes.group
    common.mark_dk(call, block, dk)
    tiles.store(call.tensors.dk, block, dk * sizes.sm_scale, sizes.keys, kv_heads, SPEC.dim)
    tiles.store(call.tensors.dv, block, dv, sizes.keys, kv_heads, SPEC.value_dim)


@triton.jit
def attention_convert_dq_mma(call, SPEC: tl.constexpr):
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    block = padded_block(call, CONVERTED_ROWS)
    source = call.tensors.dq_sums + common.padded_row(call, block.batch, block.head, block.first) * SPEC.width
    sums = tl.load(source + tl.arange(0, CONVERTED_ROWS * SPEC.width)) * call.sizes.sm_scale
    common.mark_dq(call, block, sums.reshape(CONVERTED_ROWS * SPEC.width // 4, 4))
    pieces = sums.to(call.tensors.dq.dtype.element_ty).reshape(CONVERTED_ROWS // 8, SPEC.width // 8, 2, 8, 4)
    dq = pieces.permute(0, 3, 1, 4, 2).reshape(CONVERTED_ROWS, SPEC.width)
    common.store_rows(call.tensors.dq, block, dq, call.sizes.queries, call.sizes.heads, SPEC.dim)
