"""MLX's two modes behind one interface: a code for each weight, and factors [..., groups, parts]."""

import torch
from torch import Tensor

from fusewright.formats import affine, mxfp4

MODES = ("affine", "mxfp4")


def decode(codes: Tensor, factors: Tensor) -> Tensor:
    if factors.dtype != torch.uint8:
        return affine.decode(codes, *factors.unbind(-1))
    return (mxfp4.decode_e2m1(codes).unflatten(-1, (-1, mxfp4.BLOCK)) * mxfp4.decode_e8m0(factors)).flatten(-2)


def _encode_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each block takes the best of three neighbouring scales, among which are those that other encoders pick."""
    blocks = values.float().contiguous().unflatten(-1, (-1, mxfp4.BLOCK))
    usual = mxfp4.encode_e8m0(values.unflatten(-1, (-1, mxfp4.BLOCK)).abs().amax(-1, keepdim=True))

    def nearest_codes(scales: Tensor) -> Tensor:
        return mxfp4.encode_e2m1((blocks / mxfp4.decode_e8m0(scales)).nan_to_num(nan=0.0))

    def error(scales: Tensor) -> Tensor:
        misses = mxfp4.decode_e2m1(nearest_codes(scales)) * mxfp4.decode_e8m0(scales) - blocks
        return misses.square().sum(-1, keepdim=True)

    best = usual
    for shift in (-1, 1):
        rival = (usual.int() + shift).clamp(0, mxfp4.largest_scale(values.dtype)).to(torch.uint8)
        best = torch.where(error(rival) < error(best), rival, best)
    return nearest_codes(best).flatten(-2), best


def encode(values: Tensor, bits: int, group_size: int, mode: str) -> tuple[Tensor, Tensor]:
    if mode == "mxfp4":
        return _encode_mxfp4(values)
    codes, *parts = affine.encode(values, bits, group_size)
    return codes, torch.stack(parts, -1)
