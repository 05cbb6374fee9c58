"""Which thread holds what in the ampere decode kernel, and how shared memory is swizzled.

Warps form a grid of column groups by row groups. The RoPE columns are too few to divide, so there they form one of
row groups by token groups.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _bases(axis, first, end):
    """Those that count from `first` to `end` along one of two axes. With no axis, they repeat the same elements."""
    steps = [first << bit for bit in range((end // first).bit_length() - 1)]
    return [[step * (axis == 0), step * (axis == 1)] for step in steps]


@gluon.constexpr_function
def product(groups, block_m, warps):
    """An accumulator [column groups, rows, tokens or columns]."""
    row_groups = block_m // 16 if groups == 1 else warps // groups
    return gl.NVMMADistributedLayout([2, 0], [groups, row_groups, warps // groups // row_groups], [1, 16, 8])


@gluon.constexpr_function
def _columns(run, columns, groups):
    """Bases of registers, lanes and warps. In a row, each of four lanes has `run` neighbours out of every 4 × `run`."""
    lanes = [*_bases(1, run, 4 * run), *_bases(0, 1, 8)]
    return _bases(1, 1, run) + _bases(1, 4 * run, columns // groups), lanes, _bases(1, columns // groups, columns)


@gluon.constexpr_function
def keys(tokens, columns, run, groups, block_m, warps):
    """[tokens, 16-bit columns]. With a `run` of 2 this is operand B of Q K^T."""
    registers, lanes, by_column = _columns(run, columns, groups)
    span = min(tokens, 8 * warps * 16 // block_m) if groups == 1 else 8
    by_warp = _bases(0, 8, span) + _bases(None, span // 8 * groups, warps) + by_column
    return gl.DistributedLinearLayout(registers + _bases(0, span, tokens), lanes, by_warp, [], [tokens, columns])


@gluon.constexpr_function
def query_rows(rows, columns, groups, warps):
    """Queries or outputs [rows, columns] in their true order, with each number in the thread that multiplies it."""
    registers, lanes, by_column = _columns(8, columns, groups)
    span = rows if groups == 1 else 16 * warps // groups
    by_warp = _bases(None, span // 16 * groups, warps) + _bases(0, 16, span) + by_column
    registers += [[8, 0], *_bases(0, span, rows)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [rows, columns])


@gluon.constexpr_function
def softmax(rank, block_m, block_n, warps):
    """[..., rows, tokens]. A row lies within one warp, and the leading dimensions within one thread."""
    lanes, ones = min(block_n, 32 * warps // block_m), [1] * (rank - 2)
    sizes = [1, block_n // lanes], [32 // lanes, lanes], [warps, 1]
    return gl.BlockedLayout(*(ones + each for each in sizes), list(reversed(range(rank))))


@gluon.constexpr_function
def cached_rows(elements, lanes, block_n, warps):
    """[tokens, elements] on their way from the cache. Each of a row's `lanes` takes `elements` neighbours."""
    by_row = min(warps, block_n * lanes // 32)
    return gl.BlockedLayout([1, elements], [32 // lanes, lanes], [by_row, warps // by_row], [1, 0])


@gluon.constexpr_function
def shared(rank, row_bytes=128, rows=1, vector=8):
    """Swizzled so that the same `vector` elements of so many `rows` meet no bank twice."""
    per_phase = max(1, 128 // row_bytes)
    return gl.SwizzledSharedLayout(vector, per_phase, max(1, rows // per_phase), list(reversed(range(rank))))
