"""The tile of the merge kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    num_warps: int = 4


def choose(width: int) -> Config:
    columns = min(1 << (max(width, 16) - 1).bit_length(), 2048)
    return Config(rows=2048 // columns, columns=columns)
