"""How the Hopper forward spreads a call over the SMs."""

from typing import NamedTuple

from fusewright.gdn.chunk.api import Chunk, sequences_of
from fusewright.runtime.sizes import ceil_div
from fusewright.runtime.target import Target

CHUNK, DIM = 64, 128
MAX_SEGMENTS = 32
# Microseconds on an H100. Those of a chunk are by the number of scanning warpgroups.
CHUNK_TIME, MAP_CHUNK_TIME = {1: 1.64, 2: 2.8}, {1: 1.23, 2: 2.0}
PROGRAM_TIME, LINK_TIME = 6.0, 3.5


class Config(NamedTuple):
    scanners: int  # warpgroups with 64 rows of the state each; with 1, a head takes two programs
    segments: int = 1  # of each sequence
    map_scanners: int = 1  # in the pass that finds the segments' maps


def _time(config: Config, heads: int, chunks: int, num_sms: int) -> float:
    def of_pass(parts: int, scanners: int, chunk_times: dict[int, float]) -> float:
        waves = ceil_div(heads * parts // scanners, num_sms)
        return waves * (PROGRAM_TIME + ceil_div(chunks, config.segments) * chunk_times[scanners])

    time = of_pass(2 * config.segments, config.scanners, CHUNK_TIME)
    if config.segments > 1:
        time += of_pass(4 * config.segments - 6, config.map_scanners, MAP_CHUNK_TIME) + config.segments * LINK_TIME
    return time


def choose(call: Chunk, target: Target) -> Config:
    """Packed sequences are taken to be of one length, since only the GPU knows theirs."""
    sequences = sequences_of(call)
    heads, chunks = sequences * call.v.shape[2], ceil_div(call.q.shape[0] * call.q.shape[1], sequences * CHUNK)
    counts = range(2, min(target.num_sms // heads, MAX_SEGMENTS) + 1)
    split = [Config(scanners, count, other) for count in counts for scanners in (1, 2) for other in (1, 2)]
    return min([Config(2), Config(1), *split], key=lambda config: _time(config, heads, chunks, target.num_sms))
