"""The Hopper backward's tiles."""

from typing import NamedTuple

from fusewright.gdn.chunk.api import ChunkBackward, sequences_of
from fusewright.runtime.target import Target


class Config(NamedTuple):
    scan_rows: int  # of a state, in one block
    stages: int
    reverse_stages: int


def choose(call: ChunkBackward, target: Target) -> Config:
    """Half a state to a block reads q and k twice, and pays only where whole states would leave SMs idle."""
    if 4 * sequences_of(call) * call.v.shape[2] <= target.num_sms:
        return Config(scan_rows=64, stages=2, reverse_stages=2)
    return Config(scan_rows=128, stages=3, reverse_stages=2)
