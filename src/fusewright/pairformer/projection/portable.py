"""The norm and its projections in Triton, for any GPU.

A program holds a tile of whole rows, normalised once, and streams chunks of the weights past it. In the backward it
sums the norm's gradient over all projections in registers, and stores its own part of the sums over rows.
"""

import torch
import triton
import triton.language as tl

from fusewright.pairformer import row_tiles as tiles
from fusewright.pairformer.projection.call import Forward, Gradients, wide_of
from fusewright.pairformer.row_tiles import unsupported
from fusewright.pairformer.rows import Tiling, fitted, padded
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]

FORWARD, BACKWARD = Tiling(64, 128, 4, 1), Tiling(64, 64, 4, 2)


@triton.jit(do_not_specialize=["count"])
def pair_projection(
    x, norm_weight, norm_bias, packed, narrow, wide, count, eps,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    tile = tiles.normalised(x, norm_weight, norm_bias, packed, count, eps, SPEC)
    for part in tl.static_range(PARTS):
        for start in range(0, WIDTH, SPEC.chunk):
            result = tiles.projected(tile, packed + part * WIDTH * SPEC.channels, start, WIDTH, SPEC.chunk, SPEC)
            tiles.store(wide[part], count, start, result, WIDTH, SPEC)
    bias = tiles.projected(tile, packed + PARTS * WIDTH * SPEC.channels, 0, HEADS, PADDED_HEADS, SPEC)
    own, heads = tiles.first_row(SPEC) + tl.arange(0, SPEC.rows)[:, None], tl.arange(0, PADDED_HEADS)[None, :]
    tl.store(
        narrow + heads.to(tl.int64) * count + own, bias.to(narrow.dtype.element_ty), (own < count) & (heads < HEADS)
    )


@triton.jit
def _add_gradient(sums, d_result, matrix, count, start, WIDTH: tl.constexpr, CHUNK: tl.constexpr, SPEC: tl.constexpr):
    tile = tiles.operand(tiles.load(d_result, count, start, WIDTH, CHUNK, SPEC), matrix, SPEC)
    part = tiles.weights(matrix, start, 0, WIDTH, SPEC.channels, CHUNK, SPEC.padded)
    return tl.dot(tile, part, sums, input_precision=SPEC.precision)


@triton.jit(do_not_specialize=["count"])
def pair_projection_backward(
    x, norm_weight, norm_bias, packed, d_narrow, d_wide, d_x, normed, partial, count, eps,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    d_normed = tl.zeros([SPEC.rows, SPEC.padded], tl.float32)
    for part in tl.static_range(PARTS):
        for start in range(0, WIDTH, SPEC.chunk):
            matrix = packed + part * WIDTH * SPEC.channels
            d_normed = _add_gradient(d_normed, d_wide[part], matrix, count, start, WIDTH, SPEC.chunk, SPEC)
    if d_narrow is not None:
        last = packed + PARTS * WIDTH * SPEC.channels
        d_normed = _add_gradient(d_normed, d_narrow, last, count, 0, HEADS, PADDED_HEADS, SPEC)

    unit, factor = tiles.standardised(x, count, eps, SPEC)
    result = tiles.biased(tiles.scaled(unit, norm_weight, SPEC), norm_bias, 0, SPEC.channels)
    tiles.store(normed, count, 0, result, SPEC.channels, SPEC)
    channels = tl.arange(0, SPEC.padded)
    own = partial + tl.program_id(0).to(tl.int64) * 2 * SPEC.channels + channels
    tl.store(own, tl.sum(d_normed * unit, 0), channels < SPEC.channels)
    tl.store(own + SPEC.channels, tl.sum(d_normed, 0), channels < SPEC.channels)
    d_unit = tiles.scaled(d_normed, norm_weight, SPEC)
    along = tl.sum(d_unit, 1)[:, None] + unit * tl.sum(d_unit * unit, 1)[:, None]
    tiles.store(d_x, count, 0, factor * (d_unit - along * (1.0 / SPEC.channels)), SPEC.channels, SPEC)


def choose(call: Forward | Gradients, target: Target) -> Tiling:
    best = FORWARD if isinstance(call, Forward) else BACKWARD
    return fitted(best, call.x.shape[1], call.dtype, call.full, target, held=2, streamed=1)


def _sum(partial: torch.Tensor, sums: torch.Tensor) -> None:
    torch.sum(partial, 0, out=sums)


def build(plan: Plan, call: Forward | Gradients, config: Tiling) -> None:
    count, channels = call.x.shape
    spec = tiles.spec_of(config, channels, call.dtype, call.full, plan)
    wide = wide_of(call) if isinstance(call, Forward) else call.wide
    packed = tiles.pack(plan, wide if call.narrow is None else [*wide, call.narrow], call.dtype, spec)
    heads = 1 if call.narrow is None else len(call.narrow)
    shared = dict(
        x=call.x, norm_weight=call.norm_weight, norm_bias=call.norm_bias, packed=packed, eps=call.eps, PARTS=len(wide),
        WIDTH=len(wide[0]) if wide else 0, HEADS=heads, PADDED_HEADS=padded(heads), SPEC=spec,
    )  # fmt: skip
    if isinstance(call, Forward):
        narrow, *results = plan.outputs
        tiles.launch(
            plan, pair_projection, config, count, narrow=narrow, wide=tuple(results) if wide else None, **shared
        )
        return
    d_x, normed, sums = plan.outputs
    partial = plan.empty((ceil_div(count, config.rows), 2, channels), torch.float32)
    tiles.launch(
        plan, pair_projection_backward, config, count, d_narrow=call.d_narrow, d_x=d_x, normed=normed, partial=partial,
        d_wide=tuple(map(plan.contiguous, call.d_wide)) or None, **shared,
    )  # fmt: skip
    plan.torch(_sum, partial, sums)
