"""Which kernel and tiling each GEMM gets on sm_90."""

from fusewright.moe.gemm.api import Call
from fusewright.moe.gemm.nvidia import config, training_config
from fusewright.moe.gemm.nvidia.config import Config, Tiling, tile_bytes
from fusewright.moe.gemm.problem import Gemm, Routing, describe
from fusewright.runtime.sizes import ceil_div
from fusewright.runtime.target import Target


def _warp_specialized_tiling(gemm: Gemm, block_m: int, m_tiles: int, target: Target) -> Tiling:
    """Stages fill the shared memory that the results do not need on their way out."""
    n_tiles = 2 if len(gemm.packings) == 2 or m_tiles * ceil_div(gemm.rows, 256) >= target.num_sms else 1
    room = target.shared_bytes - 1024 - 2 * min(block_m, 64) * 64 * gemm.out_dtype.itemsize
    stages = min(6, room // (8 * tile_bytes(gemm, n_tiles) + 256 * block_m))
    return Tiling("gemm_warp_specialized", tiles=8, warps=4, stages=stages, n_tiles=n_tiles, registers=168)


def choose_for(routing: Routing, gemms: tuple[Gemm, ...], target: Target) -> Config:
    if found := training_config.choose_for(routing, gemms, target, max_block_m=128, gradient_rows=128):
        return found
    return config.choose_for(routing, gemms, target, _warp_specialized_tiling, max_block_m=128, block_rows=128)


def choose(call: Call, target: Target) -> Config:
    return choose_for(*describe(call), target)
