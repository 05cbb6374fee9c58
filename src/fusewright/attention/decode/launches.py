"""The two launches of GQA decode, whose arguments are the same in both backends."""

import math
from typing import Any

import torch
from torch import Tensor

from fusewright.attention import kv_cache
from fusewright.attention.decode.api import Decode
from fusewright.attention.decode.config import MAX_PARTS, Config, rows_of
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div

LOG2_E = math.log2(math.e)
_STRIDES = ["q_request", "q_token", "q_head", "k_page", "k_row", "k_head", "v_page", "v_row", "v_head"]
UNSPECIALIZED: dict[str, Any] = dict(  # so that other batches, capacities and views compile nothing
    do_not_specialize=[
        "requests", "queries", "row_blocks", "shares", "max_length", "reach", "capacity", "window", "lookahead",
        "pages", "table_stride", "k_scale_stride", "v_scale_stride", "with_lse", *_STRIDES,
    ],
    do_not_specialize_on_alignment=["lengths", "table", "sinks", "k_scale", "v_scale"],
)  # fmt: skip


def _with_dense_rows(plan: Plan, tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else plan.copy(tensor)


def _merge_tile(requests: int, config: Config) -> tuple[int, int, int]:
    """The parts, rows and columns that four warps merge at a time. In a small batch, a request has many parts."""
    parts, columns = (8, 128) if requests > 8 else (32, 16) if requests > 1 or config.shares <= 32 else (MAX_PARTS, 16)
    return parts, 4 * columns // min(columns, config.block_d), min(columns, config.block_d)


def build(
    plan: Plan, call: Decode, config: Config, kernels: tuple[Any, Any], k_cache: Tensor, v_cache: Tensor, **own: Any
) -> None:
    """The caches are the call's, as the kernel reads them. `own` has the arguments that only one backend has.

    Strides count in Q_UNITs or UNITs, and the values' are None if they are the keys'. PAGE_SIZE is 0 without a table,
    and BLOCK_B is 0 where each request has its own programs. `soft_cap` and `part_lses` are in base 2, and `scale`
    gives tanh's argument or, without a cap, scores in base 2.
    """
    (requests, queries, heads, dim), (pages, page_size, kv_heads, _) = call.q.shape, call.k_cache.shape
    if call.q.numel() == 0:
        return
    shares, pdl, row_blocks = config.shares, plan.target.has_pdl, ceil_div(rows_of(call), config.block_m)
    slot_rows = kv_heads * row_blocks * config.block_m
    out = plan.outputs[0] if call.out is None else call.out
    if not out.is_contiguous():
        out = plan.empty(out.shape, out.dtype)
    q, table = _with_dense_rows(plan, call.q), None
    if call.page_table is not None and call.capacity:
        table = _with_dense_rows(plan, call.page_table)
    q_unit, unit = kv_cache.stride_unit(q), kv_cache.stride_unit(k_cache, v_cache)
    k_strides, v_strides = kv_cache.strides(k_cache, unit), kv_cache.strides(v_cache, unit)
    strides = *kv_cache.strides(q, q_unit), *k_strides, *([None] * 3 if v_strides == k_strides else v_strides)
    shared: dict[str, Any] = dict(
        lengths=plan.contiguous(call.lengths), out=out, lse=plan.outputs[-1],
        with_lse=int(plan.returned == len(plan.outputs)),
        parts=plan.empty((2 * shares, slot_rows, config.block_d), torch.float32) if shares else None,
        part_lses=plan.empty((2 * shares, slot_rows), torch.float32) if shares else None,
        requests=requests, queries=queries, row_blocks=row_blocks, shares=shares, max_length=call.max_length,
        reach=call.reach, KV_HEADS=kv_heads, GROUP=heads // kv_heads, DIM=dim,
        BLOCK_B=next(size for size in (1, 32, 128, 1024) if size >= requests) if shares else 0,
        BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_D=config.block_d, PDL=pdl,
    )  # fmt: skip
    plan.launch(
        kernels[0], (kv_heads * row_blocks * (shares or requests),), pdl=pdl,
        **shared, **own, **dict(zip(_STRIDES, strides, strict=True)), q=q, k_cache=k_cache, v_cache=v_cache,
        table=table, table_stride=0 if table is None else table.stride(0), pages=pages, capacity=call.capacity,
        window=call.window, lookahead=call.lookahead, sinks=None if call.sinks is None else plan.contiguous(call.sinks),
        scale=call.sm_scale / call.soft_cap if call.soft_cap else call.sm_scale * LOG2_E,
        soft_cap=call.soft_cap * LOG2_E if call.soft_cap else None,
        k_scale=call.k_scale, k_scale_stride=kv_cache.scale_stride(call.k_scale),
        v_scale=call.v_scale, v_scale_stride=kv_cache.scale_stride(call.v_scale),
        PAGE_SIZE=0 if table is None else page_size, RING=call.ring, MANY_QUERIES=queries > 1,
        Q_UNIT=q_unit, UNIT=unit, HAS_FP8=plan.target.has_fp8,
    )  # fmt: skip
    if shares:
        block_s, block_r, block_c = _merge_tile(requests, config)
        grid = ceil_div(slot_rows, block_r), ceil_div(dim, block_c), min(requests, shares - 1)
        tile: dict[str, Any] = dict(BLOCK_S=block_s, BLOCK_R=block_r, BLOCK_C=block_c)
        plan.launch(kernels[1], grid, pdl=pdl, num_stages=1, **shared, **tile)
    if call.out is not None and out is not call.out:
        plan.torch(Tensor.copy_, call.out, out)
