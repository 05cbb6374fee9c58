"""MLX's affine format: value = code * scale + bias, with a scale and a bias for each group of columns.

A row of codes is one little-endian bit stream in 32-bit words, so codes of 3, 5 and 6 bits straddle words.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BITS = (1, 2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
SMALLEST_SCALE = 1e-7
REFITS = 2


def _pair_nibbles(codes: Tensor) -> Tensor:
    pairs = codes.clone(memory_format=torch.contiguous_format).view(torch.int16)
    return pairs.bitwise_or_(pairs >> 4).to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., columns] to int32 words [..., columns * bits / 32]."""
    if bits in (4, 8):
        whole = codes if bits == 8 else _pair_nibbles(codes)
        return whole.clone(memory_format=torch.contiguous_format).view(torch.int32)
    # Eight codes fill a whole number of bytes, and fit in one int64.
    octets = codes.unflatten(-1, (-1, 8))
    stream = octets.new_zeros(octets.shape[:-1], dtype=torch.int64)
    for index in range(8):
        stream |= octets[..., index].long() << (index * bits)
    return stream[..., None].view(torch.uint8)[..., :bits].contiguous().flatten(-2).view(torch.int32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 or uint32 words [..., columns * bits / 32] to uint8 [..., columns]."""
    octets = words.view(torch.int32).flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 8:
        codes = octets
    elif bits == 4:
        pairs = octets.short()
        codes = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    else:
        stream = torch.nn.functional.pad(octets.view(-1, bits), (0, 8 - bits)).view(torch.int64)
        codes = torch.cat([(stream >> (index * bits)).to(torch.uint8) for index in range(8)], -1) & (2**bits - 1)
    return codes.view(*words.shape[:-1], words.shape[-1] * 32 // bits)


def decode(codes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """uint8 [..., columns] and factors [..., groups] to fp32 [..., columns]."""
    groups = codes.unflatten(-1, (scales.shape[-1], -1)).float()
    return groups.mul_(scales.float()[..., None]).add_(biases.float()[..., None]).flatten(-2)


def _select(condition: Tensor, chosen: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """`torch.where` for each pair of fp32 tensors. It goes by their bits, since on a CPU `where` branches."""
    mask = condition.int().neg_()
    pairs = ((first.view(torch.int32), second.view(torch.int32)) for first, second in zip(chosen, others, strict=True))
    return [(first ^ second).bitwise_and_(mask).bitwise_xor_(second).view(torch.float32) for first, second in pairs]


def _exact_zero(low: Tensor, high: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """MLX's choice: code 0 is the end of the range that is further from zero, and another code is zero."""
    from_below = low.abs() > high.abs()
    edge = torch.where(from_below, low, high)
    step = ((high - low) / top).clamp(min=SMALLEST_SCALE)
    step = torch.where(from_below, step, -step)
    distance = (edge / step).round()
    return torch.where(distance == 0, step, edge / distance), torch.where(distance == 0, 0.0, edge)


class _Fit(NamedTuple):
    scales: Tensor
    biases: Tensor
    error: Tensor  # the L2 norm

    def or_better(self, rival: "_Fit") -> "_Fit":
        wins = rival.error < self.error
        return _Fit(*_select(wins, rival, self))


class _Fitter:
    """Judges and improves factors for groups [..., size]. Its time goes in passes over them, so it makes few."""

    def __init__(self, groups: Tensor, top: int) -> None:
        self._top, self._dtype, self._size = top, groups.dtype, groups.shape[-1]
        self._most = torch.finfo(groups.dtype).max
        # In one allocation, which malloc keeps for the next call. It would hand three smaller ones back to the system.
        self._groups, self._misses, self._codes = groups.new_empty((3, *groups.shape), dtype=torch.float32)
        self._mean = self._groups.copy_(groups).mean(-1, keepdim=True)
        self._spread = torch.sub(self._groups, self._mean, out=self._misses).norm(dim=-1, keepdim=True)
        self.low, self.high = self._groups.amin(-1, keepdim=True), self._groups.amax(-1, keepdim=True)

    def _stored(self, factor: Tensor) -> Tensor:
        return factor.clamp(-self._most, self._most).to(self._dtype).float()

    def nearest_codes(self, scales: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """In memory that the next call reuses. Also the step, which stands in for a scale of zero."""
        step = scales.masked_fill(scales == 0, 2**-50)
        torch.sub(self._groups, biases, out=self._misses).div_(step)
        return torch.round(self._misses, out=self._codes).clamp_(0, self._top), step

    def judge(self, scales: Tensor, biases: Tensor) -> _Fit:
        """As the factors will be stored."""
        scales, biases = self._stored(scales), self._stored(biases)
        if self._top == 15 and self._dtype == torch.bfloat16:
            # A CPU's kernel wants code 8's value in bf16 too. Only a bias near zero has bits that are too fine for it.
            middle = 8 * scales
            biases = torch.where(2 * biases.abs() < middle.abs(), self._stored(biases + middle) - middle, biases)
        codes, step = self.nearest_codes(scales, biases)
        return _Fit(scales, biases, self._misses.sub_(codes).norm(dim=-1, keepdim=True).mul_(step.abs()))

    def refit(self, fit: _Fit) -> tuple[Tensor, Tensor]:
        """The least-squares factors for the codes of the fit that was judged last.

        The covariance of values and codes follows from their variances and that of their difference, with no pass.
        """
        middle = self._codes.mean(-1, keepdim=True)
        of_codes = self._codes.norm(dim=-1, keepdim=True).square_().sub_(middle.square(), alpha=self._size)
        mean_miss = (self._mean - fit.biases).div_(fit.scales).sub_(middle)
        of_misses = (fit.error / fit.scales).square_().sub_(mean_miss.square_(), alpha=self._size)
        twice = (self._spread / fit.scales).square_().add_(of_codes).sub_(of_misses)
        scales = twice.div_(of_codes).mul_(fit.scales).mul_(0.5)
        return scales, self._mean - scales * middle

    def split_at_mean(self) -> tuple[Tensor, Tensor]:
        """For one bit: the means of the values on either side of their mean."""
        upper = self._groups > self._mean
        low, high = ((self._groups * side).sum(-1, True) / side.sum(-1, True) for side in (~upper, upper))
        return high - low, low


def encode(values: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """[..., columns] to uint8 codes [..., columns], and scales and biases [..., groups] in the values' dtype.

    Each group takes the factors with the least squared error among MLX's own, those that span its range, and
    least-squares fits. All are judged as they will be stored, so no group comes out worse than MLX makes it.
    """
    top = 2**bits - 1
    fitter = _Fitter(values.detach().unflatten(-1, (-1, group_size)), top)
    starts = [((fitter.high - fitter.low) / top, fitter.low)]
    if bits == 1:  # two levels at the ends of the range are too far apart for refits to bring in
        starts.append(fitter.split_at_mean())

    best = fitter.judge(*_exact_zero(fitter.low, fitter.high, top))
    scales, biases = fitter.refit(best)
    for start in starts:
        fit = fitter.judge(*start)
        scales, biases, _ = _Fit(scales, biases, best.error).or_better(_Fit(*fitter.refit(fit), fit.error))
        best = best.or_better(fit)
    for left in reversed(range(REFITS)):
        best = best.or_better(fit := fitter.judge(scales, biases))
        if left:
            scales, biases = fitter.refit(fit)

    codes = fitter.nearest_codes(best.scales, best.biases)[0]
    # A CPU has vector instructions for these two casts, and none for the direct one. The clamp is for NaN.
    codes = codes.short().to(torch.uint8).clamp_(max=top).flatten(-2)
    return codes, best.scales[..., 0].to(values.dtype), best.biases[..., 0].to(values.dtype)
