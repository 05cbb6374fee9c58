"""The portable kernels' tiles."""

from typing import NamedTuple

from fusewright.pairformer.attention.call import Call, Forward, width_of
from fusewright.runtime.target import Target

MIN_SHARING_ROWS = 8  # with fewer, a program takes one row, so that there are enough programs


class Tiling(NamedTuple):
    kept: int  # queries that stay in a program, or keys in the kernel for dK and dV
    streamed: int  # those of the other kind, in one step
    rows: int  # that share each tile of the bias
    warps: int
    stages: int


class Backward(NamedTuple):
    dq: Tiling
    dkv: Tiling
    d_bias: Tiling


def choose(call: Call, target: Target) -> Tiling | Backward:
    width, is_forward = width_of(call), isinstance(call, Forward)
    if call.q.itemsize == 4 or width > 64:
        tiling = Tiling(32, 32, 1, 4, 1) if call.full or width * call.q.itemsize > 256 else Tiling(64, 32, 1, 4, 2)
        return tiling if is_forward else Backward(tiling, tiling, tiling)
    single = Tiling(64, 64, 1, 4, 2)
    if call.q.shape[1] < MIN_SHARING_ROWS or width > 32:
        return single if is_forward else Backward(single, single, single)
    short, long = Tiling(64, 32, 2, 4, 3), Tiling(64, 64, 2, 4, 2)
    if (target.vendor, target.arch) != ("cuda", 90):
        return short if is_forward else Backward(long, long, single)
    # An H100 gains more from a further program on each SM than from sharing the bias, in all but dQ.
    if is_forward:
        return single._replace(stages=3)
    return Backward(short, Tiling(128, 32, 1, 4, 3), single._replace(stages=4))
