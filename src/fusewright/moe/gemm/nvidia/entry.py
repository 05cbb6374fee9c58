"""The entry point of the GEMM kernels: their arguments, how a block finds its work, and the epilogue.

An N-tile is `SPEC.tiles` neighbouring tiles of one matrix. A block's work is one M-tile times one or two N-tiles: the
same rows of gate and of up, or else successive rows of the one matrix.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.moe.gemm.api import Matrix
from fusewright.moe.gemm.device import activate, expert_of, pairs_of


class Spec(NamedTuple):
    """What a kernel is compiled for."""

    bits: tuple[int, ...]  # of each N-tile
    groups: tuple[int, ...]  # in a step, for each N-tile
    activation: str | None
    schedule: str
    block_m: int
    tiles: int
    stages: int
    pdl: bool
    second: bool  # whether it overlaps this call's first GEMM, so that only x must be waited for


class Call(NamedTuple):
    x: Any
    out: Any
    matrix: Any
    up: Any
    m_tile_experts: Any
    m_tile_pairs: Any
    expert_map: Any
    num_pairs: Any
    known_ids: Any
    experts: Any
    fanout: Any
    work_count: Any
    x_stride: Any
    rows: Any
    columns: Any
    early_steps: Any = None  # of its weights, that a block brings into L2 before its PDL wait


class Work(NamedTuple):
    m_tile: Any
    expert: Any  # -1 if the M-tile is unused, or the work is past the end
    tile: Any


@gluon.jit(
    do_not_specialize=["num_pairs", "known_ids", "experts", "fanout", "work_count", "early_steps"],
    repr=lambda launch: launch.constants["BODY"].__name__,
)
def gemm(
    x, out, codes, factors, bias, up_codes, up_factors, up_bias, m_tile_experts, m_tile_pairs, expert_map,
    num_pairs, known_ids, experts, fanout, work_count, x_stride, rows, columns, early_steps,
    SPEC: gl.constexpr, BODY: gl.constexpr,
):  # fmt: skip
    call = Call(
        x, out, Matrix(codes, factors, bias), Matrix(up_codes, up_factors, up_bias), m_tile_experts, m_tile_pairs,
        expert_map, num_pairs, known_ids, experts, fanout, work_count, x_stride, gl.to_tensor(rows), columns,
        early_steps,
    )  # fmt: skip
    BODY(call, SPEC)


@gluon.jit
def quotient(count, size):
    return (count.to(gl.uint32) // gl.cast(size, gl.uint32)).to(gl.int32)


@gluon.jit
def tile_count(call):
    return (call.rows + 15) >> 4


@gluon.jit
def step_count(call):
    return (call.columns + 127) >> 7


@gluon.jit
def place_of(call, number, SPEC: gl.constexpr):
    """The M-tile and the first tile of a piece of work. It reads no memory."""
    SPAN: gl.constexpr = SPEC.tiles * (len(SPEC.bits) if SPEC.activation is None else 1)
    blocks = quotient(tile_count(call) + (SPAN - 1), SPAN)
    m_tile = quotient(gl.minimum(number, call.work_count - 1), blocks)
    return m_tile, (number - m_tile * blocks) * SPAN


@gluon.jit
def find_work(call, number, SPEC: gl.constexpr):
    m_tile, tile = place_of(call, number, SPEC)
    expert = expert_of(m_tile, call.m_tile_experts, call.expert_map, call.known_ids, call.experts, SPEC.schedule)
    return Work(m_tile, gl.where(number < call.work_count, expert, -1), tile)


@gluon.jit
def pairs_of_work(call, work, m_offsets, SPEC: gl.constexpr):
    return pairs_of(work.m_tile, m_offsets, call.m_tile_pairs, call.num_pairs, SPEC.block_m, SPEC.schedule)


@gluon.jit
def input_rows(call, pairs):
    """A pointer to each pair's row of x."""
    rows = quotient(gl.maximum(pairs, 0), call.fanout).to(gl.int64)
    return gl.multiple_of(call.x + rows * call.x_stride, 16)


@gluon.jit
def first_tile(work, N_TILE: gl.constexpr, SPEC: gl.constexpr):
    return work.tile + (N_TILE * SPEC.tiles if SPEC.activation is None else 0)


@gluon.jit
def biased(sums, bias, call, work, rows):
    if bias is not None:
        sums += gl.load(bias + work.expert.to(gl.int64) * call.rows + rows, rows < call.rows, 0.0).to(gl.float32)
    return sums


@gluon.jit
def epilogue(call, work, sums, first_row, pairs, SPEC: gl.constexpr):
    """`sums` holds [rows, block_m] for each N-tile, from its `first_row` on. `pairs` is a column [block_m, 1]."""
    ROWS: gl.constexpr = sums[0].shape[0]
    own = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, sums[0].type.layout))[:, None]
    columns = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, pairs.type.layout))[None, :]
    targets = call.out + pairs.to(gl.int64) * call.rows
    for n_tile in gl.static_range(len(sums) if SPEC.activation is None else 1):
        start = 16 * first_tile(work, n_tile, SPEC)
        result = biased(sums[n_tile], call.matrix.bias, call, work, start + own)
        if SPEC.activation is not None:
            result = activate(result, biased(sums[1], call.up.bias, call, work, start + own), SPEC.activation)
        result = gl.convert_layout(result.to(call.out.dtype.element_ty).permute((1, 0)), pairs.type.layout)
        gl.store(targets + (start + columns), result, (pairs >= 0) & (start + columns < call.rows))
