"""Tile sizes of the mma.sync kernel."""

from fusewright.attention.decode.api import Decode
from fusewright.attention.decode.config import Config, count_shares, rows_of
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target

STAGES, MAX_PER_SM = 2, 2


def choose(call: Decode, target: Target) -> Config:
    requests, block_d, longest = len(call.q), padded(call.q.shape[3], 64), min(call.reach, call.capacity)
    block_m = min(padded(rows_of(call), 8), 64, 8 if block_d == 512 else 8192 // block_d)
    q_bytes = 16_384 if block_m * block_d == 8192 else 0  # a smaller q stays in registers
    key_bytes = 2 * block_d * call.k_cache.itemsize
    stage_bytes = 32_768 if target.shared_bytes > 160_000 or requests == 1 else 16_384
    most_keys = 32 if q_bytes else min(128 if longest <= 256 else 64, 2048 // block_m)
    block_n = max(16, min(stage_bytes // key_bytes, most_keys))
    used = STAGES * block_n * key_bytes + q_bytes
    per_sm = max(1, min(MAX_PER_SM, target.shared_bytes // (used + 8192)))
    shares = count_shares(call, block_m, block_n, per_sm * target.num_sms)

    # Under PDL, programs take the first room that the kernels ahead leave, which would be three on some SMs and none
    # on others. The call lasts as long as the fullest SM.
    programs = shares * call.k_cache.shape[2] * ceil_div(rows_of(call), block_m)
    may_crowd = target.has_pdl and programs > 0.7 * target.num_sms
    reserved = max(0, target.shared_bytes // (per_sm + 1) - used) if may_crowd else 0
    return Config(block_m, block_n, block_d, STAGES, shares, ceil_div(reserved, 1024))
