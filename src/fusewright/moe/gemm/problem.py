"""A call as both backends see it: its routing, its GEMMs, and how its rows are cut into M-tiles.

A pair is one (token, expert) choice, numbered token * top_k + choice. An M-tile is up to `block_m` pairs of one expert.
"""

import math
from typing import NamedTuple

import torch

from fusewright.moe import layout
from fusewright.moe.gemm.api import Call, LinearCall, inner_dtype
from fusewright.runtime.sizes import ceil_div

MAX_UNGROUPED_PAIRS = 32


class Routing(NamedTuple):
    tokens: int
    top_k: int
    experts: int  # in the table
    indexed: bool  # False for `linear`, which has no ids
    known_ids: int  # the length of the expert map, or else `experts`
    reduced: bool = False  # whether each token's pairs are weighted and added up

    @property
    def num_pairs(self) -> int:
        return self.tokens * self.top_k


class Packing(NamedTuple):
    bits: int
    group_size: int
    dtype: torch.dtype  # of the factors; uint8 means mxfp4


class Gemm(NamedTuple):
    """out[pair] = x[pair // fanout] times the pair's matrix [rows, columns], or gate and up with an activation."""

    rows: int
    columns: int
    packings: tuple[Packing, ...]  # one, or gate's and up's
    activation: str | None
    fanout: int
    x_dtype: torch.dtype
    out_dtype: torch.dtype
    transposed: bool = False  # for gradients: x has `rows` columns, and out has `columns`

    @property
    def width(self) -> int:
        return self.columns if self.transposed else self.rows


def describe(call: Call) -> tuple[Routing, tuple[Gemm, ...]]:
    x, ids, experts = call.x, call.expert_ids, len(call.matrices[0].codes)
    top_k = ids.shape[1] if ids is not None and ids.dim() == 2 else 1
    known_ids = experts if call.expert_map is None else len(call.expert_map)
    reduced = not isinstance(call, LinearCall) and call.weights is not None
    routing = Routing(math.prod(x.shape[:-1]), top_k, experts, ids is not None, known_ids, reduced)
    packings = tuple(
        Packing(codes.shape[3], layout.STEP // factors.shape[4], factors.dtype) for codes, factors, _ in call.matrices
    )
    fanout = max(top_k, 1)
    if isinstance(call, LinearCall):
        only = Gemm(call.rows, call.columns, packings, None, fanout, x.dtype, call.dtype, call.transposed)
        return routing, (only,)
    between = inner_dtype(x.dtype, call.keep_fp16)
    gate_up = Gemm(call.inner, call.hidden, packings[:2], call.activation, fanout, x.dtype, between)
    down = Gemm(call.hidden, call.inner, packings[2:], None, 1, between, between if reduced else x.dtype)
    return routing, (gate_up, down)


def choose_schedule(routing: Routing) -> str:
    """With "dense" an M-tile is a run of rows, with "per_pair" a single pair, and with "grouped" it is listed.

    Grouping costs a launch, which pays only if pairs are likely to share experts.
    """
    if not routing.indexed:
        return "dense"
    is_sparse = routing.num_pairs <= min(MAX_UNGROUPED_PAIRS, routing.known_ids // 4)
    return "per_pair" if routing.tokens <= 1 or is_sparse else "grouped"


def max_m_tiles(routing: Routing, schedule: str, block_m: int) -> int:
    """The most M-tiles that any ids can make."""
    num_pairs = routing.num_pairs
    if schedule == "grouped":
        return (num_pairs + (block_m - 1) * min(routing.experts, num_pairs)) // block_m
    return num_pairs if schedule == "per_pair" else ceil_div(num_pairs, block_m)
