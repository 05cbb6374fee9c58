"""Chooses the portable kernels' tiles."""

from typing import NamedTuple

from fusewright.attention.flash import config as shared
from fusewright.attention.flash.api import Call, shape_of
from fusewright.attention.flash.config import Shape
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target


class Tiling(NamedTuple):
    """A program keeps `block_m` queries and streams keys past them, or keeps `block_n` keys and streams queries."""

    keeps_keys: bool
    block_m: int
    block_n: int
    stages: int
    warps: int


class Config(NamedTuple):
    width: int  # the head dims, as the kernels pad them
    value_width: int
    tilings: tuple[Tiling, ...]  # of the forward; or of the kernel for dK and dV, and of that for dQ
    kv_copies: int


def redo_tiling(width: int, target: Target) -> Tiling:
    """For the blocks whose gradients are not finite. They are small, since the checks for NaN take registers."""
    kept, streamed = (64, 16) if width <= 64 else (32, 16)
    if target.vendor == "interpreter":
        kept, streamed = 64, 128
    return Tiling(True, streamed, kept, stages=1, warps=8)


def for_shape(shape: Shape, target: Target) -> Config:
    widths = padded(shape.dim, 16), padded(shape.value_dim, 16)
    width, roomy = max(widths), target.shared_bytes > 160_000
    stages = 1 if target.vendor == "hip" else 2
    # The rows that a program keeps, and those that a step streams in the forward and in the backward.
    if target.vendor == "interpreter":  # its time goes by steps, whatever their size
        kept, forward, backward = (128, 128, 128) if width >= 128 else (64, 64, 64) if width == 16 else (128, 128, 64)
    elif width <= 64:
        kept, forward, backward = 128, 64, 64 if roomy else 32
    elif width == 128:
        kept, forward, backward = (128, 64, 32) if roomy else (64, 32, 32)
    else:
        kept, forward, backward = (64, 32, 32) if roomy else (32, 32, 16)
    if shape.backward:
        tilings = Tiling(True, backward, kept, stages, warps=8), Tiling(False, kept, backward, stages, warps=8)
        return Config(*widths, tilings, shared.kv_copies(shape, target))
    warps = 8 if kept == 128 or kept * width > 8192 else 4
    return Config(*widths, (Tiling(False, kept, forward, stages, warps),), kv_copies=1)


def choose(call: Call, target: Target) -> Config:
    return for_shape(shape_of(call), target)
