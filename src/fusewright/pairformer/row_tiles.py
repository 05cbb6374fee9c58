"""Device functions for tiles of whole rows, and the packing of weights. Importing this needs Triton.

Matrices are contiguous, and their widths are constexprs. A tile's sides are padded with zeros to powers of two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.pairformer.rows import Tiling, padded
from fusewright.runtime import checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div

PACKED_AT_ONCE = tl.constexpr(1024)


class Spec(NamedTuple):
    rows: int
    chunk: int
    channels: int
    padded: int
    precision: str  # of `tl.dot`
    rounds: bool  # whether operands are rounded to TF32, whose tensor cores would cut their last bits off


@triton.jit
def first_row(SPEC: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * SPEC.rows


@triton.jit
def _places(matrix, count, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SPEC: tl.constexpr):
    rows, columns, first = tl.arange(0, SPEC.rows), start + tl.arange(0, COLUMNS), first_row(SPEC)
    inside = (rows < tl.minimum(count - first, SPEC.rows).to(tl.int32))[:, None]
    if WIDTH % COLUMNS != 0:
        inside = inside & (columns < WIDTH)[None, :]
    return matrix + first * WIDTH + (rows[:, None] * WIDTH + columns[None, :]), inside


@triton.jit
def load(matrix, count, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SPEC: tl.constexpr):
    """Some columns of the program's rows, from a matrix [count, WIDTH]."""
    pointers, inside = _places(matrix, count, start, WIDTH, COLUMNS, SPEC)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(matrix, count, start, tile, WIDTH: tl.constexpr, SPEC: tl.constexpr):
    pointers, inside = _places(matrix, count, start, WIDTH, tile.shape[1], SPEC)
    tl.store(pointers, tile.to(matrix.dtype.element_ty), inside)


@triton.jit
def weights(matrix, row, column, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The tile [ROWS, COLUMNS] of a weight [HEIGHT, WIDTH] that starts at a row and a column."""
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    if HEIGHT % ROWS == 0 and WIDTH % COLUMNS == 0:
        tile = tl.load(matrix + rows * WIDTH + columns)
    else:
        tile = tl.load(matrix + rows * WIDTH + columns, (rows < HEIGHT) & (columns < WIDTH), 0.0)
    return tile


@triton.jit
def vector(values, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """As fp32 [1, COLUMNS]."""
    columns = start + tl.arange(0, COLUMNS)
    return tl.load(values + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def biased(tile, bias, start, WIDTH: tl.constexpr):
    if bias is not None:
        tile += vector(bias, start, WIDTH, tile.shape[1])
    return tile


@triton.jit
def operand(tile, packed, SPEC: tl.constexpr):
    """In the dtype of the packed weights."""
    tile = tile.to(packed.dtype.element_ty)
    if SPEC.rounds:
        rounded = ((tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        tile = tl.where(tile == tile, rounded, tile)
    return tile


@triton.jit
def standardised(x, count, eps, SPEC: tl.constexpr):
    """The program's rows with mean 0 and variance 1, and the factor [rows, 1] that gave them that variance."""
    tile = load(x, count, 0, SPEC.channels, SPEC.padded, SPEC).to(tl.float32)
    tile -= tl.sum(tile, 1)[:, None] * (1.0 / SPEC.channels)
    if SPEC.padded != SPEC.channels:
        tile = tl.where((tl.arange(0, SPEC.padded) < SPEC.channels)[None, :], tile, 0.0)
    factor = tl.rsqrt(tl.sum(tile * tile, 1) * (1.0 / SPEC.channels) + eps)[:, None]
    return tile * factor, factor


@triton.jit
def scaled(tile, norm_weight, SPEC: tl.constexpr):
    if norm_weight is not None:
        tile *= vector(norm_weight, 0, SPEC.channels, SPEC.padded)
    return tile


@triton.jit
def normalised(x, norm_weight, norm_bias, packed, count, eps, SPEC: tl.constexpr):
    """The program's rows after the norm, as an operand."""
    tile, _ = standardised(x, count, eps, SPEC)
    return operand(biased(scaled(tile, norm_weight, SPEC), norm_bias, 0, SPEC.channels), packed, SPEC)


@triton.jit
def projected(tile, matrix, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SPEC: tl.constexpr):
    """Some columns of tile · matrixᵀ, for a matrix [WIDTH, channels]."""
    part = weights(matrix, start, 0, WIDTH, SPEC.channels, COLUMNS, SPEC.padded)
    return tl.dot(tile, tl.trans(part), input_precision=SPEC.precision)


@triton.jit
def add_output(sums, hidden, matrix, start, WIDTH: tl.constexpr, SPEC: tl.constexpr):
    """sums + hidden · matrixᵀ, for a chunk of the columns of a matrix [channels, WIDTH]."""
    part = weights(matrix, 0, start, SPEC.channels, WIDTH, SPEC.padded, SPEC.chunk)
    return tl.dot(operand(hidden, matrix, SPEC), tl.trans(part), sums, input_precision=SPEC.precision)


@triton.jit
def hidden_gradient(d_out, matrix, start, WIDTH: tl.constexpr, SPEC: tl.constexpr):
    """That of `add_output`'s `hidden`."""
    part = weights(matrix, 0, start, SPEC.channels, WIDTH, SPEC.padded, SPEC.chunk)
    return tl.dot(d_out, part, input_precision=SPEC.precision)


@triton.jit
def pairformer_pack_weights(matrices, sizes, packed, SPEC: tl.constexpr):
    places = tl.program_id(0) * PACKED_AT_ONCE + tl.arange(0, PACKED_AT_ONCE)
    for index in tl.static_range(len(matrices)):
        values = tl.load(matrices[index] + places, places < sizes[index], 0.0).to(tl.float32)
        tl.store(packed + places, operand(values, packed, SPEC), places < sizes[index])
        packed += sizes[index]


def spec_of(tiling: Tiling, channels: int, dtype: torch.dtype, full: bool, plan: Plan) -> Spec:
    rounds = dtype == torch.float32 and not full and plan.target.vendor != "hip"
    return Spec(tiling.rows, tiling.chunk, channels, padded(channels), "tf32" if rounds else "ieee", rounds)


def pack(plan: Plan, matrices: Sequence[Tensor], dtype: torch.dtype, spec: Spec) -> Tensor:
    """The matrices as operands, one after the other. Every call packs them anew, since a weight may have changed."""
    sizes = tuple(each.numel() for each in matrices)
    packed = plan.empty((sum(sizes),), dtype)
    plan.launch(
        pairformer_pack_weights, (ceil_div(max(sizes), PACKED_AT_ONCE.value),), num_stages=1, sizes=sizes,
        packed=packed, matrices=tuple(map(plan.contiguous, matrices)), SPEC=Spec(0, 0, 0, 0, "ieee", spec.rounds),
    )  # fmt: skip
    return packed


def launch(plan: Plan, kernel: Any, tiling: Tiling, count: int, **arguments: Any) -> None:
    """A program for each tile of `count` rows. Tensors that are not contiguous are copied."""
    dense: dict[str, Any] = {
        name: plan.contiguous(each) if isinstance(each, Tensor) else each for name, each in arguments.items()
    }
    grid = (ceil_div(count, tiling.rows),)
    plan.launch(kernel, grid, num_warps=tiling.warps, num_stages=tiling.stages, count=count, **dense)


def unsupported(call: Any, target: object) -> str | None:
    checks.dtype("on the portable backend, the pair", call[0], checks.FLOAT_DTYPES)
    return None
