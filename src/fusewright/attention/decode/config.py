"""What a backend of GQA decode chooses, and how many ways it shares out a batch."""

from typing import NamedTuple

from fusewright.attention.decode.api import Decode
from fusewright.runtime.sizes import ceil_div

MAX_BALANCED = 1024  # requests. Each program reads every length; a larger batch fills the GPU without splits
MAX_PARTS = 64  # that the merge reads at a time


class Config(NamedTuple):
    block_m: int  # rows, each a query token and a head of one group
    block_n: int  # keys
    block_d: int
    stages: int
    shares: int  # equal parts of the batch's keys, each with a program for each KV head. 0 for a program a request
    reserved_kib: int = 0  # of shared memory, unused, so that no SM takes more than its part of the programs


def rows_of(call: Decode) -> int:
    """Of one KV head."""
    return call.q.shape[1] * call.q.shape[2] // call.k_cache.shape[2]


def count_shares(call: Decode, block_m: int, block_n: int, programs: int) -> int:
    """`programs` fill the GPU. Requests that cannot be long are not split, which saves the second kernel."""
    requests, units = len(call.q), max(1, call.k_cache.shape[2] * ceil_div(rows_of(call), block_m))
    tiles = ceil_div(min(call.reach, call.capacity), block_n)
    shares = min(programs // units, requests * tiles)
    if requests == 1 and shares < 1.125 * MAX_PARTS:  # a few more would take the merge a second pass
        shares = min(shares, MAX_PARTS)
    is_short = tiles <= (8 if 2 * requests * units >= programs else 3)
    return 0 if is_short or shares < 2 or requests > MAX_BALANCED or requests * tiles >= 2**30 else shares
