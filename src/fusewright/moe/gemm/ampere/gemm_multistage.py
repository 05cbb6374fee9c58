"""The GEMM for block_m of 32 or 64, on mma.sync. With full M-tiles it is bound by the tensor cores.

Tile: one or two N-tiles of 16 × `SPEC.tiles` rows, times block_m, in steps of 128 along K.
Warps: each dequantises its own tiles of every N-tile into registers, and multiplies them by all the rows of x. So no
weight is dequantised twice. Weights are the MMA's second operand, which leaves neighbours in a row of the result
together in a thread.
Shared memory: `SPEC.stages` steps of the packed weights, and one more of x. A step's weights move to registers at its
start, so their slot is refilled a step sooner than that of x. The epilogue reuses the memory.
Barriers: no mbarrier. All warps both copy and multiply, and wait for their cp.async groups.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import cp_async
from fusewright.moe.gemm.nvidia.entry import epilogue, find_work, input_rows, pairs_of_work, step_count
from fusewright.moe.gemm.nvidia.upcast import dequantize
from fusewright.moe.gemm.nvidia.weight_tiles import allocate_weights, fetch_weights, load_tiles


@gluon.constexpr_function
def _mma_layout(warps_m, warps_n):
    return gl.NVMMADistributedLayout([2, 0], [warps_m, warps_n], [16, 8])


@gluon.constexpr_function
def _row_layout(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _fetch(call, work, n_tiles, inputs, sources, present, weight_slot, input_slot, step, SPEC: gl.constexpr):
    if step < step_count(call):
        fetch_weights(call, work, n_tiles, weight_slot, step, SPEC)
        columns = 128 * step + gl.arange(0, 128, gl.SliceLayout(0, sources.type.layout))[None, :]
        cp_async(inputs.index(input_slot), sources + columns, present & (columns < call.columns))
    async_copy.commit_group()


@gluon.jit
def _weight_operand(tile, QUARTER: gl.constexpr, GROUPS: gl.constexpr, DTYPE: gl.constexpr):
    """[32, 16 × warps]. An MMA takes eight rows of weights, so the upper halves of all the warps' tiles come first."""
    WARPS: gl.constexpr = gl.num_warps()
    words, factors = tile
    BY_ROWS: gl.constexpr = gl.DotOperandLayout(0, _mma_layout(WARPS, 1), 2)
    weights = dequantize(words[QUARTER // 2], factors, QUARTER * GROUPS // 4, QUARTER % 2, 2, BY_ROWS, DTYPE)
    weights = weights.reshape([WARPS, 2, 8, 32]).permute((3, 1, 0, 2)).reshape([32, 16 * WARPS])
    return gl.convert_layout(weights, gl.DotOperandLayout(1, _mma_layout(1, WARPS), 2), assert_trivial=True)


@gluon.jit
def _by_weight_rows(sums):
    """[pairs, 16 × warps] in the order of `_weight_operand`, to [16 × warps, pairs] in the order of the matrix."""
    PAIRS: gl.constexpr = sums.shape[0]
    return sums.reshape([PAIRS, 2, gl.num_warps(), 8]).permute((2, 1, 3, 0)).reshape([16 * gl.num_warps(), PAIRS])


@gluon.jit
def _multiply_step(sums, tiles, inputs, CHUNKS: gl.constexpr, SPEC: gl.constexpr):
    """`sums` is in the order (chunk of the M-tile, tile). Only the first CHUNKS are multiplied."""
    CHUNK: gl.constexpr = sums[0].shape[0]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _mma_layout(1, gl.num_warps()), 2)
    for quarter in gl.static_range(4):
        weights, added = (), ()
        for tile in gl.static_range(len(tiles)):
            weights += (_weight_operand(tiles[tile], quarter, SPEC.groups[tile % len(SPEC.groups)], inputs.dtype),)
        for chunk in gl.static_range(CHUNKS):
            rows = inputs.slice(CHUNK * chunk, CHUNK, dim=0).slice(32 * quarter, 32, dim=1).load(OPERAND)
            for tile in gl.static_range(len(tiles)):
                added += (mma_v2(rows, weights[tile], sums[chunk * len(tiles) + tile]),)
        for unused in gl.static_range(len(added), len(sums)):
            added += (sums[unused],)
        sums = added
    return sums


@gluon.jit
def _multiply(sums, call, work, n_tiles, inputs, sources, present, CHUNKS: gl.constexpr, SPEC: gl.constexpr):
    weight_slot, input_slot, free_slot = 0, 0, gl.to_tensor(SPEC.stages)
    for step in range(step_count(call)):
        async_copy.wait_group(SPEC.stages - 1)
        tiles = ()
        for first in gl.static_range(0, SPEC.tiles, gl.num_warps()):
            for n_tile in gl.static_range(len(n_tiles)):
                tiles += (load_tiles(n_tiles[n_tile], weight_slot, first),)
        _fetch(call, work, n_tiles, inputs, sources, present, weight_slot, free_slot, step + SPEC.stages, SPEC)
        sums = _multiply_step(sums, tiles, inputs.index(input_slot), CHUNKS, SPEC)
        weight_slot = gl.where(weight_slot == SPEC.stages - 1, 0, weight_slot + 1)
        free_slot, input_slot = input_slot, gl.where(input_slot == SPEC.stages, 0, input_slot + 1)
    return sums


@gluon.jit
def gemm_multistage(call, SPEC: gl.constexpr):
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = _row_layout(WARPS)
    CHUNK: gl.constexpr = max(16, SPEC.block_m // 4)
    CHUNKS: gl.constexpr = SPEC.block_m // CHUNK
    FEWER: gl.constexpr = min(32, SPEC.block_m // 2)
    N_TILES: gl.constexpr = len(SPEC.bits)
    PARTS: gl.constexpr = SPEC.tiles // WARPS

    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    work = find_work(call, gl.program_id(0), SPEC)
    pairs = pairs_of_work(call, work, gl.arange(0, SPEC.block_m, gl.SliceLayout(1, ROWS)), SPEC)
    is_wide = pairs_of_work(call, work, FEWER, SPEC) >= 0
    if work.expert < 0:
        return

    n_tiles = allocate_weights(call, SPEC.tiles, SPEC)
    swizzle: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    inputs = gl.allocate_shared_memory(call.x.dtype.element_ty, [SPEC.stages + 1, SPEC.block_m, 128], swizzle)
    sources, present = input_rows(call, pairs)[:, None], (pairs >= 0)[:, None]
    for stage in range(SPEC.stages):
        _fetch(call, work, n_tiles, inputs, sources, present, stage, stage, stage, SPEC)

    sums = (gl.zeros([CHUNK, 16 * WARPS], gl.float32, _mma_layout(1, WARPS)),) * (CHUNKS * PARTS * N_TILES)
    if is_wide:
        sums = _multiply(sums, call, work, n_tiles, inputs, sources, present, CHUNKS, SPEC)
    else:  # an expert's last M-tile often has few pairs
        sums = _multiply(sums, call, work, n_tiles, inputs, sources, present, FEWER // CHUNK, SPEC)

    results = ()
    for chunk in gl.static_range(CHUNKS):  # loaded together, so that only the first is waited for
        m_offsets = CHUNK * chunk + gl.arange(0, CHUNK, gl.SliceLayout(1, ROWS))[:, None]
        results += (pairs_of_work(call, work, m_offsets, SPEC),)
    for chunk in gl.static_range(CHUNKS):
        if is_wide | (CHUNK * chunk < FEWER):
            for part in gl.static_range(PARTS):
                own = ()
                for n_tile in gl.static_range(N_TILES):
                    own += (_by_weight_rows(sums[(chunk * PARTS + part) * N_TILES + n_tile]),)
                epilogue(call, work, own, 16 * WARPS * part, results[chunk], SPEC)
