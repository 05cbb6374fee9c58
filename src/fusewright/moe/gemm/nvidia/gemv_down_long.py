"""Down and the weighted sum in one launch, where K is too long for `gemv_down` to hold x in registers.

Tile: 16 columns of one token's output. A piece is one step of 128 along K, for one of the token's experts.
Warps: 8. In each round, each multiplies one piece as in `gemm_small_m`. Their sums are then added.
Shared memory: `SPEC.stages` rounds of the weights and of x. The first weights arrive while gate and up still run.
Barriers: no mbarrier, only cp.async waits. The PDL wait comes before x is copied.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.moe.gemm.device import absent_value, slots_of
from fusewright.moe.gemm.nvidia.entry import Call, Matrix
from fusewright.moe.gemm.nvidia.gemm_small_m import accumulate, load_inputs
from fusewright.moe.gemm.nvidia.weight_tiles import allocate_weights, copy_by_warp, fetch_by_warp, load_tiles


@gluon.jit
def _chosen(call, weights, token, choices, TOP_K: gl.constexpr):
    """Each choice's place in the table, and its weight. They are -1 and `absent_value` for no expert."""
    ids = gl.load(call.m_tile_experts + token * TOP_K + choices, choices < TOP_K, -1)
    shares = gl.load(weights + token * TOP_K + choices, choices < TOP_K).to(gl.float32)
    slots = slots_of(ids, call.expert_map, call.known_ids, call.experts)
    absent = absent_value(ids, call.expert_map, call.known_ids, call.experts)
    return slots.to(gl.int64), gl.where(slots >= 0, shares, absent)


@gluon.jit
def choices_by_round(call, weights, token, warps, STEPS: gl.constexpr, TOP_K: gl.constexpr, ROUNDS: gl.constexpr):
    """For each round, the place in the table and the weight of each warp's piece.

    The call's own inputs are ready: its first GEMM waited for them before it launched this kernel.
    """
    slots, shares = (), ()
    for round in gl.static_range(ROUNDS):
        slot, share = _chosen(call, weights, token, (round * gl.num_warps() + warps) // STEPS, TOP_K)
        slots, shares = slots + (slot,), shares + (share,)
    return slots, shares


@gluon.jit
def add_biases(sums, call, weights, token, warps, rows, TOP_K: gl.constexpr):
    """Deals the choices out to the rows of `sums` [warps, 16], and adds each one's weighted bias."""
    if call.matrix.bias is not None:
        for first_choice in gl.static_range(0, TOP_K, gl.num_warps()):
            slot, share = _chosen(call, weights, token, first_choice + warps, TOP_K)
            present = (slot >= 0)[:, None] & (rows < call.rows)[None, :]
            biases = gl.load(call.matrix.bias + slot[:, None] * call.rows + rows[None, :], present, 0.0)
            sums += biases.to(gl.float32) * share[:, None]
    return sums


@gluon.jit
def _fetch_weights(call, n_tile, slots, warps, tile, ROUND: gl.constexpr, STEPS: gl.constexpr, SPEC: gl.constexpr):
    steps = (ROUND * gl.num_warps() + warps) % STEPS
    tiles = (slots[ROUND] * STEPS + steps) * ((call.rows + 15) // 16) + tile
    fetch_by_warp(n_tile, ROUND % SPEC.stages, call.matrix, tiles, slots[ROUND] >= 0, SPEC.bits[0], True)


@gluon.jit
def _fetch_inputs(call, inputs, slots, warps, first_pair, ROUND: gl.constexpr, STEPS: gl.constexpr):
    pieces = ROUND * gl.num_warps() + warps
    first = pieces % STEPS * 128
    starts = call.x + ((first_pair + pieces // STEPS) * call.columns + first)
    copy_by_warp(inputs.index(ROUND % inputs.shape[0]), starts, gl.where(slots[ROUND] >= 0, call.columns - first, 0))


@gluon.jit(do_not_specialize=["known_ids", "experts"])
def gemv_down_long(
    x, out, codes, factors, bias, ids, weights, expert_map, known_ids, experts,
    TOP_K: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPEC: gl.constexpr,
):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    TILES: gl.constexpr = (ROWS + 15) // 16
    STEPS: gl.constexpr = (COLUMNS + 127) // 128
    ROUNDS: gl.constexpr = (TOP_K * STEPS + WARPS - 1) // WARPS
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    matrix = Matrix(codes, factors, bias)
    call = Call(x, out, matrix, None, ids, None, expert_map, None, known_ids, experts, 1, None, COLUMNS, ROWS, COLUMNS)
    token, tile = gl.program_id(0) // TILES, gl.program_id(0) % TILES
    warps = gl.arange(0, WARPS, gl.SliceLayout(1, gl.SliceLayout(2, MMA)))

    slots, shares = choices_by_round(call, weights, token, warps, STEPS, TOP_K, ROUNDS)
    n_tile = allocate_weights(call, WARPS, SPEC)[0]
    for round in gl.static_range(SPEC.stages):
        _fetch_weights(call, n_tile, slots, warps, tile, round, STEPS, SPEC)

    swizzle: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 1, [1, 0])
    inputs = gl.allocate_shared_memory(x.dtype.element_ty, [SPEC.stages, WARPS, 128], swizzle)
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)  # any earlier, and its blocks would crowd onto the SMs that have room
    for round in gl.static_range(SPEC.stages):
        _fetch_inputs(call, inputs, slots, warps, token * TOP_K, round, STEPS)
    async_copy.commit_group()
    async_copy.wait_group(0)

    sums = gl.zeros([WARPS, 16, 8], gl.float32, MMA)
    for round in gl.static_range(ROUNDS):
        if round >= SPEC.stages:
            async_copy.wait_group(min(SPEC.stages, ROUNDS - round) - 1)
        operands = load_inputs(inputs.index(round % SPEC.stages), MMA, SPEC)
        piece = load_tiles(n_tile, round % SPEC.stages, 0)
        if round + SPEC.stages < ROUNDS:
            _fetch_weights(call, n_tile, slots, warps, tile, round + SPEC.stages, STEPS, SPEC)
            _fetch_inputs(call, inputs, slots, warps, token * TOP_K, round + SPEC.stages, STEPS)
            async_copy.commit_group()
        sums += accumulate(gl.zeros_like(sums), piece, operands, SPEC.groups[0]) * shares[round][:, None, None]
    rows = 16 * tile + gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, MMA)))
    m_offsets = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, MMA)))[None, None, :]
    sums = gl.sum(gl.where(m_offsets == 0, sums, 0.0), 2)  # all eight columns hold the same result
    sums = add_biases(sums, call, weights, token, warps, rows, TOP_K)
    total = gl.sum(gl.convert_layout(sums, gl.BlockedLayout([WARPS, 1], [2, 16], [WARPS, 1], [1, 0])), 0)
    rows = 16 * tile + gl.arange(0, 16, total.type.layout)
    gl.store(out + token * ROWS + rows, total.to(out.dtype.element_ty), rows < ROWS)
