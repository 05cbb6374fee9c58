"""What all backends choose alike: the mask's tiles, the order of the work, and copies of KV heads."""

from typing import NamedTuple

from fusewright.runtime.sizes import ceil_div
from fusewright.runtime.target import Target

TILE = 128  # the side of the tiles that a mask classifies; each side of a kernel's tile divides it
LIST_HEADER = 2
MAX_MASKED_TOKENS = (2**15 - 1) * TILE  # a list numbers its tiles in int16
MAX_DIM = 256
MAX_COPIED_BYTES = 128 * 2**20
MIN_SPLIT_ROWS = 2048  # of a KV head's queries; with fewer, copying that head costs more than idling
SECTION_SHARE = 0.48  # of L2, for what the heads that are in progress together stream


class Shape(NamedTuple):
    """All that the choice of kernels depends on."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    value_dim: int
    masked: bool
    capped: bool
    deterministic: bool
    backward: bool


def blocks(length: int, size: int = TILE) -> int:
    return ceil_div(length, size)


def copied_bytes(shape: Shape, copies: int) -> int:
    """Of k, v and their gradients."""
    return 4 * shape.batch * shape.keys * shape.kv_heads * (shape.dim + shape.value_dim) * copies if copies > 1 else 0


def kv_copies(shape: Shape, target: Target) -> int:
    """How often the backward repeats each KV head, so that each copy serves a part of its query heads.

    Causal blocks are uneven, so it takes two for each SM to keep them all busy.
    """
    group = shape.heads // shape.kv_heads
    if not shape.backward or group * shape.queries < MIN_SPLIT_ROWS:
        return 1
    count = shape.batch * shape.kv_heads * blocks(shape.keys)
    possible = [n for n in range(1, group + 1) if group % n == 0 and copied_bytes(shape, n) <= MAX_COPIED_BYTES]
    return next((copies for copies in possible if count * copies >= 2 * target.num_sms), possible[-1])


def section(shape: Shape, target: Target, keeps_keys: bool, sums_dq: bool = False) -> int:
    """How many KV heads are in progress together, so that what they stream stays in L2."""
    row_bytes = 2 * (shape.dim + shape.value_dim) + 4 * shape.dim * sums_dq
    streamed_rows = shape.heads // shape.kv_heads * shape.queries if keeps_keys else shape.keys
    fit = round(SECTION_SHARE * target.l2_bytes) // (streamed_rows * row_bytes)
    return max(1, min(fit, shape.batch * shape.kv_heads))
