"""The portable backward's tiles."""

from typing import NamedTuple

from fusewright.gdn.chunk.api import ChunkBackward
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target


class Config(NamedTuple):
    scan_rows: int  # of a state, in one program
    scan_warps: int
    scan_stages: int


def choose(call: ChunkBackward, target: Target) -> Config:
    is_wide = call.q.shape[3] > 128
    rows = min(padded(call.v.shape[3], 16), 32 if is_wide else 64)
    stages = 2 if not is_wide and target.shared_bytes >= 160_000 else 1
    return Config(rows, 8 if is_wide else 4, stages)
