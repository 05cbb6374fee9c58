"""MLX's affine format: value = code * scale + bias, with a scale and a bias for each group of columns.

A row of codes is one little-endian bit stream in 32-bit words, so codes of 3, 5 and 6 bits straddle words.
"""

import torch
from torch import Tensor

BITS = (1, 2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
SMALLEST_SCALE = 1e-7
REFITS = 2


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., columns] to int32 words [..., columns * bits / 32]."""
    # Eight codes fill a whole number of bytes, and fit in one int64.
    octets = codes.unflatten(-1, (-1, 8))
    stream = octets.new_zeros(octets.shape[:-1], dtype=torch.int64)
    for index in range(8):
        stream |= octets[..., index].long() << (index * bits)
    return stream[..., None].view(torch.uint8)[..., :bits].contiguous().flatten(-2).view(torch.int32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 or uint32 words [..., columns * bits / 32] to uint8 [..., columns]."""
    octets = words.view(torch.int32).flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    stream = torch.nn.functional.pad(octets.view(-1, bits), (0, 8 - bits)).view(torch.int64)
    codes = torch.cat([(stream >> (index * bits)).to(torch.uint8) for index in range(8)], -1) & (2**bits - 1)
    return codes.view(*words.shape[:-1], words.shape[-1] * 32 // bits)


def decode(codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """uint8 [..., columns] and factors [..., groups] to fp32 [..., columns]."""
    groups = codes.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.float()[..., None] + biases.float()[..., None]).flatten(-2)


def _nearest_codes(groups: Tensor, scales: Tensor, biases: Tensor, top: int) -> Tensor:
    return ((groups - biases) / scales).nan_to_num_(nan=0.0).round_().clamp_(0, top)


def _exact_zero(low: Tensor, high: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """MLX's choice: code 0 is the end of the range that is further from zero, and another code is zero."""
    from_below = low.abs() > high.abs()
    edge = torch.where(from_below, low, high)
    step = ((high - low) / top).clamp(min=SMALLEST_SCALE)
    step = torch.where(from_below, step, -step)
    distance = (edge / step).round()
    return torch.where(distance == 0, step, edge / distance), torch.where(distance == 0, 0.0, edge)


def _least_squares(groups: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    middle = codes.mean(-1, keepdim=True)
    centred = codes - middle
    scales = (centred * groups).sum(-1, keepdim=True) / centred.square().sum(-1, keepdim=True)
    return scales, groups.mean(-1, keepdim=True) - scales * middle


def encode(values: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """[..., columns] to uint8 codes [..., columns], and scales and biases [..., groups] in the values' dtype.

    Each group takes the factors with the least squared error among MLX's own, those that span its range, and
    least-squares fits. All are judged as they will be stored, so no group comes out worse than MLX makes it.
    """
    groups, top = values.float().contiguous().unflatten(-1, (-1, group_size)), 2**bits - 1

    def judged(scales: Tensor, biases: Tensor) -> tuple[Tensor, ...]:
        most = torch.finfo(values.dtype).max
        scales, biases = (factor.clamp(-most, most).to(values.dtype).float() for factor in (scales, biases))
        misses = _nearest_codes(groups, scales, biases, top).mul_(scales).add_(biases).sub_(groups)
        return scales, biases, misses.square_().sum(-1, keepdim=True)

    def better(held: tuple[Tensor, ...], rival: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(torch.where(rival[2] < held[2], new, old) for new, old in zip(rival, held, strict=True))

    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    best = better(judged(*_exact_zero(low, high, top)), judged((high - low) / top, low))
    if bits == 1:  # two levels at the ends of the range are too far apart for refits to bring in
        best = better(best, judged(*_least_squares(groups, (groups > groups.mean(-1, keepdim=True)).float())))
    for _ in range(REFITS):
        best = better(best, judged(*_least_squares(groups, _nearest_codes(groups, best[0], best[1], top))))
    scales, biases, _ = best
    codes = _nearest_codes(groups, scales, biases, top).to(torch.uint8).flatten(-2)
    return codes, scales[..., 0].to(values.dtype), biases[..., 0].to(values.dtype)
