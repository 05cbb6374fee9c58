"""The choice of block_m, and of the kernels and tilings for small batches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fusewright.moe.gemm.problem import Gemm, Routing, choose_schedule
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target

MAX_ROUNDS = 16  # of a GEMV, which is unrolled
EARLY_BYTES = 4 * 2**20  # more would delay the kernel ahead by as much as it saves
AMPLE_BYTES = 200_000  # of shared memory, as on Hopper
PER_SM_KIB = 114  # the shared memory that a `gemv` block claims to be alone: just over half of an SM's


class Tiling(NamedTuple):
    kernel: str  # its function's name
    tiles: int  # of 16 rows, in each of a block's N-tiles
    warps: int  # a multiple of `tiles` if they also split K; with warp specialization, those of each role
    stages: int
    n_tiles: int = 1  # gate and up are one each
    registers: int | None = None  # of a thread, if limited. A GEMV then runs as one block on an SM

    @property
    def reduces(self) -> bool:
        """Whether the GEMM also weights and adds up each token's pairs."""
        return self.kernel in ("gemv_down_long", "gemv_down")

    @property
    def is_persistent(self) -> bool:
        return self.kernel == "gemm_warp_specialized"


class Config(NamedTuple):
    schedule: str  # see `choose_schedule`
    block_m: int  # 1, or a multiple of 8 up to 128
    tilings: tuple[Tiling, ...]  # one for each GEMM


def tile_bytes(gemm: Gemm, n_tiles: int) -> int:
    """Of one tile of each N-tile, for one step."""
    sizes = [256 * p.bits + 4096 // p.group_size * p.dtype.itemsize for p in gemm.packings]
    return sum(sizes) * n_tiles // len(sizes)


def early_steps(routing: Routing, gemm: Gemm) -> int | None:
    """How many steps from the table's start a call brings into L2 while the kernel ahead still runs.

    It cannot read the ids yet, so it does this only if most experts are likely to be chosen.
    """
    if 2 * routing.num_pairs < routing.known_ids or routing.known_ids > routing.experts:
        return None
    if not routing.indexed and routing.tokens > 16:  # reading x from L2 bounds such a call
        return None
    most = 2 * EARLY_BYTES if routing.num_pairs >= 4 * routing.experts > 4 else EARLY_BYTES  # every expert is then read
    step_bytes = ceil_div(gemm.rows, 16) * tile_bytes(gemm, len(gemm.packings))
    return min(most // max(step_bytes, 1), routing.experts * ceil_div(gemm.columns, 128))


def _small_m_tiling(gemm: Gemm, block_m: int, m_tiles: int, target: Target) -> Tiling:
    tiling = _preferred_small_m_tiling(gemm, block_m, m_tiles, target)
    return _fitted(tiling, gemm, tiling.warps // tiling.tiles * block_m, target)


def _preferred_small_m_tiling(gemm: Gemm, block_m: int, m_tiles: int, target: Target) -> Tiling:
    """With few tiles for each SM, warps split the steps and more stages hide the latency."""
    tiles_each = m_tiles * ceil_div(gemm.rows, 16) / target.num_sms
    if len(gemm.packings) == 2:
        if block_m == 1 and tiles_each < 16:
            return Tiling("gemm_small_m", 1, 4, 4, 2)
        if tiles_each >= 12:  # a call of one or two waves ends sooner in larger blocks
            return Tiling("gemm_small_m", 4, 4, 2, 2) if tiles_each < 42 else Tiling("gemm_small_m", 2, 2, 3, 2)
        return Tiling("gemm_small_m", 2 if tiles_each >= 6 else 1, 4, 2, 2)
    if tiles_each >= 24:
        return Tiling("gemm_small_m", 4, 4, 2 if gemm.packings[0].bits <= 2 or gemm.columns <= 512 else 3, 2)
    if gemm.columns <= 1024:
        return Tiling("gemm_small_m", 4, 4, 6)
    if block_m == 1 and gemm.columns > 8192:
        return Tiling("gemm_small_m", 1, 8, 3, 2)
    if block_m > 1 and target.shared_bytes >= AMPLE_BYTES and tiles_each <= 1:  # a block has an SM to itself
        return Tiling("gemm_small_m", 1, 8, min(4, ceil_div(gemm.columns, 8 * 128)))
    if block_m == 16 and target.shared_bytes >= AMPLE_BYTES and 2 < tiles_each < 3:  # so that three blocks fit on an SM
        return Tiling("gemm_small_m", 1, 4, 3)
    return Tiling("gemm_small_m", 1, 4, 4, 2 if tiles_each >= 3 else 1)


def _fitted(tiling: Tiling, gemm: Gemm, input_rows: int, target: Target) -> Tiling:
    """With no more stages than fit, if each also holds so many rows of x. 1 KiB is left for the results."""
    stage = tiling.warps * tile_bytes(gemm, tiling.n_tiles) + 256 * input_rows
    return tiling._replace(stages=min(tiling.stages, (target.shared_bytes - 1024) // stage))


def _gemv_tiling(gemm: Gemm, target: Target) -> Tiling | None:
    """Only if most of its warps have a step. Gate and up gain from it up to three rounds, or four that fit."""
    steps, n_tiles = ceil_div(gemm.columns, 128), len(gemm.packings)
    rounds = MAX_ROUNDS if n_tiles == 1 else 4 if target.shared_bytes >= AMPLE_BYTES else 3
    if not 6 <= steps <= 8 * rounds:
        return None
    return _fitted(Tiling("gemv", 1, 8, min(4, ceil_div(steps, 8)), n_tiles), gemm, 0, target)


def _down_tiling(routing: Routing, down: Gemm, target: Target) -> Tiling | None:
    """For down and the weighted sum together. `gemv_down` holds x in registers, so only a few rounds suit it."""
    pieces, blocks = routing.top_k * ceil_div(down.columns, 128), routing.tokens * ceil_div(down.rows, 16)
    if not 0 < pieces <= 8 * MAX_ROUNDS or (pieces < 8 and blocks > 4 * target.num_sms):
        return None
    if pieces <= 64:
        return _fitted(Tiling("gemv_down", 1, 8, min(4, ceil_div(pieces, 8))), down, 0, target)
    if pieces <= 96:
        return _fitted(Tiling("gemv_down", 1, 16, 3), down, 0, target)
    return _fitted(Tiling("gemv_down_long", 1, 8, 6), down, 8, target)


def _per_sm_tilings(routing: Routing, gated: Gemm, down: Gemm, target: Target) -> list[Tiling] | None:
    """Only if each kernel needs at most one block on an SM, and the two blocks fit there together."""
    if not target.has_pdl or not 0 < routing.num_pairs <= target.num_sms:
        return None
    down_tiles = ceil_div(ceil_div(down.rows, 16), target.num_sms // routing.tokens)
    if not 0 < down_tiles <= (2 if routing.tokens == 1 else 1):
        return None
    rounds = down_tiles * ceil_div(routing.top_k * ceil_div(down.columns, 128), 16)
    room = target.shared_bytes - 1024 - rounds * 16 * tile_bytes(down, 1)
    tiles = ceil_div(ceil_div(gated.rows, 16), target.num_sms // routing.num_pairs)
    turns = ceil_div(gated.columns, 8 * 128)  # that eight warps take for a tile
    if room < PER_SM_KIB * 1024 or not 0 < tiles * turns <= 12 or tiles > 8:  # the kernel is unrolled
        return None

    def stages(warps: int) -> int:
        return (room - padded(tiles) * warps * 128) // (warps * tile_bytes(gated, 2))

    gate_up_tiling = partial(Tiling, "gemv", tiles, n_tiles=2)
    down_tiling = partial(Tiling, "gemv_down", tiles=down_tiles, warps=16, stages=rounds)
    if stages(8) >= tiles * turns:  # every weight is fetched at once
        return [gate_up_tiling(warps=8, stages=tiles * turns, registers=64), down_tiling(registers=96)]
    if turns == 2 and stages(16) >= 2:  # more warps refill the stages sooner
        return [gate_up_tiling(warps=16, stages=stages(16), registers=56), down_tiling(registers=72)]
    return None


def choose_for(
    routing: Routing, gemms: tuple[Gemm, ...], target: Target,
    large_m_tiling: Callable[[Gemm, int, int, Target], Tiling], max_block_m: int, block_rows: int,
) -> Config:  # fmt: skip
    """The last three describe the backend's own kernel, whose N-tile has `block_rows` rows."""
    schedule = choose_schedule(routing)
    # Pairs are spread over all the ids that a map knows, also those of experts that are elsewhere.
    local = routing.num_pairs * routing.experts / max(routing.experts, routing.known_ids)
    experts = max(1, int(local) if schedule == "per_pair" else min(routing.experts, int(local)))
    each = 1 if schedule == "per_pair" else local / experts
    # Experts get uneven numbers of pairs, so grouped M-tiles have rows to spare.
    wanted = int(each + 1.5 * each**0.5) if schedule == "grouped" else int(each)
    blocks = experts * ceil_div(gemms[0].rows, block_rows)
    if wanted <= 1 and schedule != "grouped":
        block_m = 1
    elif each <= 8 or (schedule == "dense" and ceil_div(gemms[0].rows, 16) * ceil_div(wanted, 8) <= target.num_sms):
        block_m = 8
    elif blocks * ceil_div(wanted, 16) < target.num_sms:  # too little work for the larger blocks
        block_m = 16
    else:
        block_m = min(max_block_m, padded(wanted, 32))
        while block_m > 32 and blocks * ceil_div(wanted, block_m) < target.num_sms * 3 // 4:
            block_m //= 2
    m_tiles = experts * max(1, ceil_div(int(each), block_m))
    tiling_of = _small_m_tiling if block_m <= 16 else large_m_tiling
    tilings = [tiling_of(gemm, block_m, m_tiles, target) for gemm in gemms]
    if block_m == 1:
        tilings[0] = _gemv_tiling(gemms[0], target) or tilings[0]
    if schedule == "per_pair" and routing.reduced and (down := _down_tiling(routing, gemms[1], target)):
        tilings = _per_sm_tilings(routing, gemms[0], gemms[1], target) or [tilings[0], down]
    return Config(schedule, block_m, tuple(tilings))
