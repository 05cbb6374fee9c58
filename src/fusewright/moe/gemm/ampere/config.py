"""Which kernel and tiling each GEMM gets on NVIDIA GPUs other than sm_90."""

from fusewright.moe.gemm.api import Call
from fusewright.moe.gemm.nvidia import config, training_config
from fusewright.moe.gemm.nvidia.config import Config, Tiling
from fusewright.moe.gemm.problem import Gemm, Routing, describe
from fusewright.runtime.sizes import ceil_div
from fusewright.runtime.target import Target


def _multistage_tiling(gemm: Gemm, block_m: int, m_tiles: int, target: Target) -> Tiling:
    """A block is small enough for two to share an SM, where each hides the other's waits. A lone one needs stages."""
    n_tiles = 2 if len(gemm.packings) == 2 or m_tiles * ceil_div(gemm.rows, 128) >= target.num_sms * 3 // 4 else 1
    is_alone = m_tiles * ceil_div(gemm.rows * len(gemm.packings), 64 * n_tiles) <= target.num_sms
    stages = 1 if not is_alone else 4 if block_m * n_tiles == 32 else 2
    return Tiling("gemm_multistage", tiles=4, warps=4, stages=stages, n_tiles=n_tiles)


def choose_for(routing: Routing, gemms: tuple[Gemm, ...], target: Target) -> Config:
    if found := training_config.choose_for(routing, gemms, target, max_block_m=64, gradient_rows=512):
        return found
    return config.choose_for(routing, gemms, target, _multistage_tiling, max_block_m=64, block_rows=64)


def choose(call: Call, target: Target) -> Config:
    return choose_for(*describe(call), target)
