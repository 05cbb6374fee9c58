"""How the kernels find their tiles. Importing this needs Triton."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.plan import Plan

MAX_TOKEN_STRIDE = 2**23  # so that offsets inside a tile fit 32 bits


class Strided(NamedTuple):
    """A tensor [batch, rows, heads, tokens, dim]. Strides are in bytes, so Triton always sees multiples of 16."""

    start: Any
    batch: Any
    row: Any
    head: Any
    token: Any


class Sizes(NamedTuple):
    """Kernels take these one by one, since Triton would compile anew for 1 or a multiple of 16 inside a tuple."""

    rows: Any
    heads: Any
    queries: Any
    keys: Any
    section: Any  # heads whose programs run together: all, or 1 if their biases would not stay in L2


class Place(NamedTuple):
    batch: Any
    head: Any
    group: Any  # of rows
    block: Any  # of queries or of keys


def addressable(plan: Plan, tensor: Tensor) -> Tensor:
    """The tensor itself if 16-byte loads can read it, and otherwise a copy."""
    steps = [
        stride * tensor.itemsize for size, stride in zip(tensor.shape[:4], tensor.stride(), strict=False) if size > 1
    ]
    aligned = all(each % 16 == 0 for each in (tensor.data_ptr(), *steps))
    return tensor if aligned and tensor.stride(4) == 1 and tensor.stride(3) < MAX_TOKEN_STRIDE else plan.copy(tensor)


def strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *[tensor.stride(at) * tensor.itemsize * (tensor.shape[at] > 1) for at in range(4)])


@triton.jit
def ceil_div(size, block):
    return (size + block - 1) // block


@triton.jit
def locate(number, sizes, groups, blocks):
    """Neighbouring programs take the blocks of one group of rows, and so share what they stream."""
    block, rest = number % blocks, number // blocks
    inner, rest = rest % sizes.section, rest // sizes.section
    head = rest // groups * sizes.section + inner
    return Place(head // sizes.heads, head % sizes.heads, rest % groups, block)


@triton.jit
def row_of(place, sizes, index, ROWS: tl.constexpr):
    """The last group repeats the last row, and stores nothing for the repeats."""
    return tl.minimum(place.group * ROWS + index, sizes.rows - 1)


@triton.jit
def line(place, sizes, row):
    """The number of a row's head in a contiguous [batch, rows, heads, ...]."""
    return (place.batch.to(tl.int64) * sizes.rows + row) * sizes.heads + place.head


@triton.jit
def pointers(tensor, place, row, first, tokens, columns):
    """To [tokens, columns], with the tokens counted from `first`."""
    BYTES: tl.constexpr = tensor.start.dtype.element_ty.primitive_bitwidth // 8
    offset = place.batch.to(tl.int64) * (tensor.batch // BYTES) + place.head.to(tl.int64) * (tensor.head // BYTES)
    offset += row.to(tl.int64) * (tensor.row // BYTES) + first * (tensor.token // BYTES).to(tl.int64)
    return tensor.start + offset + (tokens[:, None] * (tensor.token // BYTES) + columns[None, :])


@triton.jit
def load(tensor, place, row, first, length, COUNT: tl.constexpr, SPEC: tl.constexpr):
    """[COUNT, width], with zeros past the ends."""
    tokens, columns = tl.arange(0, COUNT), tl.arange(0, SPEC.width)
    inside = (tokens < length - first)[:, None] & (columns < SPEC.dim)[None, :]
    return tl.load(pointers(tensor, place, row, first, tokens, columns), inside, 0.0)


@triton.jit
def store(tensor, place, row, first, wanted, tile, SPEC: tl.constexpr):
    """`wanted` has a flag for each token."""
    tokens, columns = tl.arange(0, tile.shape[0]), tl.arange(0, SPEC.width)
    inside = wanted[:, None] & (columns < SPEC.dim)[None, :]
    tl.store(pointers(tensor, place, row, first, tokens, columns), tile.to(tensor.start.dtype.element_ty), inside)


@triton.jit
def split_rows(place, sizes, splits):
    """The first row and the end of the run that a split of the bias's gradient sums."""
    run = ceil_div(sizes.rows, splits)
    return place.group * run, tl.minimum(place.group * run + run, sizes.rows)


@triton.jit
def store_bias_gradient(d_bias, place, sizes, splits, queries, keys, tile):
    """`d_bias` is [batch, splits, heads, queries, keys]."""
    matrix = (place.batch.to(tl.int64) * splits + place.group) * sizes.heads + place.head
    inside = (queries < sizes.queries)[:, None] & (keys < sizes.keys)[None, :]
    places = (matrix * sizes.queries + queries[:, None]) * sizes.keys + keys[None, :]
    tl.store(d_bias + places, tile.to(d_bias.dtype.element_ty), inside)
