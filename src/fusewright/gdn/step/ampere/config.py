"""Tile sizes of the kernel."""

from typing import NamedTuple

from fusewright.gdn.step.api import Step
from fusewright.runtime.target import Target


class Config(NamedTuple):
    block_v: int  # rows of a state in a tile
    depth: int  # tiles whose loads are under way
    num_warps: int
    early: int  # of those, the ones that go ahead of the small loads
    prefetch: bool
    cluster: bool  # whether each value head has a program of its own


def choose(call: Step, target: Target) -> Config:
    (batch, tokens, key_heads, _), heads = call.q.shape, call.states.shape[1]
    cluster = target.has_clusters and heads > key_heads and batch * heads <= target.num_sms
    prefetch = target.has_pdl and batch * heads <= target.num_sms // 2
    if cluster:
        return Config(32, 4, 8, 0 if prefetch else 2, prefetch, cluster)
    return Config(64, 3, 16, 1, prefetch, cluster) if tokens == 1 else Config(32, 3, 8, 2, prefetch, cluster)
