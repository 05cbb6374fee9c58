"""A projection for jobs of up to 16 routes. It is bound by reading the weights.

Weights lie on the 16-row side of each product and routes on the narrow side. They are never dequantised: a group's
scale and bias are applied to its fp32 result. Each warp has one tile of each slab. Where a call has too few tiles to
fill the chip, a block's warps also split the steps between them, and add up at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

from fusewright.moe.hopper.entry import find_item, input_rows, seated, step_count, store_results
from fusewright.moe.hopper.slabs import allocate_slabs, fetch_slabs, load_tiles
from fusewright.moe.hopper.widen import group_factors, widen
from fusewright.runtime.hopper import copy_async
from fusewright.runtime.overlap import admit_next_kernel, await_inputs


@gluon.jit
def _fetch_inputs(call, buffer, sources, present, step, SPEC: gl.constexpr):
    """`buffer` is [splits × seats, 128]."""
    places = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, sources.type.layout))[:, None]
    columns = (step + places // SPEC.seats) * 128 + gl.arange(0, 128, gl.SliceLayout(0, sources.type.layout))[None, :]
    copy_async(buffer, sources + columns, present & (columns < call.columns))


@gluon.constexpr_function
def _input_layout(splits, tiles, seats):
    """[splits × seats, 32], as the operand that it will be. A lone seat stands in for all eight."""
    quads = [[0, 0]] * 3 if seats == 1 else [[1, 0], [2, 0], [4, 0]]
    registers = [[0, 1], [0, 8], [0, 16]] + [[8, 0]] * (seats // 16)
    warps = [[0, 0]] * (tiles.bit_length() - 1) + [[seats << bit, 0] for bit in range(splits.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, [[0, 2], [0, 4], *quads], warps, [], [splits * seats, 32])


@gluon.jit
def _load_inputs(buffer, PRODUCT: gl.constexpr, SPEC: gl.constexpr):
    """An operand [splits, 32, seats] for each quarter of the step."""
    SPLITS: gl.constexpr = buffer.shape[0] // SPEC.seats
    OPERAND: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, 2)
    quarters = ()
    for quarter in gl.static_range(4):
        inputs = buffer.slice(32 * quarter, 32, dim=1).load(_input_layout(SPLITS, SPEC.tiles, SPEC.seats))
        if SPEC.seats == 1:
            inputs = gl.convert_layout(inputs, gl.SliceLayout(2, OPERAND), assert_trivial=True)
            inputs = inputs[:, :, None].broadcast_to([SPLITS, 32, 8])
        else:
            inputs = inputs.reshape([SPLITS, SPEC.seats, 32]).permute((0, 2, 1))
        quarters += (gl.convert_layout(inputs, OPERAND, assert_trivial=True),)
    return quarters


@gluon.jit
def _by_row(factor, sums):
    layout: gl.constexpr = gl.SliceLayout(2, sums.type.layout)
    return gl.convert_layout(factor.reshape(sums.shape[:2]), layout, assert_trivial=True)[:, :, None]


@gluon.jit
def _accumulate(sums, tile, inputs, GROUPS: gl.constexpr):
    """For each group, sums += scale × dot(code + offset, x) + (bias − scale × offset) × sum(x)."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    DTYPE: gl.constexpr = inputs[0].dtype
    words, factors = tile
    MXFP4: gl.constexpr = factors.dtype.is_uint8()
    for group in gl.static_range(GROUPS):
        product, total = gl.zeros_like(sums), gl.zeros_like(sums)
        for quarter in gl.static_range(4 * group // GROUPS, 4 * (group + 1) // GROUPS):
            weights = widen(words[quarter // 2], quarter % 2, 2, MXFP4, DTYPE).reshape(sums.shape[:2] + [32])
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
def project_few(call, SPEC: gl.constexpr):
    WARPS: gl.constexpr = gl.num_warps()
    SPLITS: gl.constexpr = WARPS // SPEC.tiles
    SEATS: gl.constexpr = max(8, SPEC.seats)
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SPLITS, SPEC.tiles, 1], [1, 16, 8])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0])
    LANES: gl.constexpr = min(32, 4 * SPEC.tiles)
    RESULT: gl.constexpr = gl.BlockedLayout([1, 4], [32 // LANES, LANES], [WARPS, 1], [1, 0])

    await_inputs(not SPEC.second)
    admit_next_kernel(True)
    item = find_item(call, gl.program_id(0), SPEC)
    routes = seated(call, item, gl.arange(0, SPLITS * SPEC.seats, gl.SliceLayout(1, ROWS)) % SPEC.seats, SPEC)
    seats = gl.arange(0, SEATS, gl.SliceLayout(1, RESULT))[:, None]
    results = gl.where(seats < SPEC.seats, seated(call, item, seats % SPEC.seats, SPEC), -1)
    if item.expert < 0:
        await_inputs(SPEC.second)  # or this kernel could end before the one ahead of it
        return

    # Rings in shared memory, because ptxas sinks loads into registers down to their first use.
    slabs = allocate_slabs(call, WARPS, SPEC)
    swizzle: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(8, SPEC.seats), [1, 0])
    ring = gl.allocate_shared_memory(call.x.dtype.element_ty, [SPEC.stages, SPLITS * SPEC.seats, 128], swizzle)
    sources, present = input_rows(call, routes)[:, None], (routes >= 0)[:, None]
    if SPEC.second:  # these weights travel while gate and up are still running
        for stage in range(SPEC.stages):
            fetch_slabs(call, item, slabs, stage, stage * SPLITS, SPEC)
        await_inputs(True)
    for stage in range(SPEC.stages):
        if not SPEC.second:
            fetch_slabs(call, item, slabs, stage, stage * SPLITS, SPEC)
        _fetch_inputs(call, ring.index(stage), sources, present, stage * SPLITS, SPEC)
        async_copy.commit_group()

    sums, slot = (), 0
    for _slab in gl.static_range(len(slabs)):
        sums += (gl.zeros([SPLITS, 16 * SPEC.tiles, SEATS], gl.float32, PRODUCT),)
    for ahead in range(SPEC.stages * SPLITS, step_count(call) + SPEC.stages * SPLITS, SPLITS):
        async_copy.wait_group(SPEC.stages - 1)
        inputs, tiles = _load_inputs(ring.index(slot), PRODUCT, SPEC), ()
        for slab in gl.static_range(len(slabs)):
            tiles += (load_tiles(slabs[slab], slot, 0),)
        if ahead < step_count(call):
            fetch_slabs(call, item, slabs, slot, ahead, SPEC)
            _fetch_inputs(call, ring.index(slot), sources, present, ahead, SPEC)
        async_copy.commit_group()
        added = ()
        for slab in gl.static_range(len(slabs)):
            added += (_accumulate(sums[slab], tiles[slab], inputs, SPEC.groups[slab]),)
        sums, slot = added, gl.where(slot == SPEC.stages - 1, 0, slot + 1)

    async_copy.wait_group(0)  # a short matrix leaves slots that are still being zeroed, and their memory is reused
    totals = ()
    for index in gl.static_range(len(slabs)):
        totals += (gl.sum(sums[index], 0),)
    store_results(call, item, totals, 0, results, SPEC)
