"""Tile sizes of the mma.sync kernel."""

from fusewright.attention.decode.api import Decode
from fusewright.attention.decode.config import Config, count_shares, rows_of
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target


def choose(call: Decode, target: Target) -> Config:
    """Two programs share an SM, each with two stages."""
    block_d = padded(call.q.shape[3], 64)
    block_m = min(padded(rows_of(call), 8), 64, 8192 // block_d, 8 if block_d == 512 else 64)
    stage_bytes = 32_768 if target.shared_bytes > 160_000 else 16_384
    block_n = max(16, min(stage_bytes // (2 * block_d * call.k_cache.itemsize), 128, 2048 // block_m))
    return Config(block_m, block_n, block_d, 2, count_shares(call, block_m, block_n, 2 * target.num_sms))
