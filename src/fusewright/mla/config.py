"""Chooses a decode kernel, its tiles, and how many workers share the batch."""

from collections import namedtuple
from dataclasses import dataclass

from fusewright.runtime.target import Target

_X = dict(staged=0, held=3, hand=2, wt=32, ws=5, pdl=1, half=1, merge=1, stages=0, rows=0, span=0, mw=4, mr=128, a=0, b=0, c=0)
XT = namedtuple("XT", _X, defaults=_X.values())
X = XT()
HOPPER_WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32))
MOST_RAGGED_GROUPS = 16
INVARIANT_BLOCKS, INVARIANT_TOKENS = 32, 512  # the most blocks for one request, and the fewest keys for each


@dataclass(frozen=True)
class Shape:
    format: str
    latent: int
    rope: int
    query_rows: int  # of one request: tokens times heads
    mixed: bool  # whether the queries and the keys are of different 16-bit types
    requests: int
    capacity: int
    ragged: bool = False
    batch_invariant: bool = False
    num_splits: int = 0


@dataclass(frozen=True)
class Tiling:
    kernel: str  # "portable", "narrow" or "wide"
    rows: int  # query rows of a group
    tokens: int  # keys of a tile
    stages: int


@dataclass(frozen=True)
class Config:
    tiling: Tiling
    groups: int
    workers: int  # that share the batch; 0 if each request is cut into pieces of its own
    pieces: int
    least_span: int  # the fewest tiles that are worth a worker


def _ceil(total: int, size: int) -> int:
    return -(-total // size)


def _hopper_tiling(shape: Shape) -> Tiling:
    if shape.format == "native" and shape.query_rows > 32 and not shape.mixed and not X.rows:
        return Tiling("wide", 64, X.wt, X.ws)
    rows = 16 if shape.query_rows <= 16 or shape.mixed else 32
    stages = {"native": 2, "fp8": 4, "fp8_block": 4, "mxfp4": 2}[shape.format]
    if rows == 32 and shape.format != "native":
        stages = min(stages, 3)
    if shape.latent == 256 and shape.format in ("native", "mxfp4"):
        stages = 4
    return Tiling("narrow", X.rows or rows, 64, X.stages or stages)


def _portable_tiling(shape: Shape, target: Target) -> Tiling:
    roomy = target.shared_bytes > 160_000 and shape.latent + shape.rope <= 576 and not shape.mixed
    rows = 32 if roomy and shape.query_rows > 16 else 16
    return Tiling("portable", rows, 32 if roomy else 16, 2 if roomy else 1)


def choose(shape: Shape, target: Target, hopper: bool) -> Config:
    tiling = _hopper_tiling(shape) if hopper else _portable_tiling(shape, target)
    groups = max(1, _ceil(shape.query_rows, tiling.rows))
    tiles = max(1, _ceil(shape.capacity, tiling.tokens))
    # A piece costs a partial result, written and read back: as many bytes as four 16-bit keys for each query row.
    least_span = X.span or max(1, 2 * tiling.rows // tiling.tokens)

    if shape.ragged:
        groups = min(groups, MOST_RAGGED_GROUPS)
    elif shape.num_splits:
        return Config(tiling, groups, 0, min(shape.num_splits, tiles), 1)
    elif shape.batch_invariant:
        least_span = INVARIANT_TOKENS // tiling.tokens
        return Config(tiling, groups, 0, min(max(2, INVARIANT_BLOCKS // groups), _ceil(tiles, least_span)), least_span)

    resident = target.multiprocessors * (1 if hopper else 2)
    useful = _ceil(tiles * max(1, shape.requests), least_span)
    if shape.num_splits:
        useful = min(useful, shape.num_splits * max(1, shape.requests))
    return Config(tiling, groups, max(1, min(resident // groups, useful)), 0, least_span)
