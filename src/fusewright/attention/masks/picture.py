"""A mask as text, in memory linear in its length."""

import itertools

import torch

from fusewright.attention.masks import reference

SHADES = "·░▒▓█"  # the first and the last are for cells that are wholly hidden and wholly visible


def _cells(length: int, size: int) -> list[tuple[int, int]]:
    count = min(size, length)
    return list(itertools.pairwise(length * cell // max(count, 1) for cell in range(count + 1)))


def _shade(visible: int, pairs: int) -> str:
    return SHADES[0 if visible == 0 else 1 + (len(SHADES) - 2) * visible // pairs]


def draw(bounds: torch.Tensor, causal: bool, queries: int, size: int) -> str:
    """`bounds` is [keys, 4]. A cell is two characters wide, which makes it about square."""
    lines = []
    for first, last in _cells(queries, size):
        counts = reference.visible_rows(bounds[None, None], causal, queries, first, last)[0, 0]
        cells = [counts[start:end] for start, end in _cells(len(bounds), size)]
        lines.append("".join(2 * _shade(int(cell.sum()), (last - first) * len(cell)) for cell in cells))
    return "\n".join(lines)
