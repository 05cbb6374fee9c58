"""Tile sizes and grids of GQA decode."""

from typing import NamedTuple

from fusewright.attention.decode.api import Decode
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target

MAX_BALANCED = 1024  # requests. Each program reads every length; a larger batch fills the GPU without splits


class Config(NamedTuple):
    block_m: int  # rows, each a query token and a head of one group
    block_n: int  # keys
    num_warps: int
    num_stages: int
    shares: int  # equal parts of the batch's keys, each with a program for each KV head. 0 for a program a request
    prefetch: int  # keys that a program asks L2 for while the kernel ahead is still running
    carry: bool = True
    early: bool = True


def choose(call: Decode, target: Target) -> Config:
    (requests, queries, heads, dim), kv_heads = call.q.shape, call.k_cache.shape[2]
    rows, block_d = queries * heads // kv_heads, padded(dim, 16)
    block_m = min(padded(rows, 16 if target.vendor == "hip" else 8), 64, 8192 // block_d)
    key_bytes = 2 * block_d * call.q.itemsize
    budget = 32_768 if target.shared_bytes > 160_000 else 16_384
    block_n = max(16, min(64, budget // key_bytes))
    num_stages = 3 if 3 * block_n * key_bytes <= target.shared_bytes // 2 else 2
    units, slots = max(1, kv_heads * ceil_div(rows, block_m)), 2 * target.num_sms
    tiles = ceil_div(min(call.reach, call.capacity), block_n)
    shares = min(slots // units, requests * tiles)
    is_short = tiles <= (8 if 2 * requests * units >= slots else 3)
    if is_short or shares < 2 or requests > MAX_BALANCED or requests * tiles >= 2**30:
        shares = 0
    return Config(block_m, block_n, 4, num_stages, shares, 2 * block_n if target.has_pdl else 0)
