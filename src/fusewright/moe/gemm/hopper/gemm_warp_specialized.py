"""The persistent GEMM for block_m of 32, 64 or 128, on WGMMA. With full M-tiles it is bound by the tensor cores.

Tile: one or two N-tiles of 128 rows, times block_m, in steps of 128 along K. Each SM's block takes work in turn.
Warps: a producer warpgroup (88 registers) gathers rows of x and the packed weights with cp.async. Each of two consumer
warpgroups (208) dequantises 64 rows of every N-tile into registers, while its previous WGMMA runs.
Shared memory: up to 6 stages, each with one step of the weights and of x. They take all that the epilogue leaves.
Barriers: consumers wait on a stage's `full`, where the producer's 128 threads arrive as their copies land. The
producer waits on its `free`, where both consumers arrive.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fusewright.device import hopper
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import cp_async
from fusewright.moe.gemm.nvidia.entry import epilogue, find_work, input_rows, pairs_of_work, step_count
from fusewright.moe.gemm.nvidia.upcast import dequantize_half
from fusewright.moe.gemm.nvidia.weight_tiles import allocate_weights, fetch_weights, load_tiles

ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
BY_TILES = gl.constexpr(gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]), 2))


@gluon.jit
def producer(call, n_tiles, inputs, pipeline, SPEC: gl.constexpr):
    """As in Triton's own pipelines, the tensor cores read what these copies wrote with no fence between."""
    number, turn = gl.program_id(0), 0
    work = find_work(call, number, SPEC)
    while work.expert >= 0:
        pairs = pairs_of_work(call, work, gl.arange(0, SPEC.block_m, gl.SliceLayout(1, ROWS)), SPEC)
        number += gl.num_programs(0)
        upcoming = find_work(call, number, SPEC)
        sources = input_rows(call, pairs)[:, None] + gl.arange(0, 64, gl.SliceLayout(0, ROWS))[None, :]
        for step in range(step_count(call)):
            slot = hopper.producer_acquire(pipeline, turn)
            fetch_weights(call, work, n_tiles, slot, step, SPEC)
            for half in gl.static_range(2):
                start = 128 * step + 64 * half
                inside = start + gl.arange(0, 64, gl.SliceLayout(0, ROWS)) < call.columns
                cp_async(inputs[half].index(slot), sources + start, (pairs >= 0)[:, None] & inside[None, :])
            hopper.producer_commit_copies(pipeline, slot)
            turn += 1
        work = upcoming


@gluon.jit
def _multiply_step(sums, n_tiles, inputs, slot, INDEX: gl.constexpr, SPEC: gl.constexpr):
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    tiles, finished = (), ()
    for n_tile in gl.static_range(len(n_tiles)):
        tiles += (load_tiles(n_tiles[n_tile], slot, 4 * INDEX),)
    for n_tile in gl.static_range(len(n_tiles)):
        pending = sums[n_tile]
        for half in gl.static_range(2):
            weights = dequantize_half(tiles[n_tile], half, SPEC.groups[n_tile], BY_TILES, inputs[0].dtype)
            weights = gl.convert_layout(weights, OPERAND, assert_trivial=True)
            rows = inputs[half].index(slot).slice(0, sums[0].shape[1], dim=0)
            pending = warpgroup_mma(weights, rows.permute((1, 0)), pending, is_async=True)
            if n_tile + half > 0:
                warpgroup_mma_wait(1, deps=[operand])  # noqa: F821 (frees that piece's registers)
            operand = weights
        finished += (pending,)
    return warpgroup_mma_wait(0, deps=finished + (operand,))[: len(sums)]


@gluon.jit
def _multiply_work(
    call, work, n_tiles, inputs, pipeline, turn, BLOCK_M: gl.constexpr, INDEX: gl.constexpr, SPEC: gl.constexpr
):
    pairs = pairs_of_work(call, work, gl.arange(0, BLOCK_M, gl.SliceLayout(1, ROWS))[:, None], SPEC)
    sums = ()
    for _n_tile in gl.static_range(len(n_tiles)):
        sums += (gl.zeros([64, BLOCK_M], gl.float32, hopper.wgmma_layout(BLOCK_M)),)
    for step in range(step_count(call)):
        slot = hopper.consumer_wait(pipeline, turn + step)
        sums = _multiply_step(sums, n_tiles, inputs, slot, INDEX, SPEC)
        hopper.consumer_release(pipeline, slot)
    epilogue(call, work, sums, 64 * INDEX, pairs, SPEC)


@gluon.jit
def consumer(call, n_tiles, inputs, pipeline, INDEX: gl.constexpr, SPEC: gl.constexpr):
    """An expert's last M-tile often has few pairs, and then takes a narrower WGMMA."""
    FEWER: gl.constexpr = min(32, SPEC.block_m // 2)
    number, turn = gl.program_id(0), 0
    work = find_work(call, number, SPEC)
    probe = pairs_of_work(call, work, FEWER, SPEC)
    while work.expert >= 0:
        number += gl.num_programs(0)
        upcoming = find_work(call, number, SPEC)
        upcoming_probe = pairs_of_work(call, upcoming, FEWER, SPEC)
        if probe < 0:
            _multiply_work(call, work, n_tiles, inputs, pipeline, turn, FEWER, INDEX, SPEC)
        else:
            _multiply_work(call, work, n_tiles, inputs, pipeline, turn, SPEC.block_m, INDEX, SPEC)
        work, probe, turn = upcoming, upcoming_probe, turn + step_count(call)


@gluon.jit
def gemm_warp_specialized(call, SPEC: gl.constexpr):
    n_tiles, inputs = allocate_weights(call, SPEC.tiles, SPEC), ()
    DTYPE: gl.constexpr = call.x.dtype.element_ty
    for _ in gl.static_range(2):
        inputs += (gl.allocate_shared_memory(DTYPE, [SPEC.stages, SPEC.block_m, 64], hopper.tile_layout(64)),)
    pipeline = hopper.make_pipeline(SPEC.stages, 128, 2)
    pdl_wait(True)
    pdl_launch_dependents(True)
    gl.warp_specialize(
        [
            (consumer, (call, n_tiles, inputs, pipeline, 0, SPEC)),
            (consumer, (call, n_tiles, inputs, pipeline, 1, SPEC)),
            (producer, (call, n_tiles, inputs, pipeline, SPEC)),
        ],
        [4, 4],
        [208, 88],
    )
