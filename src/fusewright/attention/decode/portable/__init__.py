"""GQA decode in Triton, for every GPU."""

import math

import torch
from torch import Tensor

from fusewright.attention import kv_cache
from fusewright.attention.decode.api import Decode
from fusewright.attention.decode.portable.combine import combine_splits
from fusewright.attention.decode.portable.config import Config, choose
from fusewright.attention.decode.portable.kernel import decode_split_kv
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]

LOG2_E = math.log2(math.e)


def unsupported(call: Decode, target: Target) -> str | None:
    return None


def _with_dense_rows(plan: Plan, tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else plan.copy(tensor)


def build(plan: Plan, call: Decode, config: Config) -> None:
    (requests, queries, heads, dim), (pages, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    if call.q.numel() == 0:
        return
    group, block_d, shares, pdl = heads // kv_heads, padded(dim, 16), config.shares, plan.target.has_pdl
    row_blocks = ceil_div(queries * group, config.block_m)
    slot_rows = kv_heads * row_blocks * config.block_m
    out = plan.outputs[0] if call.out is None else call.out
    if not out.is_contiguous():
        out = plan.empty(out.shape, out.dtype)
    q, table = _with_dense_rows(plan, call.q), None
    if call.page_table is not None and call.capacity:
        table = _with_dense_rows(plan, call.page_table)
    k_cache, v_cache = kv_cache.as_stored(call.k_cache), kv_cache.as_stored(call.v_cache)
    q_unit, unit = kv_cache.stride_unit(q), kv_cache.stride_unit(k_cache, v_cache)
    names = "q_request q_token q_head k_page k_row k_head v_page v_row v_head".split()
    steps = *kv_cache.strides(q, q_unit), *kv_cache.strides(k_cache, unit), *kv_cache.strides(v_cache, unit)
    block_b = 0 if not shares else 1 if requests == 1 else 32 if requests <= 32 else 128 if requests <= 128 else 1024
    shared = dict(
        lengths=plan.contiguous(call.lengths), out=out, lse=plan.outputs[-1],
        parts=plan.empty((2 * shares, slot_rows, block_d), torch.float32) if shares else None,
        part_lses=plan.empty((2 * shares, slot_rows), torch.float32) if shares else None,
        requests=requests, queries=queries, row_blocks=row_blocks, shares=shares, max_length=call.max_length,
        reach=call.reach, KV_HEADS=kv_heads, GROUP=group, DIM=dim, BLOCK_B=block_b, BLOCK_M=config.block_m,
        BLOCK_N=config.block_n, BLOCK_D=block_d, PDL=pdl,
    )  # fmt: skip
    plan.launch(
        decode_split_kv, (kv_heads * row_blocks * (shares or requests),), pdl=pdl,
        num_warps=config.num_warps, num_stages=config.num_stages, **shared, **dict(zip(names, steps, strict=True)),
        q=q, k_cache=k_cache, v_cache=v_cache, k_column=k_cache.stride(3), v_column=v_cache.stride(3),
        table=table, table_stride=0 if table is None else table.stride(0), pages=pages, capacity=call.capacity,
        window=call.window, lookahead=call.lookahead, sinks=None if call.sinks is None else plan.contiguous(call.sinks),
        scale=call.sm_scale / call.soft_cap if call.soft_cap else call.sm_scale * LOG2_E,
        soft_cap=call.soft_cap * LOG2_E if call.soft_cap else None,
        k_scale=call.k_scale, k_scale_stride=kv_cache.scale_stride(call.k_scale),
        v_scale=call.v_scale, v_scale_stride=kv_cache.scale_stride(call.v_scale),
        PAGE_SIZE=0 if table is None else page_size, RING=call.ring, MANY_QUERIES=queries > 1, Q_UNIT=q_unit, UNIT=unit,
        PREFETCH=config.prefetch if k_cache.stride(3) == v_cache.stride(3) == 1 else 0, HAS_FP8=plan.target.has_fp8,
        CARRY=config.carry,
    )  # fmt: skip
    if shares:
        block_s = 64 if requests == 1 else 32 if requests <= 8 else 8
        block_c = min(block_d, 32 if requests == 1 else 64 if requests <= 8 else 512)
        block_r = 1 if requests <= 8 else min(512 // block_c, 8)
        plan.launch(
            combine_splits, (slot_rows // block_r, ceil_div(dim, block_c), min(requests, shares - 1)), pdl=pdl,
            num_warps=4, num_stages=1, **shared, BLOCK_S=block_s, BLOCK_R=block_r, BLOCK_C=block_c, EARLY=config.early,
        )  # fmt: skip
    if call.out is not None and out is not call.out:
        plan.torch(Tensor.copy_, call.out, out)
