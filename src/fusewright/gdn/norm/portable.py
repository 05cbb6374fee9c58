"""The gated RMSNorm and its backward. A tile is BLOCK_R whole rows.

In the backward, a fixed number of programs take the tiles in turn. Each leaves its part of the weight's gradient, and
a second kernel adds up the parts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn import sums
from fusewright.gdn.activations import activated, slope
from fusewright.gdn.norm.api import GatedNorm, GatedNormBackward
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target

MAX_ROWS = 2**31 - 2**16


@triton.jit
def _tile(source, rows, columns, live, sizes):
    """`source` is a pointer, and the strides of the dimensions that number the rows, innermost first."""
    pointers = source[0] + columns
    for dim in tl.static_range(len(sizes)):
        pointers += (rows % sizes[dim]).to(tl.int64) * source[dim + 1]
        rows //= sizes[dim]
    return tl.load(pointers + rows.to(tl.int64) * source[len(sizes) + 1], live, other=0.0).to(tl.float32)


@triton.jit
def _factor(x, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / WIDTH) + eps)


@triton.jit(do_not_specialize=["count"])
def gated_norm_forward(
    x, z, weight, out, count, sizes, eps,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr, GATE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None], tl.arange(0, BLOCK_W)[None, :]
    live = (rows < count) & (columns < WIDTH)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    values, gates = _tile(x, rows, columns, live, sizes), _tile(z, rows, columns, live, sizes)
    if weight is not None:
        gains = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
        values *= _factor(values, eps, WIDTH) * gains
    found = values * activated(gates, GATE)
    tl.store(out + rows.to(tl.int64) * WIDTH + columns, found.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["count"])
def gated_norm_backward(
    x, z, weight, d_out, d_x, d_z, parts, count, sizes, eps,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr, GATE: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK_W)[None, :]
    gains = 1.0 if weight is None else tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    d_gains = tl.zeros([BLOCK_R, BLOCK_W], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(count, BLOCK_R), tl.num_programs(0)):
        rows = tile * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
        live = (rows < count) & (columns < WIDTH)
        values, gates = _tile(x, rows, columns, live, sizes), _tile(z, rows, columns, live, sizes)
        incoming = _tile(d_out, rows, columns, live, sizes)
        d_values = incoming * activated(gates, GATE)
        if weight is not None:
            factor = tl.where(rows < count, _factor(values, eps, WIDTH), 0.0)  # eps may be 0
            values *= factor
            d_gains += d_values * values
            d_values *= gains
            d_values = factor * (d_values - values * (tl.sum(d_values * values, 1, keep_dims=True) * (1.0 / WIDTH)))
        offsets = rows.to(tl.int64) * WIDTH + columns
        tl.store(d_x + offsets, d_values.to(d_x.dtype.element_ty), live)
        tl.store(d_z + offsets, (incoming * values * gains * slope(gates, GATE)).to(d_z.dtype.element_ty), live)
    if weight is not None:
        tl.store(parts + tl.program_id(0) * WIDTH + columns, tl.sum(d_gains, 0, keep_dims=True), columns < WIDTH)


class Config(NamedTuple):
    block_r: int
    block_w: int  # holds a whole row
    num_warps: int
    programs: int  # the most that the backward has


def unsupported(call: GatedNorm | GatedNormBackward, target: Target) -> str | None:
    return f"x has more than {MAX_ROWS} rows" if call.x.shape[:-1].numel() > MAX_ROWS else None


def choose(call: GatedNorm | GatedNormBackward, target: Target) -> Config:
    block_w = padded(call.x.shape[-1])
    num_warps = min(16, max(4, block_w // 512))
    return Config(max(1, 2048 // block_w), block_w, num_warps, max(1, 12 // num_warps) * target.num_sms)


def _merged(tensors: list[Tensor]) -> list[list[int]]:
    """The fewest dimensions that number the rows, innermost first. Each is its size, then each tensor's stride."""
    dims: list[list[int]] = []
    for size, *strides in list(zip(tensors[0].shape, *(each.stride() for each in tensors), strict=True))[-2::-1]:
        if dims and strides == [dims[-1][0] * stride for stride in dims[-1][1:]]:
            dims[-1][0] *= size
        elif size != 1:
            dims.append([size, *strides])
    return dims or [[1] + [0] * len(tensors)]


def build(plan: Plan, call: GatedNorm | GatedNormBackward, config: Config) -> None:
    names = ("x", "z") if isinstance(call, GatedNorm) else ("x", "z", "d_out")
    tensors = [each if each.stride(-1) == 1 else plan.copy(each) for each in (getattr(call, name) for name in names)]
    sizes, *strides = zip(*_merged(tensors), strict=True)
    count, width = call.x.shape[:-1].numel(), call.x.shape[-1]
    tiles = ceil_div(count, config.block_r)
    common: dict[str, Any] = dict(
        {name: (tensor, *own) for name, tensor, own in zip(names, tensors, strides, strict=True)},
        weight=None if call.weight is None else plan.contiguous(call.weight), count=count, sizes=sizes[:-1],
        eps=call.eps, WIDTH=width, BLOCK_R=config.block_r, BLOCK_W=config.block_w, GATE=call.gate,
        num_warps=config.num_warps,
    )  # fmt: skip
    if isinstance(call, GatedNorm):
        pdl = plan.target.has_pdl
        plan.launch(gated_norm_forward, (tiles,), pdl=pdl, out=plan.outputs[0], PDL=pdl, **common)
        return
    d_x, d_z, d_weight = plan.outputs
    parts = plan.empty((min(tiles, config.programs), 1, width), torch.float32)
    plan.launch(gated_norm_backward, (len(parts),), d_x=d_x, d_z=d_z, parts=parts, **common)
    if call.weight is not None:
        sums.add_up(plan, parts, d_weight[None])
