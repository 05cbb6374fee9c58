"""Tile sizes of the kernel."""

from typing import NamedTuple

from fusewright.gdn.step.api import Step
from fusewright.runtime.target import Target


class Config(NamedTuple):
    block_v: int  # rows of a state in a tile
    depth: int  # tiles whose loads are under way
    num_warps: int
    prefetch: bool
    staged: bool = False
    early: int = 1


def choose(call: Step, target: Target) -> Config:
    return Config(64, 2, 16, target.has_pdl and len(call.q) * call.q.shape[2] <= target.num_sms)
