"""Which kernels serve a shape, and how they divide shared memory."""

from dataclasses import dataclass, replace

from fusewright.runtime.target import Target

BLOCK = 64  # channels in a block, and pairs in a Hopper tile. Packed weights are padded to whole blocks
ALIGNMENT = 16  # a plane's sides are padded with zeros to a multiple of this
BLOCK_BYTES = 2 * BLOCK * BLOCK
SPARE_BYTES = 2048  # of shared memory, for barriers and alignment
LEAST_WEIGHT_SLOTS, MOST_WEIGHT_SLOTS = 6, 16
HOPPER_MOST_DIM, HOPPER_MOST_WIDTHS = 384, 512  # a warpgroup keeps a tile of the pair, and one of t, in registers
FUSED_BACKWARD_WIDTH = 128
CHUNK_ELEMENTS = 2**24  # in each scratch matrix of the chunked backward
LEAST_EPS = 1e-30  # the zeros that pad a tile must stay zeros when they are standardised


def blocks(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


@dataclass(frozen=True)
class Shape:
    batch: int
    rows: int  # fewer than `length` in a slab
    length: int
    dim: int
    hidden: int
    hidden_gate: bool
    residual: bool
    pair_bytes: int  # this and the next two are for one element
    inner_bytes: int
    out_bytes: int

    @property
    def planes(self) -> tuple[int, int, int, int]:
        rows, length = (ALIGNMENT * blocks(size, ALIGNMENT) for size in (self.rows, self.length))
        return self.batch, self.hidden, rows, length

    @property
    def gate_width(self) -> int:
        return self.hidden if self.hidden_gate else self.dim


@dataclass(frozen=True)
class Buffers:
    """A Hopper kernel's shared memory, in blocks of [64, 64]. The first three are for each warpgroup."""

    groups: int
    pair_slots: int  # they hold the stashed gate, if there is one
    plane_slots: int
    out_slots: int
    weight_slots: int = 0  # of a ring that the weights pass through; 0 if they all stay in shared memory


@dataclass(frozen=True)
class Tiling:
    """Of a portable kernel."""

    pairs: int
    channels: int  # of a result
    depth: int  # of a step of a product
    warps: int
    stages: int


@dataclass(frozen=True)
class Config:
    project: Buffers | Tiling
    finish: Buffers | Tiling
    stash: bool  # whether the first stage leaves the gate in the output's rows, so that the last reads no pair
    backward: str  # "fused" or "chunked"
    multiprocessors: int
    overlap: bool  # dependent launch


def hopper_obstacle(shape: Shape) -> str | None:
    if shape.inner_bytes != 2:
        return 'it needs precision="half"'
    dim, hidden = BLOCK * blocks(shape.dim), BLOCK * blocks(shape.hidden)
    if dim > HOPPER_MOST_DIM or dim + hidden > HOPPER_MOST_WIDTHS:
        return f"it needs C up to {HOPPER_MOST_DIM}, and C + H up to {HOPPER_MOST_WIDTHS} once each is rounded up to 64"
    return None


def _fit(wishes: list[Buffers], sizes: tuple[int, int], weights: int, target: Target) -> Buffers:
    """The first wish that leaves room for all the weights, or else the first of two warpgroups with room for a ring.

    `sizes` are those of an element in a pair slot and in an output slot.
    """

    def room(wish: Buffers) -> int:
        own = wish.pair_slots * sizes[0] // 2 + wish.plane_slots + wish.out_slots * sizes[1] // 2
        return (target.shared_bytes - SPARE_BYTES) // BLOCK_BYTES - wish.groups * own

    for wish in wishes:
        if room(wish) >= weights:
            return wish
    wish = next(wish for wish in wishes if wish.groups == 2 and room(wish) >= LEAST_WEIGHT_SLOTS)
    return replace(wish, weight_slots=min(room(wish), MOST_WEIGHT_SLOTS))


def _hopper(shape: Shape, stash: bool, target: Target) -> tuple[Buffers, Buffers]:
    dim, hidden, gate = blocks(shape.dim), blocks(shape.hidden), blocks(shape.gate_width)
    depths = [depth for depth in range(dim, 0, -1) if depth >= min(dim, 2)]

    wishes = [Buffers(3, dim, 0, 2)] * (dim <= 2) + [Buffers(2, depth, 0, 2) for depth in depths]
    project = _fit(wishes, (shape.pair_bytes, 2), (4 * hidden + stash * gate) * dim, target)

    source, depths = (hidden, [hidden, min(hidden, 2)]) if stash else (dim, depths)
    wishes = [Buffers(3, source, hidden, 2)] * (source + hidden <= 4)
    wishes += [Buffers(2, depth, min(hidden, depth), outs) for depth in depths for outs in (2, 1)]
    weights = dim * hidden + (0 if stash else gate * dim)
    return project, _fit(wishes, (2 if stash else shape.pair_bytes, shape.out_bytes), weights, target)


def choose(shape: Shape, target: Target, *, hopper: bool) -> Config:
    machine = target.multiprocessors, target.has_dependent_launch
    if not hopper:
        narrow = shape.inner_bytes == 4 or target.vendor == "hip"
        tiling = Tiling(64, 64, 32, 4, 2) if narrow else Tiling(128, 64, 64, 8, 2)
        return Config(tiling, tiling, False, "chunked", *machine)
    # Writing the gate and reading it back must move fewer bytes than reading the pair again.
    stash = shape.hidden_gate and not shape.residual and shape.dim * shape.pair_bytes > 4 * shape.hidden
    fused = shape.dim == shape.hidden == FUSED_BACKWARD_WIDTH and not shape.hidden_gate
    return Config(*_hopper(shape, stash, target), stash, "fused" if fused else "chunked", *machine)
