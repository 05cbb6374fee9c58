"""Chooses attention's kernels, their tiles, and the order of their work."""

from dataclasses import dataclass

from fusewright.runtime.target import Target

TILE = 128  # the side of the tiles that a mask classifies; each side of a kernel's tile divides it
LIST_HEADER = 2
MOST_MASKED_TOKENS = (2**15 - 1) * TILE  # a list numbers its tiles in int16
CLASSIFIED_TILES, LISTED_TILES = 64, 128  # at a time, in the two kernels that prepare a mask
DELTA_ROWS = 32
MOST_DIM = 256
SECTION_BYTES = 24 * 2**20  # what the heads that are in progress together may stream: half of an H100's L2


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    value_dim: int
    capped: bool


@dataclass(frozen=True)
class Tiling:
    """A "forward" or "dq" kernel keeps `rows` queries and streams keys. The others keep `keys` and stream queries."""

    kernel: str  # "forward", "dq" or "dkv"; on Hopper the last is "fused", "narrow" or "wide"
    rows: int
    keys: int
    stages: int  # of K, or of Q
    second_stages: int = 2  # on Hopper: of V, or of dO
    kept_stages: int = 1  # on Hopper: of what is kept. With 2, the next piece of work arrives during this one
    registers: tuple[int, int] = (240, 24)  # on Hopper: for a thread that multiplies, and for one of the loader
    late_wait: bool = False  # on Hopper: whether a warpgroup's exponentials run under a product of its own
    warps: int = 4  # on Hopper, of each role

    @property
    def keeps_keys(self) -> bool:
        return self.kernel not in ("forward", "dq")


@dataclass(frozen=True)
class Pass:
    tiling: Tiling
    programs: int
    section: int  # heads whose blocks are dealt out together, the longest first


@dataclass(frozen=True)
class Config:
    width: int  # the head dims, as the kernels pad them
    value_width: int
    passes: tuple[Pass, ...]


# By padded widths: the forward, dK and dV, dQ, and where it exists the kernel that gives all three gradients.
HOPPER_TILINGS = {
    (64, 64): (
        Tiling("forward", 128, 128, 3, 3, kept_stages=2, late_wait=True),
        Tiling("narrow", 128, 128, 3, 3, kept_stages=2),
        Tiling("dq", 128, 128, 3, 3, kept_stages=2),
        Tiling("fused", 128, 128, 2, 2, kept_stages=2),
    ),
    (128, 128): (
        Tiling("forward", 128, 128, 2, 2, kept_stages=2),
        Tiling("narrow", 64, 128, 3, 2, kept_stages=2),
        Tiling("dq", 128, 128, 2, 2),
        Tiling("fused", 64, 128, 2, 2),
    ),
    (192, 128): (
        Tiling("forward", 128, 128, 2, 2),
        Tiling("wide", 64, 64, 3, 3, kept_stages=2),
        Tiling("dq", 128, 64, 3, 3),
    ),
    (256, 256): (
        Tiling("forward", 128, 64, 2, 2),
        Tiling("wide", 64, 64, 2, 2),
        Tiling("dq", 128, 64, 2, 1),
    ),
}


def blocks(length: int, size: int = TILE) -> int:
    return (length + size - 1) // size


def _portable_width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


def _portable_tilings(width: int, target: Target) -> tuple[Tiling, ...]:
    roomy = target.shared_bytes > 160_000
    stages = 1 if target.vendor == "hip" else 2
    if width <= 64:
        kept, forward, backward = 128, 64, 64 if roomy else 32
    elif width == 128:
        kept, forward, backward = (128, 64, 32) if roomy else (64, 32, 32)
    else:
        kept, forward, backward = (64, 32, 32) if roomy else (32, 32, 16)
    return (
        Tiling("forward", kept, forward, stages, warps=8 if kept * width > 8192 else 4),
        Tiling("dkv", backward, kept, stages, warps=8),
        Tiling("dq", kept, backward, stages, warps=8),
    )


def _pass(tiling: Tiling, shape: Shape, most_programs: int) -> Pass:
    group, row_bytes = shape.heads // shape.kv_heads, 2 * (shape.dim + shape.value_dim)
    if tiling.keeps_keys:
        row_bytes += 4 * shape.dim * (tiling.kernel == "fused")
        heads, count = shape.batch * shape.kv_heads, blocks(shape.keys, tiling.keys)
        section = SECTION_BYTES // max(1, group * shape.queries * row_bytes)
    else:
        heads, count = shape.batch * shape.heads, blocks(shape.queries, tiling.rows)
        section = SECTION_BYTES // max(1, shape.keys * row_bytes) * group
    return Pass(tiling, min(heads * count, most_programs), max(1, min(section, heads)))


def choose(shape: Shape, target: Target, *, hopper: bool, backward: bool, deterministic: bool) -> Config:
    if hopper:
        widths = next(pair for pair in HOPPER_TILINGS if shape.dim <= pair[0] and shape.value_dim <= pair[1])
        tilings = HOPPER_TILINGS[widths]
    else:
        widths = _portable_width(shape.dim), _portable_width(shape.value_dim)
        tilings = _portable_tilings(max(widths), target)
    forward, keys, queries, *fused = tilings
    chosen = [forward] if not backward else fused if fused and not deterministic else [keys, queries]
    most_programs = target.multiprocessors if hopper else 2**31 - 1
    return Config(*widths, tuple(_pass(tiling, shape, most_programs) for tiling in chosen))
