"""The choice of block_m, and of the kernels and tilings for small batches."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fusewright.moe.gemm.problem import Gemm, Routing, choose_schedule
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target

MAX_REDUCE_ROUNDS = 16
EARLY_BYTES = 12 * 2**20
SECOND_EARLY_BYTES = 0
GUESS_BYTES = 0
PER_SM_KIB = 114  # the least shared memory of a gemv_gate_up_per_sm block: just over half of an SM's


class Tiling(NamedTuple):
    kernel: str  # its function's name
    tiles: int  # of 16 rows, in each of a block's N-tiles
    warps: int  # a multiple of `tiles` if they also split K; with warp specialization, those of each role
    stages: int  # if it `reduces`: its rounds, times `tiles`
    n_tiles: int = 1  # gate and up are one each
    registers: int | None = None  # of a thread, where two kernels must share an SM

    @property
    def reduces(self) -> bool:
        """Whether the GEMM also weights and adds up each token's pairs."""
        return self.kernel in ("gemv_down_reduce", "gemv_down_per_sm")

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


def early_steps(routing: Routing, gemm: Gemm, schedule: str, is_second: bool) -> int | None:
    """The steps of its weights that `gemm_small_m` brings into L2 while the kernel ahead still runs."""
    step_bytes = max(1, ceil_div(gemm.rows, 16) * tile_bytes(gemm, len(gemm.packings)))
    if is_second:
        return SECOND_EARLY_BYTES // (step_bytes * max(routing.num_pairs, 1)) if schedule == "per_pair" else None
    if routing.experts > 1 and 2 * routing.num_pairs < routing.known_ids:
        return None
    return min(
        (EARLY_BYTES if routing.experts == 1 else GUESS_BYTES) // step_bytes,
        routing.experts * ceil_div(gemm.columns, 128),
    )


def _small_m_tiling(gemm: Gemm, block_m: int, m_tiles: int, target: Target) -> Tiling:
    tiling = _preferred_small_m_tiling(gemm, block_m, m_tiles, target)
    stage = tiling.warps * tile_bytes(gemm, tiling.n_tiles) + tiling.warps // tiling.tiles * block_m * 256
    return tiling._replace(stages=min(tiling.stages, target.shared_bytes // stage))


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
    return Tiling("gemm_small_m", 1, 4, 4, 2 if tiles_each >= 3 else 1)


def _down_reduce_tiling(routing: Routing, down: Gemm, target: Target) -> Tiling | None:
    """Only if all of down's weights can wait in shared memory, and leave room there for gate and up."""
    rounds = ceil_div(routing.top_k * ceil_div(down.columns, 128), 8)
    blocks_each = ceil_div(routing.tokens * ceil_div(down.rows, 16), target.num_sms)
    fits = blocks_each * rounds * 8 * (tile_bytes(down, 1) + 256) <= target.shared_bytes * 3 // 4
    return Tiling("gemv_down_reduce", 1, 8, rounds) if fits and 0 < rounds <= MAX_REDUCE_ROUNDS else None


def _per_sm_tilings(routing: Routing, gated: Gemm, down: Gemm, target: Target) -> list[Tiling] | None:
    """Only if each kernel needs at most one block on an SM, and the two blocks fit there together."""
    if not target.has_pdl or not 0 < routing.num_pairs <= target.num_sms:
        return None
    down_tiles = ceil_div(ceil_div(down.rows, 16), target.num_sms // routing.tokens)
    if down_tiles > (2 if routing.tokens == 1 else 1):
        return None
    rounds = down_tiles * ceil_div(routing.top_k * ceil_div(down.columns, 128), 16)
    room = target.shared_bytes - 1024 - rounds * 16 * tile_bytes(down, 1)
    tiles = ceil_div(ceil_div(gated.rows, 16), target.num_sms // routing.num_pairs)
    turns = ceil_div(gated.columns, 8 * 128)  # that eight warps take for a tile
    if room < PER_SM_KIB * 1024 or not 0 < tiles * turns <= 12 or tiles > 8:  # the kernel is unrolled
        return None

    def stages(warps: int) -> int:
        return (room - padded(tiles) * warps * 128) // (warps * tile_bytes(gated, 2))

    gate_up_tiling = partial(Tiling, "gemv_gate_up_per_sm", tiles, n_tiles=2)
    down_tiling = partial(Tiling, "gemv_down_per_sm", tiles=down_tiles, warps=16, stages=rounds)
    if stages(8) >= tiles * turns:  # every weight is fetched at once
        return [gate_up_tiling(warps=8, stages=tiles * turns, registers=64), down_tiling(registers=96)]
    if turns == 2 and stages(16) >= 2:  # more warps refill the stages sooner
        return [gate_up_tiling(warps=16, stages=stages(16), registers=56), down_tiling(registers=72)]
    return None


def choose_for(
    routing: Routing, gemms: tuple[Gemm, ...], target: Target, large_m_tiling: Callable[[Gemm, int, int, Target], Tiling],
    max_block_m: int, block_rows: int,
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
    elif each <= 8:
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
    if schedule == "per_pair" and routing.reduced and (down := _down_reduce_tiling(routing, gemms[1], target)):
        tilings = _per_sm_tilings(routing, gemms[0], gemms[1], target) or [tilings[0], down]
    return Config(schedule, block_m, tuple(tilings))
