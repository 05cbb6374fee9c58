"""The GEMVs, where each M-tile is one row of x: `gemv` for one matrix or for gate and up, and `gemv_down`.

Tile: `gemv` takes `SPEC.tiles` × 16 rows for one pair. `gemv_down` takes as many columns of one token's weighted sum.
Warps: 8 or 16. They split K in steps of 128, and each copies its own weights. In a round, each takes one step.
Shared memory: `SPEC.stages` packed tiles for each warp and matrix. x goes straight to registers.
Barriers: no mbarrier, only cp.async waits. Down fetches its first weights before its PDL wait.

With REGISTERS, a layer runs as at most one block of each kernel on an SM. Such a call lasts as long as its busiest SM,
and with PDL, blocks would crowd onto the SMs that are free first. So a block of gate and up claims over half of an SM's
shared memory, and a block of down over half of its registers. An SM then has room for one of each, but not for two.

An MMA has eight columns, and one row of x would leave seven idle. Here columns 2q and 2q + 1 hold quarter q of the
step, so four registers hold all of x, and the thread that receives those columns needs only that quarter's scale and
bias. Tensors are [warps, 32]: one value for each thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fusewright.device.hopper import plain_layout
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.versions import keep_alive
from fusewright.moe.gemm.device import activate, expert_of
from fusewright.moe.gemm.nvidia.config import PER_SM_KIB
from fusewright.moe.gemm.nvidia.entry import Call, Matrix, Work, biased
from fusewright.moe.gemm.nvidia.gemv_down_long import add_biases, choices_by_round
from fusewright.moe.gemm.nvidia.upcast import code_offset, mxfp4_scales, ones, upcast_pair
from fusewright.moe.gemm.nvidia.weight_tiles import allocate_weights, fetch_by_warp, load_words, prefetch_weights
from fusewright.runtime.sizes import padded

CLAIMED_KIB = gl.constexpr(PER_SM_KIB)
_padded = gluon.constexpr_function(padded)


@gluon.constexpr_function
def thread_layout(warps):
    return gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def warp_numbers():
    return gl.arange(0, gl.num_warps(), gl.SliceLayout(1, thread_layout(gl.num_warps())))


@gluon.jit
def _lanes():
    return gl.arange(0, 32, gl.SliceLayout(0, thread_layout(gl.num_warps())))[None, :]


@gluon.jit
def _by_thread(values):
    return gl.convert_layout(values.reshape([gl.num_warps(), 32]), thread_layout(gl.num_warps()), assert_trivial=True)


@gluon.jit
def load_row(starts, sizes):
    """Warp w's step of x: `sizes[w]` elements from `starts[w]` on, and then zeros. Sizes are whole quarters."""
    columns = _lanes() // 8 * 32 + _lanes() % 4 * 2
    pairs = (starts[:, None] + columns).to(gl.pointer_type(gl.int32))
    row = ()
    for octet in gl.static_range(4):
        row += (gl.load(pairs + 4 * octet, columns < sizes[:, None], 0),)
    return row


@gluon.constexpr_function
def _factor_layout(warps, groups, count):
    """[warps, 8 × groups × count]: thread q of a quad has the `count` factors of quarter q's group."""
    registers = [[0, 1 << bit] for bit in range(count.bit_length() - 1)]
    lanes = [[0, count * ((groups << bit) // 4)] for bit in range(5)]
    others = [[1 << bit, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, others, [], [warps, 8 * groups * count])


@gluon.jit
def _for_quarters(factor):
    """[warps, 8 × groups] to a value for each thread."""
    WARPS: gl.constexpr = factor.shape[0]
    COUNT: gl.constexpr = factor.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 1], [1, COUNT, 32 // COUNT], [WARPS, 1, 1], [2, 1, 0])
    factor = gl.convert_layout(factor, gl.SliceLayout(2, layout), assert_trivial=True)
    return _by_thread(factor[:, :, None].broadcast_to([WARPS, COUNT, 32 // COUNT]))


@gluon.jit
def load_tile(n_tile, slot, GROUPS: gl.constexpr, DTYPE: gl.constexpr):
    """Each warp's tile: 32 pairs of upcast codes, and the scale and any bias of each thread's two rows."""
    WARPS: gl.constexpr = gl.num_warps()
    MXFP4: gl.constexpr = n_tile.factors.dtype.is_uint8()
    halves, pairs = load_words(n_tile, slot, 0), ()
    for index in gl.static_range(32):
        pairs += (_by_thread(upcast_pair(halves[index // 16], index % 16, MXFP4, DTYPE)),)
    factors = n_tile.factors.index(slot).load(_factor_layout(WARPS, GROUPS, 2 if MXFP4 else 4))
    if MXFP4:
        parts = (mxfp4_scales(factors).reshape([WARPS, 8 * GROUPS, 2]),)
    else:
        parts = gl.split(factors.to(gl.float32).reshape([WARPS, 8 * GROUPS, 2, 2]))
    by_row = ()
    for part in gl.static_range(len(parts)):
        upper, lower = gl.split(parts[part])
        by_row += ((_for_quarters(upper), _for_quarters(lower)),)
    return pairs, by_row


@gluon.constexpr_function
def _mma_code(dtype):
    kind = "bf16" if dtype.is_bf16() else "f16"
    operands = "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"


@gluon.jit
def _quarter(pairs, FIRST: gl.constexpr, row, DTYPE: gl.constexpr):
    """Eight pairs times every quarter of x. Thread q of a quad gets its two rows' sums with quarter q."""
    sums = (gl.zeros_like(row[0]).to(gl.float32),) * 4
    for block in gl.static_range(2):
        operands = pairs[FIRST + 4 * block : FIRST + 4 * block + 4] + row[2 * block : 2 * block + 2] + sums
        sums = gl.inline_asm_elementwise(
            _mma_code(DTYPE), "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", operands, (gl.float32,) * 4, True, 1
        )
    return sums[0], sums[2]


@gluon.jit
def multiply(tile, row, BITS: gl.constexpr, DTYPE: gl.constexpr):
    """Partial sums, for `row_sums`: even threads have the upper of their two rows, and odd ones the lower."""
    pairs, factors = tile
    upper, lower = _quarter(pairs, 0, row, DTYPE)
    for quarter in gl.static_range(1, 4):
        others, own = _quarter(pairs, 8 * quarter, row, DTYPE), _lanes() % 4 == quarter
        upper, lower = gl.where(own, others[0], upper), gl.where(own, others[1], lower)
    if len(factors) == 1:
        upper, lower = upper * factors[0][0], lower * factors[0][1]
    else:
        total = _quarter((gl.full_like(row[0], ones(DTYPE)),) * 8, 0, row, DTYPE)[0]
        upper = (upper - code_offset(BITS, 0, DTYPE) * total) * factors[0][0] + total * factors[1][0]
        lower = (lower - code_offset(BITS, 1, DTYPE) * total) * factors[0][1] + total * factors[1][1]
    # ptxas cannot delay a shuffle. Without one it would delay all the above, and spill the MMA results meanwhile.
    even = _lanes() % 2 == 0
    given = gl.where(even, lower, upper)
    taken = gl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=f,f", [given], gl.float32, False, 1)
    return gl.where(even, upper, lower) + taken


@gluon.jit
def row_sums(partial):
    """[warps, 16]"""
    WARPS: gl.constexpr = gl.num_warps()
    return gl.sum(partial.reshape([WARPS, 8, 2, 2]), 2).permute((0, 2, 1)).reshape([WARPS, 16])


@gluon.jit
def _fetch(call, work, n_tiles, PIECE: gl.constexpr, TILES: gl.constexpr, STEPS: gl.constexpr, SPEC: gl.constexpr):
    """Pieces are in the order (tile, round, gate or up). In a round each warp has one step."""
    ROUNDS: gl.constexpr = (STEPS + gl.num_warps() - 1) // gl.num_warps()
    IS_UP: gl.constexpr = PIECE % len(n_tiles)
    TURN: gl.constexpr = PIECE // len(n_tiles)
    TILE: gl.constexpr = TURN // ROUNDS
    FIRST_STEP: gl.constexpr = TURN % ROUNDS * gl.num_warps()
    tile, steps = work.tile + TILE, FIRST_STEP + warp_numbers()
    tiles = work.expert.to(gl.int64) * (STEPS * TILES) + work.tile + warp_numbers() * TILES
    tiles += FIRST_STEP * TILES + TILE
    used = (steps < STEPS) & ((TILES % SPEC.tiles == 0) | (tile < TILES))
    matrix = call.up if IS_UP else call.matrix
    fetch_by_warp(n_tiles[IS_UP], TURN % SPEC.stages, matrix, tiles, used, SPEC.bits[IS_UP])
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["known_ids", "experts", "early_steps"])
def gemv(
    x, out, codes, factors, bias, up_codes, up_factors, up_bias, ids, m_tile_pairs, expert_map, known_ids, experts,
    x_stride, early_steps, TOP_K: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPEC: gl.constexpr,
    REGISTERS: gl.constexpr,
):  # fmt: skip
    """Gate and up, or one matrix. A block has `SPEC.tiles` tiles of one pair, and its warps split the steps."""
    WARPS: gl.constexpr = gl.num_warps()
    TILES: gl.constexpr = (ROWS + 15) // 16
    STEPS: gl.constexpr = (COLUMNS + 127) // 128
    BLOCKS: gl.constexpr = (TILES + SPEC.tiles - 1) // SPEC.tiles
    ROUNDS: gl.constexpr = (STEPS + WARPS - 1) // WARPS
    MATRICES: gl.constexpr = len(SPEC.bits)
    PIECES: gl.constexpr = MATRICES * ROUNDS * SPEC.tiles
    AHEAD: gl.constexpr = MATRICES * SPEC.stages
    DTYPE: gl.constexpr = x.dtype.element_ty
    gate, up = Matrix(codes, factors, bias), Matrix(up_codes, up_factors, up_bias)
    call = Call(x, out, gate, up, ids, None, expert_map, None, known_ids, experts, TOP_K, None, x_stride, ROWS, COLUMNS)
    if REGISTERS is not None:
        keep_alive(gl.allocate_shared_memory(gl.int8, [CLAIMED_KIB, 1024], plain_layout(1)))
    pair, tile = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * SPEC.tiles

    if early_steps is not None:
        prefetch_weights(call, Work(pair, pair, tile), early_steps - pair * STEPS, SPEC)
    pdl_wait(SPEC.pdl)
    expert = expert_of(pair, ids, expert_map, known_ids, experts, SPEC.schedule)
    work, inputs = Work(pair, expert, tile), ()
    for round in gl.static_range(ROUNDS):
        first = (round * WARPS + warp_numbers()) * 128
        inputs += (load_row(x + (pair // TOP_K).to(gl.int64) * x_stride + first, COLUMNS - first),)
    if expert < 0:
        return
    n_tiles = allocate_weights(call, WARPS, SPEC)
    results = gl.allocate_shared_memory(gl.float32, [WARPS, 16 * MATRICES * _padded(SPEC.tiles)], plain_layout(2))
    for piece in gl.static_range(AHEAD):
        _fetch(call, work, n_tiles, piece, TILES, STEPS, SPEC)

    gates, ups = None, None
    for piece in gl.static_range(PIECES):
        pdl_launch_dependents(SPEC.pdl and piece == PIECES - AHEAD)  # down's fetches must not overtake the last
        async_copy.wait_group(min(AHEAD, PIECES - piece) - 1)
        slot = piece // MATRICES % SPEC.stages
        unpacked = load_tile(n_tiles[piece % MATRICES], slot, SPEC.groups[piece % MATRICES], DTYPE)
        if piece + AHEAD < PIECES:
            _fetch(call, work, n_tiles, piece + AHEAD, TILES, STEPS, SPEC)
        part = multiply(unpacked, inputs[piece // MATRICES % ROUNDS], SPEC.bits[piece % MATRICES], DTYPE)
        if piece % MATRICES == 0:
            gates = part if piece // MATRICES % ROUNDS == 0 else gates + part
        else:
            ups = part if piece // MATRICES % ROUNDS == 0 else ups + part
        if (piece + 1) % (MATRICES * ROUNDS) == 0:
            sums = row_sums(gates) if MATRICES == 1 else gl.join(row_sums(gates), row_sums(ups)).reshape([WARPS, 32])
            results.slice(16 * MATRICES * (piece // (MATRICES * ROUNDS)), 16 * MATRICES, dim=1).store(sums)

    totals = gl.sum(results.load(gl.BlockedLayout([WARPS // 2, MATRICES], [2, 16], [1, WARPS], [1, 0])), 0)
    if MATRICES == 2:
        totals, ups = gl.split(totals.reshape([totals.shape[0] // 2, 2]))
    own = gl.arange(0, totals.shape[0], totals.type.layout)
    rows = gl.where(own < 16 * SPEC.tiles, 16 * work.tile + own, ROWS)
    totals = biased(totals, bias, call, work, rows)
    if MATRICES == 2:
        totals = activate(totals, biased(ups, up_bias, call, work, rows), SPEC.activation)
    gl.store(out + pair * ROWS + rows, totals.to(out.dtype.element_ty), rows < ROWS)


@gluon.constexpr_function
def _claim_code(registers):
    """Makes ptxas allocate all the registers that the launch allows, and is otherwise without effect."""
    return f"setmaxnreg.dec.sync.aligned.u32 {registers}; mov.u32 $0, 0;"


@gluon.jit
def _fetch_down(
    matrix, n_tile, slots, first_tile, PIECE: gl.constexpr, TILES: gl.constexpr, STEPS: gl.constexpr, SPEC: gl.constexpr
):
    """Pieces are in the order (tile, round). `slots` has each round's places in the table."""
    ROUND: gl.constexpr = PIECE % len(slots)
    tile = first_tile + PIECE // len(slots)
    tiles = (slots[ROUND] * STEPS + (ROUND * gl.num_warps() + warp_numbers()) % STEPS) * TILES + tile
    used = (slots[ROUND] >= 0) & ((TILES % SPEC.tiles == 0) | (tile < TILES))
    fetch_by_warp(n_tile, PIECE % SPEC.stages, matrix, tiles, used, SPEC.bits[0])


@gluon.jit(do_not_specialize=["known_ids", "experts"])
def gemv_down(
    x, out, codes, factors, bias, ids, weights, expert_map, known_ids, experts,
    TOP_K: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, SPEC: gl.constexpr, REGISTERS: gl.constexpr,
):  # fmt: skip
    """Down and the weighted sum, in pieces as in `gemv_down_long`. As many stages as fit are upcast early."""
    WARPS: gl.constexpr = gl.num_warps()
    TILES: gl.constexpr = (ROWS + 15) // 16
    STEPS: gl.constexpr = (COLUMNS + 127) // 128
    BLOCKS: gl.constexpr = (TILES + SPEC.tiles - 1) // SPEC.tiles
    ROUNDS: gl.constexpr = (TOP_K * STEPS + WARPS - 1) // WARPS
    PIECES: gl.constexpr = SPEC.tiles * ROUNDS
    # x takes 4 registers a round, and a tile 32.
    EARLY: gl.constexpr = 0 if REGISTERS is None else min(SPEC.stages, max(0, REGISTERS - 20 - 4 * PIECES) // 32)
    DTYPE: gl.constexpr = x.dtype.element_ty
    SUM: gl.constexpr = gl.BlockedLayout([WARPS // 2, 1], [2, 16], [1, WARPS], [1, 0])
    matrix = Matrix(codes, factors, bias)
    call = Call(x, out, matrix, None, ids, None, expert_map, None, known_ids, experts, 1, None, COLUMNS, ROWS, COLUMNS)
    token, first_tile, warps = gl.program_id(0) // BLOCKS, gl.program_id(0) % BLOCKS * SPEC.tiles, warp_numbers()
    if REGISTERS is not None:
        gl.inline_asm_elementwise(_claim_code(REGISTERS), "=r", [], gl.int32, False, 1)

    slots, shares = choices_by_round(call, weights, token, warps, STEPS, TOP_K, ROUNDS)
    n_tile = allocate_weights(call, WARPS, SPEC)[0]
    for stage in gl.static_range(SPEC.stages):
        _fetch_down(matrix, n_tile, slots, first_tile, stage, TILES, STEPS, SPEC)
        if stage == EARLY - 1:
            async_copy.commit_group()
    async_copy.commit_group()
    upcast_tiles = ()
    if EARLY > 0:
        async_copy.wait_group(1)
    for stage in gl.static_range(EARLY):
        upcast_tiles += (load_tile(n_tile, stage, SPEC.groups[0], DTYPE),)

    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    inputs = ()
    for round in gl.static_range(ROUNDS):
        pieces = round * WARPS + warps
        first = pieces % STEPS * 128
        starts = x + ((token * TOP_K + pieces // STEPS) * COLUMNS + first)
        inputs += (load_row(starts, gl.where(slots[round] >= 0, COLUMNS - first, 0)),)
    async_copy.wait_group(0)
    partial, partials = None, ()
    for piece in gl.static_range(PIECES):
        if piece >= SPEC.stages:
            async_copy.wait_group(min(SPEC.stages, PIECES - piece) - 1)
        if piece >= EARLY:
            upcast_tiles += (load_tile(n_tile, piece % SPEC.stages, SPEC.groups[0], DTYPE),)
        if piece + SPEC.stages < PIECES:
            _fetch_down(matrix, n_tile, slots, first_tile, piece + SPEC.stages, TILES, STEPS, SPEC)
            async_copy.commit_group()
        part = multiply(upcast_tiles[piece], inputs[piece % ROUNDS], SPEC.bits[0], DTYPE)
        part *= shares[piece % ROUNDS][:, None]
        partial = part if piece % ROUNDS == 0 else partial + part
        if (piece + 1) % ROUNDS == 0:
            partials += (partial,)

    for own in gl.static_range(SPEC.tiles):
        sums = gl.convert_layout(row_sums(partials[own]), SUM)
        rows = 16 * (first_tile + own) + gl.arange(0, 16, gl.SliceLayout(0, SUM))
        sums = add_biases(sums, call, weights, token, gl.arange(0, WARPS, gl.SliceLayout(1, SUM)), rows, TOP_K)
        gl.store(out + token * ROWS + rows, gl.sum(sums, 0).to(out.dtype.element_ty), rows < ROWS)
