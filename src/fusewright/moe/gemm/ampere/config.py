"""Which kernel and tiling each GEMM gets on NVIDIA GPUs other than sm_90."""

from fusewright.moe.gemm.api import Call
from fusewright.moe.gemm.nvidia import config
from fusewright.moe.gemm.nvidia.config import Config, Tiling
from fusewright.moe.gemm.problem import Gemm, Routing, describe
from fusewright.runtime.target import Target


def _multistage_tiling(gemm: Gemm, block_m: int, m_tiles: int, target: Target) -> Tiling:
    return Tiling("gemm_multistage", tiles=4, warps=4, stages=1, n_tiles=2)


def choose_for(routing: Routing, gemms: tuple[Gemm, ...], target: Target) -> Config:
    return config.choose_for(routing, gemms, target, _multistage_tiling, max_block_m=64, block_rows=64)


def choose(call: Call, target: Target) -> Config:
    return choose_for(*describe(call), target)
