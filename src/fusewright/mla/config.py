"""Chooses a decode kernel, its tiles, and how many workers share the batch."""

from collections import namedtuple
from dataclasses import dataclass

from fusewright.runtime.target import Target

_X = dict(staged=1, held=5, hand=7, wt=32, ws=5, pdl=1, half=1, merge=1, stages=0, rows=0, span=0, regs=(), mw=0, mr=0, tma=1, trace=0, noload=0, dry=1, pf=2, a=2, b=0, c=5)
XT = namedtuple("XT", _X, defaults=_X.values())
X = XT()
DEBUG = None
HOPPER_WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32))
WORKSPACE_BYTES = 64 * 2**20
MOST_WORKERS = 65_535  # a grid's second dimension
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
    registers: tuple[int, ...] = ()
    merge_warps: int = 8
    merge_registers: int = 128
    warps: int = 4


@dataclass(frozen=True)
class Config:
    tiling: Tiling
    groups: int
    workers: int  # in one launch
    pieces: int  # the most for each request; 0 lets the GPU balance the batch
    least_span: int  # the fewest tiles that are worth a worker
    workspace_bytes: int


def _ceil(total: int, size: int) -> int:
    return -(-total // size)


def _hopper_tiling(shape: Shape) -> Tiling:
    t = _hopper_tiling0(shape)
    return Tiling(t.kernel, t.rows, t.tokens, X.stages or t.stages, X.regs or t.registers, X.mw or t.merge_warps, X.mr or t.merge_registers)


def _hopper_tiling0(shape: Shape) -> Tiling:
    if shape.format == "native" and shape.query_rows > 32 and not shape.mixed:
        return Tiling("wide", 64, 32, 5, (152, 160, 160, 40), 16, 128)
    few = shape.query_rows <= 16 or shape.mixed
    if shape.format == "mxfp4":
        return Tiling("narrow", 16, 64, 2, (112, 56, 56, 128, 128), 8, 128)
    if shape.format == "native":
        if few:
            return Tiling("narrow", 16, 64, 2, (120, 56, 48, 96), 8, 96)
        return Tiling("narrow", 32, 64, 2, (208, 64, 80, 160), 8, 128)
    if few and shape.format == "fp8":
        return Tiling("narrow", 16, 64, 4, (208, 64, 80, 160), 8, 128)
    if few:
        return Tiling("narrow", 16, 64, 4, (192, 64, 96, 160), 8, 128)
    return Tiling("narrow", 32, 64, 4 if shape.format == "fp8" else 3, (240, 56, 72, 144), 8, 128)


def _portable_tiling(shape: Shape, target: Target) -> Tiling:
    roomy = target.shared_bytes > 160_000 and shape.latent + shape.rope <= 576 and not shape.mixed
    rows = 32 if roomy and shape.query_rows > 16 else 16
    warps = 4 if rows * shape.latent <= 8192 else 8
    return Tiling("portable", rows, 32 if roomy else 16, 2 if roomy else 1, warps=warps)


def choose(shape: Shape, target: Target, hopper: bool) -> Config:
    tiling = _hopper_tiling(shape) if hopper else _portable_tiling(shape, target)
    groups = max(1, _ceil(shape.query_rows, tiling.rows))
    groups = min(groups, MOST_RAGGED_GROUPS) if shape.ragged else groups
    requests, tiles = max(1, shape.requests), max(1, _ceil(shape.capacity, tiling.tokens))
    slot_bytes = groups * tiling.rows * (shape.latent + 4) * (2 if shape.format == "fp8" else 4)

    if not shape.ragged and (shape.num_splits or shape.batch_invariant):
        least_span = 1 if shape.num_splits else INVARIANT_TOKENS // tiling.tokens
        slots = WORKSPACE_BYTES // slot_bytes
        pieces = max(1, min(shape.num_splits or INVARIANT_BLOCKS // groups, _ceil(tiles, least_span), slots))
        # These requests do not depend on each other, so a batch that outgrows the workspace goes in several rounds.
        workers = min(requests, (min(slots, MOST_WORKERS) if pieces > 1 else MOST_WORKERS) // pieces) * pieces
        return Config(tiling, groups, workers, pieces, least_span, workers * slot_bytes if pieces > 1 else 0)

    # A piece costs a partial result, written and read back: as many bytes as four 16-bit keys for each query row.
    least_span = X.span or max(1, 2 * tiling.rows // tiling.tokens)
    useful = _ceil(tiles + requests if shape.ragged else tiles * requests, least_span)
    resident = target.multiprocessors * (1 if hopper else 2) // groups
    workers = max(1, min(resident, useful, shape.num_splits * requests or useful))
    return Config(tiling, groups, workers, 0, least_span, 2 * workers * slot_bytes if workers > 1 else 0)
