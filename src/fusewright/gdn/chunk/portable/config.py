"""The portable forward's tiles."""

from typing import NamedTuple

from fusewright.gdn.chunk.api import Chunk
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target


class Config(NamedTuple):
    chunk: int
    block_k: int  # holds a whole key
    block_v: int
    num_stages: int
    num_warps: int = 4


def choose(call: Chunk, target: Target) -> Config:
    block_k = padded(call.q.shape[3], 16)
    if (target.vendor, target.arch) == ("cuda", 90):
        # For rows under 128 bytes, ptxas 12.8 emits a wrong WGMMA descriptor where two tiles take turns at one address.
        return Config(64, max(block_k, 64), 64, 2) if block_k <= 128 else Config(32, block_k, 32, 2, 8)
    stages = 1 if target.shared_bytes <= 2**16 else 2 if target.shared_bytes < 2**17 else 3
    return Config(64 if block_k <= 128 else 32, block_k, min(padded(call.v.shape[3], 16), 32), stages)
