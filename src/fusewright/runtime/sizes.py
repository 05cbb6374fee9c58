"""Rounding sizes up, for grids and tiles."""


def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


def padded(size: int, least: int = 1) -> int:
    """The power of two that holds `size`, and `least`."""
    return 1 << (max(size, least) - 1).bit_length()
