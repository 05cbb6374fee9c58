"""Chooses a Hopper decode kernel and its tiles."""

from typing import NamedTuple

from fusewright.device.split_kv_config import Schedule, schedule
from fusewright.mla.decode.api import Decode
from fusewright.runtime.target import Target


class Tiling(NamedTuple):
    kernel: str  # "swap_ab", "mxfp4" or "m64"
    block_m: int
    block_n: int
    stages: int
    registers: tuple[int, ...]  # for a thread of each warpgroup, in the order that the kernel lists them
    combine_warps: int = 8
    combine_registers: int = 128


class Config(NamedTuple):
    tiling: Tiling
    schedule: Schedule


def _tiling(call: Decode) -> Tiling:
    """Stages fill the shared memory. Mixed queries may take twice the room, so they go 16 rows at a time."""
    rows, mixed = call.batch.query_rows, call.is_mixed
    block_m = 16 if rows <= 16 or mixed else 32
    if call.format in ("fp8", "fp8_block"):
        stages = 4 if call.format == "fp8" else 3
        return Tiling("swap_ab", block_m, 64, stages, (200, 64, 88, 160) if block_m == 16 else (240, 56, 72, 144))

    stages = 1024 // call.latent_dim
    if call.format == "mxfp4":
        stages = 4 if call.latent_dim == 256 else 2 if mixed else 3
        return Tiling("mxfp4", 16, 64, stages, (112, 56, 56, 128, 128))
    if rows <= 16 and not mixed:  # leaves registers for the combine to start up beside it
        return Tiling("swap_ab", 16, 64, stages, (120, 56, 48, 96), combine_registers=96)
    if rows <= 32 or mixed:
        return Tiling("swap_ab", block_m, 64, stages, (208, 64, 80, 160))
    return Tiling("m64", 64, 32, 5, (152, 160, 160, 40), combine_warps=16)


def choose(call: Decode, target: Target) -> Config:
    tiling = _tiling(call)
    return Config(tiling, schedule(call.batch, tiling.block_m, tiling.block_n, target.num_sms))
