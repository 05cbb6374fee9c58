"""A program has one token and a few rows of the projection. Each repeats the norm, which costs less than a launch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusewright.device.norm import normalized, prefetch_rows, rounded
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.norm.add_rms_linear.api import AddRmsLinear
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target


@triton.jit
def add_normalize_project(
    residual, update, weight, projection, bias, total, out, projected, eps, multiplier,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_N: tl.constexpr, OFFSET: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token, first, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N, tl.arange(0, BLOCK)
    offsets, live = token * WIDTH + columns, columns < WIDTH
    rows = first + tl.arange(0, BLOCK_N)
    matrix, present = projection + rows[:, None] * WIDTH + columns[None, :], (rows < ROWS)[:, None] & live[None, :]
    if PDL:
        prefetch_rows(weight, WIDTH, BLOCK)
        prefetch_rows(projection + tl.minimum(rows, ROWS - 1)[:, None] * WIDTH, WIDTH, BLOCK)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)

    gains = tl.load(weight + columns, live, other=0.0).to(tl.float32)
    earlier = tl.load(residual + offsets, live, other=0.0).to(tl.float32)
    x = tl.load(update + offsets, live, other=0.0).to(tl.float32)
    tile = tl.load(matrix, present, other=0.0)
    shift = 0.0 if bias is None else tl.load(bias + rows, rows < ROWS).to(tl.float32)
    x = rounded(rounded(x * multiplier, out) + earlier, out)
    y = rounded(normalized(x, gains, eps, out, WIDTH, OFFSET), out)
    tl.store(total + offsets, x.to(out.dtype.element_ty), live & (first == 0))
    tl.store(out + offsets, y.to(out.dtype.element_ty), live & (first == 0))
    sums = tl.sum(tile.to(tl.float32) * y[None, :], 1) + shift
    tl.store(projected + token * ROWS + rows, sums.to(projected.dtype.element_ty), rows < ROWS)


class Config(NamedTuple):
    block: int  # holds a whole row
    block_n: int
    num_warps: int


def unsupported(call: AddRmsLinear, target: Target) -> str | None:
    return None


def choose(call: AddRmsLinear, target: Target) -> Config:
    (tokens, width), rows = call.update.shape, len(call.projection)
    block = padded(width)
    block_n = 2 if tokens * rows <= 2 * target.num_sms or block > 4096 else 8
    if block_n == 8 and tokens * rows <= 4 * target.num_sms:
        block_n = 4
    each = 256 if block_n == 2 else 512  # columns of a warp. Every warp's sums of the rows must be added up
    return Config(block, block_n, num_warps=min(16, max(1, block // each)))


def build(plan: Plan, call: AddRmsLinear, config: Config) -> None:
    (tokens, width), rows, (total, out, projected) = call.update.shape, len(call.projection), plan.outputs
    given = {name: getattr(call, name) for name in ("residual", "update", "weight", "projection", "bias")}
    dense: dict[str, Any] = {name: None if each is None else plan.contiguous(each) for name, each in given.items()}
    plan.launch(
        add_normalize_project, (tokens, ceil_div(rows, config.block_n)),
        num_warps=config.num_warps, pdl=plan.target.has_pdl,
        **dense,
        total=total, out=out, projected=projected, eps=call.eps, multiplier=call.multiplier,
        WIDTH=width, ROWS=rows, BLOCK=config.block, BLOCK_N=config.block_n, OFFSET=call.offset, PDL=plan.target.has_pdl,
    )  # fmt: skip
