"""What the operators that treat each pair alone share on the host. They see a pair as a matrix [rows, channels]."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.runtime import checks
from fusewright.runtime.target import Target

DTYPES = (*checks.FLOAT_DTYPES, torch.float64)
WIDTH_STEP, MAX_CHANNELS, MAX_HEADS, MAX_WIDTH = 8, 256, 32, 2**16


class Tiling(NamedTuple):
    rows: int  # of a program
    chunk: int  # rows of a weight in one step
    warps: int
    stages: int


def check_width(name: str, width: int, most: int = MAX_WIDTH) -> None:
    if width % WIDTH_STEP or not 0 < width <= most:
        raise ValueError(f"{name} is {width}; accepted: a multiple of {WIDTH_STEP} up to {most}")


def check_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    checks.tensor("pair", x, DTYPES, "rows", "channels")
    check_width("the number of channels", x.shape[1], MAX_CHANNELS)
    checks.tensor("norm_weight", weight, DTYPES, x.shape[1])
    checks.tensor("norm_bias", bias, DTYPES, x.shape[1])


def check_mask(mask: Tensor, pair: Tensor) -> None:
    """It must broadcast to all but the pair's channels."""
    if mask.is_complex():
        raise TypeError(f"mask has dtype {mask.dtype}; accepted: bool, an integer or a real dtype")
    if not mask_fits(mask, pair):
        raise ValueError(
            f"mask has shape {list(mask.shape)}; accepted: {list(pair.shape[:-1])}, or that with dimensions of 1"
        )


def mask_fits(mask: Tensor, pair: Tensor) -> bool:
    """A mask of fewer dimensions does not: it may be one of residues, which broadcasting would apply to columns."""
    sizes = zip(mask.shape, pair.shape, strict=False)
    return mask.dim() == pair.dim() - 1 and all([size == 1 or size == wanted for size, wanted in sizes])


def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def fitted(
    best: Tiling, channels: int, dtype: torch.dtype, full: bool, target: Target, held: int, streamed: int
) -> Tiling:
    """`best` is for 128 channels in 16 bits. A program keeps `held` tiles of rows, and streams some weights."""
    line = padded(channels) * dtype.itemsize
    if full:
        best = Tiling(16, 16, 4, 1)
    elif line > 256:
        best = Tiling(64 if line == 512 else 32, 128 // dtype.itemsize, 8 if channels > 128 else 4, 2)
    rows, chunk, warps, stages = best
    while line * (held * rows + streamed * chunk * stages) + 4 * rows * chunk > target.shared_bytes:
        if stages > 2 or (stages == 2 and chunk <= 32):
            stages -= 1
        elif chunk > 16:
            chunk //= 2
        elif rows > 16:
            rows, warps = rows // 2, 4
        else:
            break
    return Tiling(rows, chunk, warps, stages)


def wide(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In the references' dtype, for products whose operands would have `dtype`."""
    return tensor.to(torch.promote_types(dtype, torch.float32))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In x's dtype, whatever autocast says."""
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    weight, bias = (None if each is None else each.to(x.dtype) for each in (weight, bias))
    return functional.layer_norm(x, x.shape[1:], weight, bias, eps)


def linear_gradients(
    needed: Mapping[str, torch.dtype], name: str, x: Tensor, d_out: Tensor
) -> dict[str, Tensor | None]:
    """Those that are needed of the weight `name` and its bias."""
    found: dict[str, Tensor | None] = {}
    if name in needed:
        found[name] = (d_out.T @ x).to(needed[name])
    if (bias := f"{name}_bias") in needed:
        found[bias] = column_sums(d_out, needed[bias])
    return found


def column_sums(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix.sum(0, dtype=torch.promote_types(matrix.dtype, torch.float32)).to(dtype)
