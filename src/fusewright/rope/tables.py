"""Tables of [cos | sin] rows.

Frequencies and angles are rounded to fp32, as they are in transformers. At position 100,000 that moves an angle by
several thousandths of a radian, and models are trained with those angles.
"""

import math
from collections.abc import Sequence

import torch

from fusewright.runtime import checks

Device = torch.device | str | None


def _above(least: float, **named: float) -> None:
    for name, value in named.items():
        checks.number(name, value)
        if not least < value < math.inf:
            raise ValueError(f"{name} is {value}; accepted: a finite number above {least}")


def _positions_per_radian(width: int, base: float) -> torch.Tensor:
    checks.integer("width", width, 2)
    if width % 2:
        raise ValueError(f"width is {width}; accepted: an even number")
    _above(1, base=base)
    return base ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)


def _rows(length: int, frequencies: torch.Tensor, magnitude: float, dtype: torch.dtype, device: Device) -> torch.Tensor:
    checks.integer("length", length, 1)
    checks.option("dtype", dtype, checks.FLOAT_DTYPES)
    _above(0, attention_factor=magnitude)
    positions = torch.arange(length, device=device).float()
    angles = positions[:, None] * frequencies.to(positions.device, non_blocking=positions.is_cuda)
    return (torch.cat((angles.cos(), angles.sin()), dim=-1) * magnitude).to(dtype)


def table(
    length: int, width: int, *, base: float = 10000.0, dtype: torch.dtype = torch.float32, device: Device = None
) -> torch.Tensor:
    """[length, width] for plain RoPE: pair i turns by base^(-2i / width) radians from one position to the next."""
    return _rows(length, 1 / _positions_per_radian(width, base), 1.0, dtype, device)


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    """YaRN's magnitude. DeepSeek multiplies its softmax scale by yarn_mscale(factor, mscale_all_dim) squared."""
    return 1.0 + 0.1 * mscale * math.log(max(factor, 1.0))


def yarn_table(
    length: int,
    width: int,
    *,
    factor: float,
    original_length: int,
    base: float = 10000.0,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    attention_factor: float | None = None,
    truncate: bool = True,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> torch.Tensor:
    """[length, width] for YaRN, which stretches a context of `original_length` by `factor`.

    Pairs that make more than `beta_fast` turns in the original context keep their frequency, those that make fewer
    than `beta_slow` are slowed by `factor`, and those between are blended. Rows are scaled by `attention_factor`.
    Its default is yarn_mscale(factor), or the ratio of the magnitudes of `mscale` and `mscale_all_dim` given both.
    """
    slowness = _positions_per_radian(width, base)
    checks.integer("original_length", original_length, 1)
    _above(0, factor=factor, beta_fast=beta_fast, beta_slow=beta_slow)

    def pair_that_makes(turns: float) -> float:
        return width / 2 * math.log(original_length / (math.tau * turns), base)

    first, last = max(pair_that_makes(beta_fast), 0), min(pair_that_makes(beta_slow), width - 1)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    pairs = torch.arange(width // 2, dtype=torch.float32, device="cpu")
    kept = 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    frequencies = 1 / (factor * slowness) * (1 - kept) + 1 / slowness * kept

    if attention_factor is None and mscale and mscale_all_dim:
        _above(0, mscale=mscale, mscale_all_dim=mscale_all_dim)
        attention_factor = yarn_mscale(factor, mscale) / yarn_mscale(factor, mscale_all_dim)
    return _rows(
        length, frequencies, yarn_mscale(factor) if attention_factor is None else attention_factor, dtype, device
    )


def longrope_table(
    length: int,
    width: int,
    *,
    short_factor: Sequence[float],
    long_factor: Sequence[float],
    original_length: int,
    base: float = 10000.0,
    factor: float | None = None,
    attention_factor: float | None = None,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> torch.Tensor:
    """[original_length + length, width] for LongRoPE: the short table, then the long one.

    Position p is row p in a short sequence and row original_length + p in a long one. `short_factor` and
    `long_factor` slow each of the width / 2 pairs. Rows are scaled by `attention_factor`, whose default follows
    from `factor`, whose default is length / original_length.
    """
    slowness = _positions_per_radian(width, base)
    checks.integer("length", length, 1)
    checks.integer("original_length", original_length, 2)
    factor = length / original_length if factor is None else factor
    _above(0, factor=factor)
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(factor, 1.0), original_length))

    def part(name: str, factors: Sequence[float], rows: int, magnitude: float) -> torch.Tensor:
        stretch = torch.as_tensor(factors, dtype=torch.float32, device="cpu")
        checks.shape(name, stretch, width // 2)
        _above(0, **{f"the least {name}": stretch.min().item()})
        return _rows(rows, 1 / (stretch * slowness), magnitude, dtype, device)

    short = part("short_factor", short_factor, original_length, attention_factor)
    return torch.cat((short, part("long_factor", long_factor, length, attention_factor)))
