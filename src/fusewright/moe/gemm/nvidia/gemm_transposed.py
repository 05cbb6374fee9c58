"""The GEMM of a gradient, x times the matrix itself, on WGMMA or on mma.sync.

A packed tile suits an MMA only if the sum runs along its columns. Here it runs along the rows, so the weights pass
through shared memory in 16 bits, from where either MMA reads them transposed.

Tile: one step (128 columns) of the matrix times block_m, in turns of 64 rows. The operands are swapped, since an M-tile
may have few rows.
Warps: four, of which each dequantises one tile of a turn. With WGMMA they do so while the turn before is multiplied.
Shared memory: `SPEC.stages` turns of the packed weights and of x, and 16 KiB for one turn's dense weights. Two or more
blocks share an SM.
Barriers: no mbarrier. All warps copy, wait for their cp.async groups, and meet before and after each product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusewright.device import hopper
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import barrier, cp_async
from fusewright.moe.gemm.device import expert_of
from fusewright.moe.gemm.nvidia.entry import Work, input_rows, pairs_of_work, quotient, step_count, tile_count
from fusewright.moe.gemm.nvidia.upcast import dequantize_half
from fusewright.moe.gemm.nvidia.weight_tiles import allocate_weights, fetch_weights, load_tiles

ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
BY_TILES = gl.constexpr(gl.DotOperandLayout(0, gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]), 2))


@gluon.jit
def _fetch(call, work, step, packed, inputs, sources, present, turn, slot, SPEC: gl.constexpr):
    """The rows of x have whole tiles, so a mask never divides a vector."""
    if 4 * turn < tile_count(call):
        fetch_weights(call, Work(work.m_tile, work.expert, 4 * turn), packed, slot, step, SPEC)
        rows = 64 * turn + gl.arange(0, 64, gl.SliceLayout(0, ROWS))[None, :]
        cp_async(inputs.index(slot), sources + rows, present & (rows < 16 * tile_count(call)))
    async_copy.commit_group()


@gluon.jit
def _dequantize(packed, slot, GROUPS: gl.constexpr, DTYPE: gl.constexpr):
    tile = load_tiles(packed[0], slot, 0)
    return dequantize_half(tile, 0, GROUPS, BY_TILES, DTYPE), dequantize_half(tile, 1, GROUPS, BY_TILES, DTYPE)


@gluon.jit
def _multiply(sums, dense, rows):
    """On mma.sync, 32 rows of the matrix at a time, which bounds the operands' registers."""
    for part in gl.static_range(2):
        right = rows.slice(32 * part, 32, dim=1).permute((1, 0)).load(gl.DotOperandLayout(1, sums[0].type.layout, 2))
        added = ()
        for half in gl.static_range(2):
            left = dense[half].slice(32 * part, 32, dim=0).permute((1, 0))
            added += (mma_v2(left.load(gl.DotOperandLayout(0, sums[0].type.layout, 2)), right, sums[half]),)
        sums = added
    return sums


@gluon.jit
def _body(call, SPEC: gl.constexpr, WGMMA: gl.constexpr):
    DTYPE: gl.constexpr = call.x.dtype.element_ty
    SHARED: gl.constexpr = hopper.tile_layout(64) if WGMMA else gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    MMA: gl.constexpr = (
        hopper.wgmma_layout(SPEC.block_m) if WGMMA else gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8])
    )
    m_tile = quotient(gl.program_id(0), step_count(call))
    step = gl.program_id(0) - m_tile * step_count(call)
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    expert = expert_of(m_tile, call.m_tile_experts, call.expert_map, call.known_ids, call.experts, SPEC.schedule)
    if expert < 0:
        return

    work = Work(m_tile, expert, 0)
    pairs = pairs_of_work(call, work, gl.arange(0, SPEC.block_m, gl.SliceLayout(1, ROWS)), SPEC)
    sources, present = input_rows(call, pairs)[:, None], (pairs >= 0)[:, None]
    packed, dense = allocate_weights(call, 4, SPEC), ()
    inputs = gl.allocate_shared_memory(DTYPE, [SPEC.stages, SPEC.block_m, 64], SHARED)
    for _half in gl.static_range(2):
        dense += (gl.allocate_shared_memory(DTYPE, [64, 64], SHARED),)
    for stage in range(SPEC.stages):
        _fetch(call, work, step, packed, inputs, sources, present, stage, stage, SPEC)
    async_copy.wait_group(SPEC.stages - 1)
    halves = _dequantize(packed, 0, SPEC.groups[0], DTYPE)

    sums, slot = (gl.zeros([64, SPEC.block_m], gl.float32, MMA),) * 2, 0
    for turn in range((tile_count(call) + 3) >> 2):
        for half in gl.static_range(2):
            dense[half].store(halves[half])
        if WGMMA:
            fence_async_shared()
            barrier()
            rows = inputs.index(slot).permute((1, 0))
            left = warpgroup_mma(dense[0].permute((1, 0)), rows, sums[0], is_async=True)
            right = warpgroup_mma(dense[1].permute((1, 0)), rows, sums[1], is_async=True)
        else:
            sums = _multiply(sums, dense, inputs.index(slot))
        following = gl.where(slot == SPEC.stages - 1, 0, slot + 1)
        async_copy.wait_group(SPEC.stages - 2)
        halves = _dequantize(packed, following, SPEC.groups[0], DTYPE)  # after the last turn, they go unused
        if WGMMA:
            sums = warpgroup_mma_wait(0, deps=(left, right))
            barrier()
        _fetch(call, work, step, packed, inputs, sources, present, turn + SPEC.stages, slot, SPEC)
        slot = following

    targets = call.out + pairs.to(gl.int64)[:, None] * call.columns
    for half in gl.static_range(2):
        columns = 128 * step + 64 * half + gl.arange(0, 64, gl.SliceLayout(0, ROWS))[None, :]
        result = gl.convert_layout(sums[half].to(call.out.dtype.element_ty).permute((1, 0)), ROWS)
        gl.store(targets + columns, result, present & (columns < call.columns))


@gluon.jit
def gemm_transposed_wgmma(call, SPEC: gl.constexpr):
    _body(call, SPEC, True)


@gluon.jit
def gemm_transposed_mma(call, SPEC: gl.constexpr):
    _body(call, SPEC, False)
