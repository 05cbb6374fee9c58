"""What a projection computes, and how its work is cut.

A route is one (token, expert) choice, numbered token * top_k + choice. A job is one expert with up to `seats` routes.
"""

from dataclasses import dataclass

import torch

from fusewright.runtime.target import Target

MOST_EXPERTS = 2048  # in one table; the grouping keeps a count for each in registers
MOST_TOP_K = 1024
MOST_ROUTES = 2**30
MOST_UNGROUPED_ROUTES = 32


@dataclass(frozen=True)
class Routing:
    tokens: int
    top_k: int
    experts: int  # in the table
    indexed: bool  # False for `linear`, which has no ids
    known_ids: int  # the length of the expert map, or else `experts`

    @property
    def routes(self) -> int:
        return self.tokens * self.top_k


@dataclass(frozen=True)
class Packing:
    bits: int
    group_size: int
    dtype: torch.dtype  # of the factors; uint8 means mxfp4


@dataclass(frozen=True)
class Projection:
    """out[route] = x[route // fanout] times the route's matrix [rows, columns], or gate and up with an activation."""

    rows: int
    columns: int
    packings: tuple[Packing, ...]  # one, or gate's and up's
    activation: str | None
    fanout: int
    x_dtype: torch.dtype
    x_stride: int  # between rows. Unless `transposed`, every row starts on a 16-byte boundary
    out_dtype: torch.dtype  # out is contiguous
    transposed: bool = False  # for gradients: x has `rows` columns, and out has `columns`

    @property
    def width(self) -> int:
        return self.columns if self.transposed else self.rows


@dataclass(frozen=True)
class Tiling:
    kernel: str
    tiles: int  # of 16 rows, for one program
    warps: int
    stages: int


@dataclass(frozen=True)
class Config:
    jobs: str  # "grouped": listed by the grouping; "routes": route j is job j; "rows": job j is routes j * seats on
    seats: int  # a multiple of 8, up to 256
    tilings: tuple[Tiling, ...]  # one for each projection


def padded(size: int, least: int = 1) -> int:
    """The power of two that holds `size`."""
    return 1 << (max(size, least) - 1).bit_length()


def kind_of_jobs(routing: Routing) -> str:
    """Grouping costs a launch, which pays only if routes are likely to share experts."""
    if not routing.indexed:
        return "rows"
    few = routing.routes <= min(MOST_UNGROUPED_ROUTES, routing.experts // 4)
    return "routes" if routing.tokens <= 1 or few else "grouped"


def job_count(routing: Routing, config: Config) -> int:
    """The most jobs that any ids can make."""
    routes, seats = routing.routes, config.seats
    if config.jobs == "grouped":
        return (routes + (seats - 1) * min(routing.experts, routes)) // seats
    return routes if config.jobs == "routes" else -(-routes // seats)


def _portable_tiling(projection: Projection, target: Target) -> Tiling:
    if projection.x_dtype == torch.float32:  # multiplied without tensor cores, from registers
        return Tiling("portable", 1, 8, 1)
    return Tiling("portable", 4, 4, 2 if target.shared_bytes > 100_000 else 1)


def choose(routing: Routing, projections: tuple[Projection, ...], target: Target) -> Config:
    jobs = kind_of_jobs(routing)
    crowded = jobs != "routes" and routing.routes > 16 * routing.experts
    seats = 64 if crowded and projections[0].x_dtype != torch.float32 else 16
    return Config(jobs, seats, tuple(_portable_tiling(projection, target) for projection in projections))
