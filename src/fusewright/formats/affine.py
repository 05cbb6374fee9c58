"""MLX's affine format: value = code * scale + bias, with a scale and a bias for each group of columns.

A row of codes is one little-endian bit stream in 32-bit words, so codes of 3, 5 and 6 bits straddle words.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

BITS = (1, 2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
SMALLEST_SCALE = 1e-7
REFITS = 2
NARROWED = (0.85, 0.7, 0.55)  # shares of a group's range from which a weighted fit also starts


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


def _exact_zero(low: Tensor, high: Tensor, top: int) -> Tensor:
    """MLX's choice: code 0 is the end of the range that is further from zero, and another code is zero."""
    step = ((high - low) / top).clamp_(min=SMALLEST_SCALE)
    step, edge = _select(low.abs() > high.abs(), torch.stack([step, low]), torch.stack([-step, high]))
    distance = (edge / step).round_()
    return _select(distance == 0, torch.stack([step, torch.zeros_like(step)]), torch.stack([edge / distance, edge]))


def _select(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`torch.where` in fp32. It goes by the bits, since on a CPU `where` branches and takes several times as long."""
    bits = other.view(torch.int32)
    return (chosen.view(torch.int32) ^ bits).mul_(condition.int()).bitwise_xor_(bits).view(torch.float32)


class _Fit(NamedTuple):
    factors: Tensor  # [scale and bias, ..., 1]
    error: Tensor  # the L2 norm

    def or_better(self, rival: "_Fit") -> "_Fit":
        return _Fit(_select(rival.error < self.error, rival.factors, self.factors), self.error.fmin(rival.error))


class _Fitter:
    """Judges and improves factors for groups [..., size]. Its time goes in passes over them, so it makes few.

    With an `importance` for each value, every sum and norm over a group is weighted by it.
    """

    def __init__(self, groups: Tensor, top: int, importance: Tensor | None) -> None:
        self._shares = None if importance is None else importance / importance.mean(-1, keepdim=True)
        self._roots = None if self._shares is None else self._shares.sqrt()
        self._top, self._dtype, self._size = top, groups.dtype, groups.shape[-1]
        self._most = torch.finfo(groups.dtype).max
        # In one allocation, which malloc keeps for the next call. It would hand three smaller ones back to the system.
        self._groups, self._misses, self._codes = groups.new_empty((3, *groups.shape), dtype=torch.float32)
        self.mean = self._sum(self._groups.copy_(groups)).div_(self._size)
        self._spread = self._norm(torch.sub(self._groups, self.mean, out=self._misses))
        self.low, self.high = self._groups.amin(-1, keepdim=True), self._groups.amax(-1, keepdim=True)

    def _sum(self, terms: Tensor) -> Tensor:
        return (terms if self._shares is None else terms * self._shares).sum(-1, keepdim=True)

    def _norm(self, terms: Tensor) -> Tensor:
        """It may overwrite the terms."""
        return vector_norm(terms if self._roots is None else terms.mul_(self._roots), dim=-1, keepdim=True)

    def nearest_codes(self, scales: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """In memory that the next call reuses. Also the step, which stands in for a scale of zero."""
        step = scales.masked_fill(scales == 0, 2**-50)
        torch.sub(self._groups, biases, out=self._misses).div_(step)
        return torch.round(self._misses, out=self._codes).clamp_(0, self._top), step

    def judge(self, factors: Tensor) -> _Fit:
        """As the factors will be stored."""
        scales, biases = factors = factors.clamp(-self._most, self._most).to(self._dtype).float()
        if self._top == 15 and self._dtype == torch.bfloat16:
            # A CPU's kernel wants code 8's value in bf16 too. Only a bias near zero has bits that are too fine for it.
            rounded = biases.add(scales, alpha=8).bfloat16().float().sub_(scales, alpha=8)
            torch.where(biases.abs() < scales.abs().mul_(4), rounded, biases, out=biases)
        codes, step = self.nearest_codes(scales, biases)
        return _Fit(factors, self._norm(self._misses.sub_(codes)).mul_(step.abs_()))

    def refit(self, fit: _Fit) -> Tensor:
        """The least-squares factors for the codes of the fit that was judged last.

        The covariance of values and codes follows from their variances and that of their difference, with no pass.
        """
        (scales, biases), size = fit.factors, self._size
        middle = self._sum(self._codes).div_(size)
        of_codes = self._norm(self._codes).square_().addcmul_(middle, middle, value=-size)
        mean_miss = (self.mean - biases).div_(scales).sub_(middle)
        of_misses = (fit.error / scales).square_().addcmul_(mean_miss, mean_miss, value=-size)
        twice = (self._spread / scales).square_().add_(of_codes).sub_(of_misses)
        scales = twice.div_(of_codes).mul_(scales).mul_(0.5)
        return torch.stack([scales, self.mean - scales * middle])

    def split_at_mean(self) -> Tensor:
        """For one bit: the means of the values on either side of their mean."""
        upper = self._groups > self.mean
        low, high = (self._sum(self._groups * side) / self._sum(side) for side in (~upper, upper))
        return torch.stack([high - low, low])


@torch.inference_mode()  # a tenth of the time would go in autograd's bookkeeping
def encode(
    values: Tensor, bits: int, group_size: int, importance: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """[..., columns] to uint8 codes [..., columns], and scales and biases [..., groups] in the values' dtype.

    Each group takes the factors with the least squared error among MLX's own, those that span its range, and
    least-squares fits. All are judged as they will be stored, so no group comes out worse than MLX makes it.
    A positive fp32 `importance`, which broadcasts to the values, weights their squared errors.
    """
    top = 2**bits - 1
    grouped = None if importance is None else importance.unflatten(-1, (-1, group_size))
    fitter = _Fitter(values.detach().unflatten(-1, (-1, group_size)), top, grouped)
    step = (fitter.high - fitter.low) / top
    starts = [torch.stack([step, fitter.low])]
    if importance is not None:  # the ends of the range may matter little
        shares = [1 - (1 - share) * min(7 / top, 1) for share in NARROWED]
        starts += [torch.stack([step * share, fitter.mean.lerp(fitter.low, share)]) for share in shares]
    if bits == 1:  # two levels at the ends of the range are too far apart for refits to bring in
        starts.append(fitter.split_at_mean())

    best = fitter.judge(_exact_zero(fitter.low, fitter.high, top))
    factors = fitter.refit(best)
    for start in starts:
        fit = fitter.judge(start)
        if importance is not None:  # a start says little of how good its fit will be
            best, fit = best.or_better(fit), fitter.judge(fitter.refit(fit))
        factors = _select(fit.error < best.error, fitter.refit(fit), factors)
        best = best.or_better(fit)
    for left in reversed(range(REFITS)):
        best = best.or_better(fit := fitter.judge(factors))
        if left:
            factors = fitter.refit(fit)

    scales, biases = best.factors
    # A CPU has vector instructions for these two casts, and none for the direct one. The clamp is for NaN.
    codes = fitter.nearest_codes(scales, biases)[0].short().to(torch.uint8).clamp_(max=top)
    return codes.flatten(-2), scales[..., 0].to(values.dtype, copy=True), biases[..., 0].to(values.dtype, copy=True)
