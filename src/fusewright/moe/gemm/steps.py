"""The steps of a call on any backend: copy, group, multiply, combine. Importing this needs Triton."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.moe.gemm.api import Call, Matrix, MlpCall
from fusewright.moe.gemm.device import absent_value, slots_of
from fusewright.moe.gemm.grouping import group
from fusewright.moe.gemm.problem import Gemm, Routing, describe, max_m_tiles
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded

CLEARED_ROWS = 16
# Takes the GEMM's number, the routing, the GEMM, and the arguments of `portable.gemm` up to `columns`.
LaunchGemm = Callable[[int, Routing, Gemm, dict[str, Any]], None]


@triton.jit(do_not_specialize=["known_ids", "experts"])
def combine(
    parts, out, ids, weights, expert_map, known_ids, experts, width,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """out[token] = the sum of weights[token, choice] * parts[pair], in fp32."""
    blocks = (width + (COLUMNS - 1)) // COLUMNS
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    choices = tl.arange(0, CHOICES)[:, None]
    pairs = token * TOP_K + choices
    pdl_launch_dependents(PDL)

    # The call's own inputs are ready: its first GEMM waited for them before it launched its dependents.
    chosen = tl.load(ids + pairs, choices < TOP_K, other=-1)
    used = slots_of(chosen, expert_map, known_ids, experts) >= 0
    shares = tl.load(weights + pairs, choices < TOP_K).to(tl.float32)
    shares = tl.where(used, shares, absent_value(chosen, expert_map, known_ids, experts))
    pdl_wait(PDL)
    found = tl.load(parts + pairs * width + columns[None, :], used & (columns[None, :] < width), other=0.0)
    total = tl.sum(found.to(tl.float32) * shares, 0)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), columns < width)


@triton.jit(do_not_specialize=["num_pairs", "known_ids", "experts"])
def clear_skipped(out, ids, expert_map, num_pairs, known_ids, experts, width, ROWS: tl.constexpr, PDL: tl.constexpr):
    """Fills the rows whose ids are outside the table with their `absent_value`."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    chosen = tl.load(ids + rows, rows < num_pairs, other=-1)
    skipped = (slots_of(chosen, expert_map, known_ids, experts) < 0) & (rows < num_pairs)
    if tl.max(skipped.to(tl.int32)) > 0:
        values = absent_value(chosen, expert_map, known_ids, experts)
        for start in range(0, width, 128):
            columns = start + tl.arange(0, 128)[None, :]
            tl.store(out + rows.to(tl.int64) * width + columns, values, skipped & (columns < width))


def _add_weighted_sum(
    plan: Plan, routing: Routing, parts: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None
) -> None:
    """Two warps span the columns, so up to 16 choices are summed within a thread."""
    choices, width, pdl = padded(routing.top_k), parts.shape[1], plan.target.has_pdl
    columns = min(512, 8192 // choices)
    # Unless it is told that it has registers to spare, ptxas lets each choice's load wait for the one before it.
    registers = 255 if plan.target.vendor == "cuda" else None
    plan.launch(
        combine, (routing.tokens * ceil_div(width, columns),), num_warps=2, maxnreg=registers, pdl=pdl,
        parts=parts, out=plan.outputs[0], ids=ids, weights=weights, expert_map=expert_map,
        known_ids=routing.known_ids, experts=routing.experts, width=width,
        TOP_K=routing.top_k, CHOICES=choices, COLUMNS=columns, PDL=pdl,
    )  # fmt: skip


def _add_clearing(plan: Plan, routing: Routing, ids: Tensor, expert_map: Tensor | None) -> None:
    out, pdl = plan.outputs[0], plan.target.has_pdl
    plan.launch(
        clear_skipped, (ceil_div(routing.num_pairs, CLEARED_ROWS),), pdl=pdl, out=out, ids=ids, expert_map=expert_map,
        num_pairs=routing.num_pairs, known_ids=routing.known_ids, experts=routing.experts, width=out.shape[1],
        ROWS=CLEARED_ROWS, PDL=pdl,
    )  # fmt: skip


def _row_stride(x: Tensor) -> int:
    return x.stride(0) if len(x) > 1 else x.shape[1]


def _readable_rows(plan: Plan, x: Tensor) -> Tensor:
    """x as a matrix whose rows start on 16-byte boundaries. Only a gradient's dense rows may have an odd width."""
    x = plan.reshape(x, (-1, x.shape[-1]))
    aligned = _row_stride(x) * x.itemsize % 16 == 0 or _row_stride(x) == x.shape[1]
    return x if x.stride(1) == 1 and aligned and x.data_ptr() % 16 == 0 else plan.copy(x)


def add_steps(plan: Plan, call: Call, schedule: str, block_m: int, launch: LaunchGemm, reduces: bool = False) -> None:
    """A GEMM writes row `pair` of `out` for every pair that has an expert.

    With `reduces`, the last gets `weights` too and writes each token's weighted sum. Later kernels read the call's own
    inputs before their PDL wait, so copies come first, and the first GEMM waits before it launches the next.
    """

    def dense(tensor: Tensor | None) -> Any:
        return None if tensor is None else plan.contiguous(tensor)

    def aligned(tensor: Tensor) -> Tensor:  # the kernels copy codes and factors 16 bytes at a time
        return plan.copy(tensor) if tensor.data_ptr() % 16 else plan.contiguous(tensor)

    routing, specs = describe(call)
    x, ids, expert_map = _readable_rows(plan, call.x), dense(call.expert_ids), dense(call.expert_map)
    weights = dense(call.weights) if isinstance(call, MlpCall) else None
    matrices = iter([Matrix(aligned(codes), aligned(factors), dense(bias)) for codes, factors, bias in call.matrices])

    lists = dict(m_tile_experts=ids, m_tile_pairs=None, expert_map=expert_map)
    if schedule == "grouped":
        count = max_m_tiles(routing, schedule, block_m)
        m_tile_experts, m_tile_pairs = plan.empty((count,), torch.int32), plan.empty((count, block_m), torch.int32)
        group(plan, routing, ids, expert_map, m_tile_experts, m_tile_pairs)
        lists = dict(m_tile_experts=m_tile_experts, m_tile_pairs=m_tile_pairs, expert_map=None)

    for number, spec in enumerate(specs):
        matrix = next(matrices)
        up = next(matrices) if spec.activation else Matrix(None, None, None)
        is_final = number == len(specs) - 1 and (weights is None or reduces)
        out = plan.outputs[0] if is_final else plan.empty((routing.num_pairs, spec.width), spec.out_dtype)
        arguments = dict(
            x=x, out=out, **matrix._asdict(), up_codes=up.codes, up_factors=up.factors, up_bias=up.bias, **lists,
            num_pairs=routing.num_pairs, known_ids=routing.known_ids, experts=routing.experts, fanout=spec.fanout,
            x_stride=_row_stride(x), rows=spec.rows, columns=spec.columns,
        )  # fmt: skip
        launch(number, routing, spec, arguments | dict(weights=weights) if is_final and reduces else arguments)
        x = out

    if weights is not None and not reduces:
        _add_weighted_sum(plan, routing, x, ids, weights, expert_map)
    elif weights is None and ids is not None:
        _add_clearing(plan, routing, ids, expert_map)
