"""Chooses the ampere decode kernel's tiles."""

from typing import NamedTuple

from fusewright.device.split_kv_config import Schedule, schedule
from fusewright.mla.decode.api import Decode
from fusewright.runtime.target import Target


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    stages: int
    warps: int
    column_groups: int  # of warps; any others divide the rows
    blocks_per_sm: int


class Config(NamedTuple):
    tiling: Tiling
    schedule: Schedule


def _tiling(call: Decode) -> Tiling:
    """An SM's blocks fit in sm_86's 100 KiB. Mixed queries may take twice the registers, so 8 warps share 16 rows."""
    stages = 3 if call.latent_dim == 256 else 2
    if call.is_mixed:
        return Tiling(16, 32, stages, 8, 8, 1)
    if call.batch.query_rows > 16:  # with 16-bit keys, the scores of 8 column groups would not fit
        return Tiling(32, 32, stages, 8, 4 if call.format == "native" else 8, 1)
    if call.format == "fp8_block":
        return Tiling(16, 16, 3, 4, 4, 2)
    return Tiling(16, 32, stages, 4, 4, 1 if call.format == "native" else 2)


def choose(call: Decode, target: Target) -> Config:
    tiling = _tiling(call)
    return Config(tiling, schedule(call.batch, tiling.block_m, tiling.block_n, tiling.blocks_per_sm * target.num_sms))
