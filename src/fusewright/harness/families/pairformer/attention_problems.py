"""A call of triangle attention, and its results in fp64."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright import pairformer
from fusewright.harness import accuracy
from fusewright.harness.accuracy import Expected

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]
NAMES = "d_q", "d_k", "d_v", "d_bias"
MAX_SCORES = 2**24  # that the fp64 formula holds at once


def plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias
    return (scores if mask is None else scores.masked_fill(mask == 0, -1e30)).softmax(-1) @ v


def head_error(actual: Tensor, expected: Tensor) -> Tensor:
    """For each head of each row."""
    return accuracy.relative_error(actual.flatten(3), expected.flatten(3))


def gradient_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Likewise, but against the rows' mean size where that is larger: with few valid keys, a row's gradient cancels."""
    distance, size = (actual.double() - expected).flatten(3).norm(dim=-1), expected.flatten(3).norm(dim=-1)
    return torch.where(distance == 0, 0, distance / torch.maximum(size, size.mean(1, keepdim=True)))


@dataclass(frozen=True)
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    mask: Tensor | None
    d_out: Tensor | None  # None in inference
    precision: str = "half"

    def fused(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
        return pairformer.triangle_attention(q, k, v, bias, mask, precision=self.precision)

    def run(self, attend: Attend | None = None) -> dict[str, Tensor]:
        attend, tensors = attend or self.fused, [self.q, self.k, self.v, self.bias]
        if self.d_out is not None:
            tensors = [t.detach().requires_grad_() for t in tensors]
        out = attend(tensors[0], tensors[1], tensors[2], tensors[3], self.mask)
        gradients = () if self.d_out is None else torch.autograd.grad(out, tensors, self.d_out)
        return {"out": out.detach(), **dict(zip(NAMES, gradients, strict=False))}

    def _exact(self, rows: slice | list[int]) -> dict[str, Tensor]:
        q, k, v, d_out = (t if t is None else t[:, rows].double() for t in (self.q, self.k, self.v, self.d_out))
        mask = self.mask if self.mask is None or self.mask.shape[1] == 1 else self.mask[:, rows]
        assert q is not None and k is not None and v is not None
        return Problem(q, k, v, self.bias.double(), mask, d_out).run(plain)

    def expect(self, rows: list[int] | None = None) -> dict[str, Expected]:
        """Of these rows, or all. The bias's gradient is always of all."""
        found = self._exact(rows or slice(None))
        if rows and self.d_out is not None:
            step, found["d_bias"] = max(1, MAX_SCORES // self.bias.numel()), torch.zeros_like(found["d_bias"])
            for first in range(0, self.q.shape[1], step):
                found["d_bias"] += self._exact(slice(first, first + step))["d_bias"]
        is_full = self.precision == "full" and self.q.dtype == torch.float32
        product, chain = (accuracy.SINGLE_PRECISION,) * 2 if is_full else (accuracy.PRODUCT, accuracy.CHAIN)
        expected = {"out": Expected(found.pop("out"), self.q.dtype, product, head_error)}
        for name, values in found.items():
            expected[name] = Expected(values, (self.bias if name == "d_bias" else self.q).dtype, chain, gradient_error)
        return expected
