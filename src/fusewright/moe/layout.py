"""The order in which a packed weight lies in a GPU's memory. It is never stored, and may change.

Rows are padded to tiles of 16 and columns to steps of 128, with zero codes and zero factors. Within them,

    row = 8 * lower + quad                          column = 64 * half + 8 * octet + 2 * lane + member

`codes` is int32 [experts, steps, tiles, bits, 64], and its last axis is (quad 8, lane 4, half 2). The `bits` words at
one place on that axis hold 16 pairs, numbered 2 * octet + lower: what one thread gives an MMA as its operand. A
pair's two members lie 16 bits apart. Each word takes 16 // bits whole pairs, from its low bits up. The bits left
over at the top of the words, in word order, form a little-endian stream that holds the remaining pairs.

`factors` is [experts, steps, tiles, quad 8, 128 / group size, lower 2, parts]. The parts are scale and bias in their
own dtype or, for mxfp4, one uint8 scale.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fusewright.runtime.sizes import ceil_div

TILE, STEP, PAIRS = 16, 128, 16
CHUNK = 2**23  # weights that are converted at a time, which bounds the memory that a conversion takes
CPU_CHUNK = 2**19  # few enough for a CPU's caches


def allocate(
    experts: int, rows: int, columns: int, bits: int, group_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Unwritten codes and factors."""
    blocks, parts = (experts, ceil_div(columns, STEP), ceil_div(rows, TILE)), 1 if dtype == torch.uint8 else 2
    codes = torch.empty((*blocks, bits, 64), dtype=torch.int32, device=device)
    return codes, torch.empty((*blocks, 8, STEP // group_size, 2, parts), dtype=dtype, device=device)


def chunks(
    experts: int, rows: int, columns: int, tile: int, device: torch.device
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Indices of matching pieces: of a tensor [experts, rows, ...], and of the codes and factors."""
    tiles, size = ceil_div(rows, tile), min(CHUNK, CPU_CHUNK) if device.type == "cpu" else CHUNK
    tiles_at_once = max(size // (tile * columns), 1)
    experts_at_once = max(tiles_at_once // tiles, 1)
    for expert in range(0, experts, experts_at_once):
        some = slice(expert, expert + experts_at_once)
        for first in range(0, tiles, tiles_at_once):
            end = first + tiles_at_once
            yield (some, slice(first * tile, min(end * tile, rows))), (some, slice(None), slice(first, end))


def build(
    experts: int, rows: int, columns: int, bits: int, group_size: int, dtype: torch.dtype, device: torch.device,
    read: Callable[[tuple[slice, ...]], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Codes and factors, from what `read` gives for each piece of [experts, rows]."""
    codes, factors = allocate(experts, rows, columns, bits, group_size, dtype, device)
    for plain, arranged in () if codes.is_meta else chunks(experts, rows, columns, TILE, device):
        some_codes, some_factors = read(plain)
        codes[arranged] = arrange_codes(some_codes, bits)
        factors[arranged] = arrange_factors(some_factors, group_size)
    return codes, factors


def read(codes: Tensor, factors: Tensor, experts: slice, rows: slice) -> tuple[Tensor, Tensor]:
    """Plain codes and factors of these rows, with the columns' padding. `rows` must have both its ends."""
    first, skipped = divmod(rows.start, TILE)
    tiles = experts, slice(None), slice(first, ceil_div(rows.stop, TILE))
    kept = slice(skipped, skipped + rows.stop - rows.start)
    return plain_codes(codes[tiles])[:, kept], plain_factors(factors[tiles])[:, kept]


@functools.cache
def _fields(bits: int) -> list[tuple[int, int, int, int, int]]:
    """Every run of bits: its pair, its place in the code, its word, its place in the word, and its length."""
    whole, spare = divmod(16, bits)
    fields = [(pair, 0, pair // whole, pair % whole * bits, bits) for pair in range(bits * whole)]
    position = 0
    while position < bits * spare:
        (pair, in_code), (word, in_spare) = divmod(position, bits), divmod(position, spare)
        length = min(bits - in_code, spare - in_spare)
        fields.append((bits * whole + pair, in_code, word, 16 - spare + in_spare, length))
        position += length
    return fields


def _padded(tensor: Tensor, step: int) -> Tensor:
    """[experts, rows, columns, ...] to whole tiles and steps."""
    experts, rows, columns, *rest = tensor.shape
    padded = tensor.new_zeros(experts, rows + -rows % TILE, columns + -columns % step, *rest)
    padded[:, :rows, :columns] = tensor
    return padded


def arrange_codes(plain: Tensor, bits: int) -> Tensor:
    """uint8 [experts, rows, columns] to `codes`."""
    plain = _padded(plain, STEP)
    experts, tiles, steps = len(plain), plain.shape[1] // TILE, plain.shape[2] // STEP
    pairs = plain.view(experts, tiles, 2, 8, steps, 2, 8, 4, 2).permute(6, 2, 0, 4, 1, 3, 7, 5, 8)
    pairs = pairs.reshape(PAIRS, experts, steps, tiles, 128)
    halves = plain.new_zeros((experts, steps, tiles, bits, 128), dtype=torch.int16)
    for pair, in_code, word, in_word, length in _fields(bits):
        halves[..., word, :] |= (pairs[pair] >> in_code & (2**length - 1)).short() << in_word
    return halves.view(torch.int32)


def plain_codes(codes: Tensor) -> Tensor:
    """`codes` to uint8 [experts, padded rows, padded columns]."""
    experts, steps, tiles, bits, _ = codes.shape
    halves = codes.view(torch.int16)
    pairs = codes.new_zeros((PAIRS, experts, steps, tiles, 128), dtype=torch.uint8)
    for pair, in_code, word, in_word, length in _fields(bits):
        pairs[pair] |= (halves[..., word, :] >> in_word & (2**length - 1)).to(torch.uint8) << in_code
    plain = pairs.view(8, 2, experts, steps, tiles, 8, 4, 2, 2).permute(2, 4, 1, 5, 3, 7, 0, 6, 8)
    return plain.reshape(experts, tiles * TILE, steps * STEP)


def arrange_factors(plain: Tensor, group_size: int) -> Tensor:
    """[experts, rows, groups, parts] to `factors`."""
    groups = STEP // group_size
    plain = _padded(plain, groups)
    return plain.unflatten(2, (-1, groups)).unflatten(1, (-1, 2, 8)).permute(0, 4, 1, 3, 5, 2, 6)


def plain_factors(factors: Tensor) -> Tensor:
    """`factors` to [experts, padded rows, padded groups, parts]."""
    experts, steps, tiles, _, groups, _, parts = factors.shape
    return factors.permute(0, 2, 5, 3, 1, 4, 6).reshape(experts, tiles * TILE, steps * groups, parts)
