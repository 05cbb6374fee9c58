"""The GEMM for block_m of 1, 8 or 16, on mma.sync. It is bound by reading the weights.

Tile: one or two N-tiles of 16 × `SPEC.tiles` rows, times block_m, in steps of 128 along K. Weights are the MMA's 16-row
operand. They are never dequantised: a group's scale and bias are applied to its fp32 result.
Warps: each has one tile of each N-tile. With more warps than tiles they also split K, and add up at the end.
Shared memory: `SPEC.stages` stages, each with a packed tile for every warp and N-tile, and those steps of x.
Barriers: no mbarrier. All warps both copy and multiply, and wait for their cp.async groups.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import cp_async
from fusewright.moe.gemm.nvidia.entry import Work, epilogue, find_work, input_rows, pairs_of_work, place_of, step_count
from fusewright.moe.gemm.nvidia.upcast import group_factors, upcast
from fusewright.moe.gemm.nvidia.weight_tiles import allocate_weights, fetch_weights, load_tiles, prefetch_weights


@gluon.constexpr_function
def _input_layout(splits, tiles, block_m):
    """[splits × block_m, 32], as the operand that it will be. A single row is repeated eight times."""
    quads = [[0, 0]] * 3 if block_m == 1 else [[1, 0], [2, 0], [4, 0]]
    registers = [[0, 1], [0, 8], [0, 16]] + [[8, 0]] * (block_m // 16)
    warps = [[0, 0]] * (tiles.bit_length() - 1) + [[block_m << bit, 0] for bit in range(splits.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, [[0, 2], [0, 4], *quads], warps, [], [splits * block_m, 32])


@gluon.jit
def load_inputs(buffer, MMA: gl.constexpr, SPEC: gl.constexpr):
    """An operand [splits, 32, block_m] for each quarter of the step."""
    SPLITS: gl.constexpr = buffer.shape[0] // SPEC.block_m
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    quarters = ()
    for quarter in gl.static_range(4):
        inputs = buffer.slice(32 * quarter, 32, dim=1).load(_input_layout(SPLITS, SPEC.tiles, SPEC.block_m))
        if SPEC.block_m == 1:
            inputs = gl.convert_layout(inputs, gl.SliceLayout(2, OPERAND), assert_trivial=True)
            inputs = inputs[:, :, None].broadcast_to([SPLITS, 32, 8])
        else:
            inputs = inputs.reshape([SPLITS, SPEC.block_m, 32]).permute((0, 2, 1))
        quarters += (gl.convert_layout(inputs, OPERAND, assert_trivial=True),)
    return quarters


@gluon.jit
def _by_row(factor, sums):
    layout: gl.constexpr = gl.SliceLayout(2, sums.type.layout)
    return gl.convert_layout(factor.reshape(sums.shape[:2]), layout, assert_trivial=True)[:, :, None]


@gluon.jit
def accumulate(sums, tile, inputs, GROUPS: gl.constexpr):
    """For each group, sums += scale × dot(code + offset, x) + (bias − scale × offset) × sum(x)."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    DTYPE: gl.constexpr = inputs[0].dtype
    words, factors = tile
    MXFP4: gl.constexpr = factors.dtype.is_uint8()
    for group in gl.static_range(GROUPS):
        product, total = gl.zeros_like(sums), gl.zeros_like(sums)
        for quarter in gl.static_range(4 * group // GROUPS, 4 * (group + 1) // GROUPS):
            weights = upcast(words[quarter // 2], quarter % 2, 2, MXFP4, DTYPE).reshape(sums.shape[:2] + [32])
            weights = gl.convert_layout(weights, OPERAND, assert_trivial=True)
            product = mma_v2(weights, inputs[quarter], product)
            if not MXFP4:
                total = mma_v2(gl.full_like(weights, 1), inputs[quarter], total)
        scale, bias, offset = group_factors(factors, group, len(words[0]), DTYPE)
        if not MXFP4:
            sums = gl.fma(total, _by_row(bias - scale * offset, sums), sums)
        sums = gl.fma(product, _by_row(scale, sums), sums)
    return sums


@gluon.jit
def _fetch_inputs(call, buffer, sources, present, step, SPEC: gl.constexpr):
    """`buffer` is [splits × block_m, 128]."""
    places = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, sources.type.layout))[:, None]
    columns = (step + places // SPEC.block_m) * 128 + gl.arange(0, 128, gl.SliceLayout(0, sources.type.layout))[None, :]
    cp_async(buffer, sources + columns, present & (columns < call.columns))


@gluon.jit
def _sum_splits(sums, VECTOR: gl.constexpr, LANES: gl.constexpr):
    """With one trip through shared memory, after which each thread has all the parts of the results that it stores."""
    if sums.shape[0] > 1:
        OWN: gl.constexpr = [sums.shape[0], VECTOR, 1]
        layout: gl.constexpr = gl.BlockedLayout(OWN, [1, LANES, 32 // LANES], [1, 1, gl.num_warps()], [1, 2, 0])
        sums = gl.convert_layout(sums, layout)
    return gl.sum(sums, 0)


@gluon.jit
def gemm_small_m(call, SPEC: gl.constexpr):
    WARPS: gl.constexpr = gl.num_warps()
    SPLITS: gl.constexpr = WARPS // SPEC.tiles
    BLOCK_M: gl.constexpr = max(8, SPEC.block_m)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SPLITS, SPEC.tiles, 1], [1, 16, 8])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0])
    VECTOR: gl.constexpr = 4 if SPLITS == 1 else max(1, BLOCK_M // (2 * SPLITS))
    LANES: gl.constexpr = min(32, 16 * SPEC.tiles // VECTOR)
    RESULT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [WARPS, 1], [1, 0])
    IS_DENSE: gl.constexpr = SPEC.schedule == "dense"  # then no address depends on the kernel ahead

    if call.early_steps is not None:  # the ids may not be written yet, so this is a guess
        m_tile, tile = place_of(call, gl.program_id(0), SPEC)
        prefetch_weights(call, Work(m_tile, m_tile, tile), call.early_steps - m_tile * step_count(call), SPEC)
    pdl_wait(SPEC.pdl and not (SPEC.second or IS_DENSE))
    pdl_launch_dependents(SPEC.pdl and not (SPEC.second or IS_DENSE))
    work = find_work(call, gl.program_id(0), SPEC)
    pairs = pairs_of_work(call, work, gl.arange(0, SPLITS * SPEC.block_m, gl.SliceLayout(1, ROWS)) % SPEC.block_m, SPEC)
    m_offsets = gl.arange(0, BLOCK_M, gl.SliceLayout(1, RESULT))[:, None]
    results = gl.where(m_offsets < SPEC.block_m, pairs_of_work(call, work, m_offsets % SPEC.block_m, SPEC), -1)
    if not IS_DENSE and work.expert < 0:
        pdl_wait(SPEC.second)  # or this kernel could end before the one ahead of it
        return

    # The stages are in shared memory, because ptxas sinks loads into registers down to their first use.
    n_tiles = allocate_weights(call, WARPS, SPEC)
    swizzle: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(8, SPEC.block_m), [1, 0])
    pipeline = gl.allocate_shared_memory(call.x.dtype.element_ty, [SPEC.stages, SPLITS * SPEC.block_m, 128], swizzle)
    sources, present = input_rows(call, pairs)[:, None], (pairs >= 0)[:, None]
    if SPEC.second:  # these weights travel while gate and up are still running
        for stage in range(SPEC.stages):
            fetch_weights(call, work, n_tiles, stage, stage * SPLITS, SPEC)
        pdl_wait(True)
        pdl_launch_dependents(True)
    for stage in range(SPEC.stages):
        pdl_wait(SPEC.pdl and IS_DENSE)  # inside the loop, or ptxas would move it ahead of the addresses
        pdl_launch_dependents(SPEC.pdl and IS_DENSE)
        if not SPEC.second:
            fetch_weights(call, work, n_tiles, stage, stage * SPLITS, SPEC)
        _fetch_inputs(call, pipeline.index(stage), sources, present, stage * SPLITS, SPEC)
        async_copy.commit_group()

    sums, slot = (), 0
    for _n_tile in gl.static_range(len(n_tiles)):
        sums += (gl.zeros([SPLITS, 16 * SPEC.tiles, BLOCK_M], gl.float32, MMA),)
    for ahead in range(SPEC.stages * SPLITS, step_count(call) + SPEC.stages * SPLITS, SPLITS):
        async_copy.wait_group(SPEC.stages - 1)
        inputs, tiles = load_inputs(pipeline.index(slot), MMA, SPEC), ()
        for n_tile in gl.static_range(len(n_tiles)):
            tiles += (load_tiles(n_tiles[n_tile], slot, 0),)
        if ahead < step_count(call):
            fetch_weights(call, work, n_tiles, slot, ahead, SPEC)
            _fetch_inputs(call, pipeline.index(slot), sources, present, ahead, SPEC)
        async_copy.commit_group()
        added = ()
        for n_tile in gl.static_range(len(n_tiles)):
            added += (accumulate(sums[n_tile], tiles[n_tile], inputs, SPEC.groups[n_tile]),)
        sums, slot = added, gl.where(slot == SPEC.stages - 1, 0, slot + 1)

    async_copy.wait_group(0)  # a short matrix leaves slots that are still being zeroed, and their memory is reused
    totals = ()
    for index in gl.static_range(len(n_tiles)):
        totals += (_sum_splits(sums[index], VECTOR, LANES),)
    epilogue(call, work, totals, 0, results, SPEC)
