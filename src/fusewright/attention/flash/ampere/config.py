"""Chooses the Ampere kernels' tiles."""

from typing import NamedTuple

from fusewright.attention.flash import config as shared
from fusewright.attention.flash.api import Call, shape_of
from fusewright.attention.flash.config import Shape
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target

ROOMY_BYTES = 160_000  # of shared memory, as on sm_80 and sm_100; the others have 99 KB


class Tiling(NamedTuple):
    """A program keeps `block_m` queries and streams keys past them, or keeps `block_n` keys and streams queries."""

    kernel: str  # a key of `launches.BODIES`
    block_m: int
    block_n: int
    warps: int
    held: bool = False  # "forward" and "dq": whether Q and dO stay in registers
    fused: bool = False  # "d128" and "d256": whether it also adds to dQ, with atomics

    @property
    def keeps_keys(self) -> bool:
        return self.kernel in ("d128", "d256")


class Config(NamedTuple):
    width: int  # the head dims, as the kernels pad them
    value_width: int
    tilings: tuple[Tiling, ...]
    kv_copies: int = 1


class Tilings(NamedTuple):
    forward: Tiling
    roomy_forward: Tiling
    dkv: Tiling
    dq: Tiling  # for the deterministic backward


# By the larger of the padded widths. Up to 128, two programs of the forward fit an SM.
TILINGS = {
    64: Tilings(
        forward=Tiling("forward", 128, 64, 4, held=True),
        roomy_forward=Tiling("forward", 128, 64, 4, held=True),
        dkv=Tiling("d128", 32, 128, 4),
        dq=Tiling("dq", 128, 32, 4, held=True),
    ),
    128: Tilings(
        forward=Tiling("forward", 128, 32, 4),
        roomy_forward=Tiling("forward", 128, 64, 4),
        dkv=Tiling("d128", 32, 128, 8),
        dq=Tiling("dq", 64, 32, 4, held=True),
    ),
    256: Tilings(
        forward=Tiling("forward", 64, 64, 4),
        roomy_forward=Tiling("forward", 128, 64, 8),
        dkv=Tiling("d256", 32, 64, 8),
        dq=Tiling("dq", 64, 16, 4),
    ),
}


def for_shape(shape: Shape, target: Target) -> Config:
    widths = padded(shape.dim, 64), padded(shape.value_dim, 64)
    tilings = TILINGS[max(widths)]
    if not shape.backward:
        return Config(*widths, (tilings.roomy_forward if target.shared_bytes > ROOMY_BYTES else tilings.forward,))
    chosen = (tilings.dkv, tilings.dq) if shape.deterministic else (tilings.dkv._replace(fused=True),)
    return Config(*widths, chosen, shared.kv_copies(shape, target))


def choose(call: Call, target: Target) -> Config:
    return for_shape(shape_of(call), target)
