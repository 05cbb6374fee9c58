"""The portable forward's tiles."""

from typing import NamedTuple

from fusewright.gdn.chunk.api import Chunk, sequences_of
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target


class Config(NamedTuple):
    chunk: int
    block_k: int  # holds a whole key
    block_v: int
    num_warps: int
    num_stages: int


def choose(call: Chunk, target: Target) -> Config:
    """Each block of a head's values repeats Q Kᵀ, so they are narrow only where SMs would otherwise idle."""
    (heads, value_dim), block_k = call.v.shape[2:], padded(call.q.shape[3], 16)
    is_wide = block_k > 128
    fills_gpu = sequences_of(call) * heads * ceil_div(value_dim, 64) >= 0.75 * target.num_sms
    block_v = min(padded(value_dim, 16), 64 if fills_gpu and target.has_pdl and not is_wide else 32)
    return Config(32 if is_wide else 64, block_k, block_v, 4, 2 if target.shared_bytes > 2**16 else 1)
