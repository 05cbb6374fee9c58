"""One matrix times very many rows: a kernel writes the weights out in 16 bits, and cuBLAS multiplies.

The other kernels dequantise the matrix once for each M-tile, which costs more than this one pass through memory.
Importing this needs Triton.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.moe import layout
from fusewright.moe.gemm.nvidia.config import Tiling
from fusewright.moe.gemm.problem import Gemm
from fusewright.moe.unpack import load_tiles
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div

SCRATCH_WEIGHTS = 2**26  # 128 MiB. A larger matrix is taken in pieces, each for some of the result's columns


@triton.jit(do_not_specialize=["first_tile", "first_step", "tiles", "all_tiles", "steps"])
def unpack(
    codes, factors, dense, first_tile, first_step, tiles, all_tiles, steps,
    BITS: tl.constexpr, GROUP: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """Fills `dense` [16 × tiles, 128 × steps]. A program takes TILES tiles of one step."""
    tile, step = tl.program_id(0) // steps * TILES, tl.program_id(0) % steps
    first = (first_step + step).to(tl.int64) * all_tiles + first_tile + tile
    weights = load_tiles(codes, factors, first, tiles - tile, TILES, BITS, GROUP)
    rows = 16 * tile + tl.arange(0, 16 * TILES)[:, None]
    places = (rows.to(tl.int64) * steps + step) * 128 + tl.arange(0, 128)[None, :]
    tl.store(dense + places, weights.to(dense.dtype.element_ty), rows < 16 * tiles)


def _multiply(x: Tensor, weights: Tensor, bias: Tensor | None, out: Tensor) -> None:
    torch.mm(x, weights, out=out) if bias is None else torch.addmm(bias, x, weights, out=out)


def add_product(plan: Plan, spec: Gemm, given: dict[str, Any], tiling: Tiling) -> None:
    """`given` has the arguments of `portable.gemm`. For a gradient, the rows of x have whole tiles."""
    x, out, packing = given["x"], given["out"].view(-1, spec.width), spec.packings[0]
    all_tiles, all_steps = ceil_div(spec.rows, layout.TILE), ceil_div(spec.columns, layout.STEP)
    pieces = ceil_div(all_tiles * layout.TILE * all_steps * layout.STEP, SCRATCH_WEIGHTS)
    width = layout.STEP * ceil_div(spec.width, pieces * layout.STEP)
    bias = None if given["bias"] is None else plan.contiguous(given["bias"], out.dtype)
    if spec.transposed:
        x = x.as_strided((len(x), all_tiles * layout.TILE), x.stride())
    for start in range(0, spec.width, width):
        size = min(width, spec.width - start)
        if spec.transposed:
            first_tile, tiles, first_step, steps = 0, all_tiles, start // layout.STEP, ceil_div(size, layout.STEP)
        else:
            first_tile, tiles, first_step, steps = start // layout.TILE, ceil_div(size, layout.TILE), 0, all_steps
        dense = plan.empty((tiles * layout.TILE, steps * layout.STEP), x.dtype)
        plan.launch(
            unpack, (ceil_div(tiles, tiling.tiles) * steps,), num_warps=tiling.warps,
            codes=given["codes"], factors=given["factors"], dense=dense, first_tile=first_tile, first_step=first_step,
            tiles=tiles, all_tiles=all_tiles, steps=steps, BITS=packing.bits, GROUP=packing.group_size,
            TILES=tiling.tiles,
        )  # fmt: skip
        weights = dense[:, :size] if spec.transposed else dense[:size, : spec.columns].T
        piece = slice(start, start + size)
        plan.torch(_multiply, x, weights, None if bias is None else bias[piece], out[:, piece])
