"""The Hopper kernels' tiles."""

from typing import NamedTuple

from fusewright.pairformer.attention.call import Call, Forward, width_of
from fusewright.runtime.target import Target


class Tiling(NamedTuple):
    rows: int  # that share each tile of the bias
    stages: int  # slots of the streamed matrices
    kept_stages: int = 2
    bias_stages: int = 2
    sums: str = "mma"
    late: bool = True
    wide: bool = False


class Backward(NamedTuple):
    dq: Tiling
    dkv: Tiling
    d_bias: Tiling  # only its stages count


def choose(call: Call, target: Target) -> Tiling | Backward:
    is_narrow = width_of(call) <= 32
    if isinstance(call, Forward):
        return Tiling(4 if is_narrow else 2, 3)
    shared = Tiling(2 if is_narrow else 1, 4)
    return Backward(shared, shared, Tiling(1, 4 if is_narrow else 2))
