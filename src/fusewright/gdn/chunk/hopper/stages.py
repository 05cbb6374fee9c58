"""The forward's shared memory, and the producer warps that fill it. forward.py has the kernel's header."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
)

from fusewright.device.hopper import make_barriers, plain_layout, tile_layout, wgmma_layout
from fusewright.device.versions import barrier, reinterpret, tma_load
from fusewright.gdn.chunk import common
from fusewright.gdn.chunk.tiles import (
    start_product,
)

CHUNK, DIM, SLOTS = gl.constexpr(64), gl.constexpr(128), gl.constexpr(2)


class Work(NamedTuple):
    """A program's segment."""

    batch: Any
    head: Any
    column: Any  # its first of V, which is its first row of the state
    start: Any
    end: Any
    chunks: Any


class Buffers(NamedTuple):
    q: Any  # this and the next seven have a stage for each chunk
    k: Any
    v: Any  # a tile of 64 columns for each `scan`
    sums: Any  # the running sum of g, in base 2
    totals: Any  # its last element, for every token
    betas: Any
    k_factors: Any  # of K Sᵀ
    q_factors: Any  # of Q Sᵀ
    to_updates: Any  # this and the next have two slots
    to_outputs: Any
    eliminators: Any
    staging: Any  # of the output, for each `scan`
    loaded: Any
    prepared: Any
    done: Any


@gluon.jit
def _tiles(desc, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [COUNT, 1, 1, CHUNK, desc.block_shape[3]], desc.layout)


@gluon.jit
def _squares(DTYPE: gl.constexpr, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(DTYPE, [COUNT, CHUNK, CHUNK], tile_layout(CHUNK))


@gluon.jit
def allocate(k_desc, v_desc, SPEC: gl.constexpr):
    v, staging, vectors = (), (), ()
    for _ in gl.static_range(SPEC.scanners):
        v, staging = v + (_tiles(v_desc, SPEC.stages),), staging + (_tiles(v_desc, 1),)
    for _ in gl.static_range(5):
        vectors += (gl.allocate_shared_memory(gl.float32, [SPEC.stages, CHUNK], plain_layout(1)),)
    return Buffers(
        _tiles(k_desc, SPEC.stages), _tiles(k_desc, SPEC.stages), v,
        vectors[0], vectors[1], vectors[2], vectors[3], vectors[4],
        _squares(k_desc.dtype, SLOTS), _squares(k_desc.dtype, SLOTS), _squares(gl.float16, SPEC.preparers), staging,
        make_barriers(SPEC.stages, 2), make_barriers(SPEC.stages, 1), make_barriers(SPEC.stages, SPEC.scanners),
    )  # fmt: skip


@gluon.jit
def stage_of(turn, SPEC: gl.constexpr):
    return (gl.to_tensor(turn).to(gl.uint32) % SPEC.stages).to(gl.int32)


@gluon.jit
def wait_for(ring, turn, SPEC: gl.constexpr):
    """A fresh barrier passes the wait for the turns just before 0."""
    turn = gl.to_tensor(turn + 2 * SPEC.stages).to(gl.uint32)
    mbarrier.wait(ring.index(stage_of(turn, SPEC)), (turn // SPEC.stages & 1).to(gl.int32))


@gluon.jit
def tile_at(tiles, slot):
    return tiles.index(slot).reshape([CHUNK, tiles.shape[4]])


@gluon.jit
def by_row(vectors, stage):
    return vectors.index(stage).load(gl.SliceLayout(1, wgmma_layout(CHUNK)))


@gluon.jit
def by_column(vectors, stage):
    return vectors.index(stage).load(gl.SliceLayout(0, wgmma_layout(CHUNK)))[None, :]


@gluon.jit
def remainders_in(eliminators):
    return reinterpret(eliminators, gl.bfloat16, [CHUNK, CHUNK], tile_layout(CHUNK))


@gluon.jit
def start_nt(left, right):
    """Starts left × rightᵀ."""
    return start_product(left, right.permute((1, 0)))


@gluon.jit
def load(q_desc, k_desc, v_desc, buffers, work, key_head, SPEC: gl.constexpr):
    BYTES: gl.constexpr = (
        2 if SPEC.outputs else 1
    ) * k_desc.block_type.nbytes + SPEC.scanners * v_desc.block_type.nbytes
    for turn in range(work.chunks):
        stage, first = stage_of(turn, SPEC), work.start + turn * CHUNK
        loaded = buffers.loaded.index(stage)
        wait_for(buffers.done, turn - SPEC.stages, SPEC)
        mbarrier.expect(loaded, BYTES)
        tma_load(k_desc, [work.batch, key_head, first, 0], loaded, buffers.k.index(stage))
        if SPEC.outputs:
            tma_load(q_desc, [work.batch, key_head, first, 0], loaded, buffers.q.index(stage))
        for which in gl.static_range(SPEC.scanners):  # columns past the end arrive as zeros, which is what M needs
            corner = [work.batch, work.head, first, work.column + 64 * which]
            tma_load(v_desc, corner, loaded, buffers.v[which].index(stage))


@gluon.jit
def _add(left, right):
    return left + right


@gluon.jit
def activate(gates, buffers, work, WHICH: gl.constexpr, SPEC: gl.constexpr):
    for turn in range(WHICH, work.chunks, 2):
        rows = work.start + turn * CHUNK + gl.arange(0, CHUNK, gl.BlockedLayout([2], [32], [1], [0]))
        g, beta = common.load_gates(gates, work.batch, work.head, rows, rows < work.end)
        g, beta = common.activate_gates(gates, work.head, g, beta, rows < work.end)
        g *= common.LOG2_E
        sums, totals = gl.associative_scan(g, 0, _add), gl.sum(g, 0) + gl.zeros_like(g)
        stage = stage_of(turn, SPEC)
        wait_for(buffers.done, turn - SPEC.stages, SPEC)
        buffers.sums.index(stage).store(sums)
        buffers.totals.index(stage).store(totals)
        buffers.betas.index(stage).store(beta)
        barrier()
        mbarrier.arrive(buffers.loaded.index(stage))
