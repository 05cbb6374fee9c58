"""How programs share a batch's keys. Each works that out from the lengths, so a captured graph stays balanced.

The tiles of all requests lie end to end, and are cut into `shares` equal parts. A request that a cut falls in is split.
A share has at most two parts of split requests, and so two slots for partial results: slot 0 for a request that began
in an earlier share, and slot 1 for one that begins in this share and goes on.
"""

import triton
import triton.language as tl


@triton.jit
def measure(length, max_length, reach, BLOCK_N: tl.constexpr):
    """Whether a length is valid, the length (or 0), the keys that its queries see, and its tiles, at least one."""
    is_valid = (length >= 0) & (length <= max_length)
    length = tl.where(is_valid, length, 0).to(tl.int32)
    keys = tl.minimum(length, reach)
    return is_valid, length, keys, tl.maximum((keys + (BLOCK_N - 1)) // BLOCK_N, 1)


@triton.jit
def lay_out(lengths, live, max_length, reach, shares, BLOCK_N: tl.constexpr):
    """Each request's tiles and where they end, the sum of the tiles, and the tiles in a share."""
    tiles = tl.where(live, measure(lengths, max_length, reach, BLOCK_N)[3], 0)
    total = tl.sum(tiles)
    return tiles, tl.cumsum(tiles, 0), total, (total + shares - 1) // shares


@triton.jit
def find_share(share, lengths, live, max_length, reach, shares, BLOCK_N: tl.constexpr):
    """The share's first request, its first tile in that request, and how many tiles it has, which may be 0 or less."""
    tiles, ends, total, size = lay_out(lengths, live, max_length, reach, shares, BLOCK_N)
    start = share * size
    if lengths.shape[0] == 1:
        request, before = tl.zeros_like(share), tl.zeros_like(share)
    else:
        both = tl.sum(tl.where(live & (ends <= start), (tiles.to(tl.int64) << 32) + 1, 0))  # two sums in one reduction
        request, before = both.to(tl.int32), (both >> 32).to(tl.int32)
    return request, start - before, tl.minimum(size, total - start)


@triton.jit
def find_split(number, lengths, live, max_length, reach, shares, BLOCK_N: tl.constexpr):
    """Of the split requests, that with this number: its index, its first share, and its parts (0 if there is none)."""
    tiles, ends, _, size = lay_out(lengths, live, max_length, reach, shares, BLOCK_N)
    first, last = (ends - tiles) // size, (ends - 1) // size
    is_split = live & (last > first)
    found = is_split & (tl.cumsum(is_split.to(tl.int32), 0) == number + 1)
    request = tl.sum(tl.where(found, tl.arange(0, lengths.shape[0]), 0))
    return request, tl.sum(tl.where(found, first, 0)), tl.sum(tl.where(found, last - first + 1, 0))
