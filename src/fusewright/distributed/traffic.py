"""Collectives with gradients. Each is a linear map, whose backward is its transpose."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fusewright.distributed.ranks import Ranks

Map = Callable[[Tensor], Tensor]


class _Linear(torch.autograd.Function):
    """One node for all of a call's tensors, so that every rank sends their gradients in the same order."""

    @staticmethod
    def forward(ctx: Any, forward: Map, transpose: Map, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transpose, results = transpose, tuple(map(forward, tensors))
        wanted = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*(result for result, needs in zip(results, wanted, strict=True) if not needs))
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(ctx.transpose(gradient) if needs else None for gradient, needs in pairs)


def _is_tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _apply(forward: Map, transpose: Map, *tensors: Tensor) -> tuple[Tensor, ...]:
    return _Linear.apply(forward, transpose, *tensors) if _is_tracked(*tensors) else tuple(map(forward, tensors))


def _summing(ranks: Ranks) -> Map:
    return lambda tensor: ranks.sum_(tensor.clone(memory_format=torch.contiguous_format))


def replicated(ranks: Ranks, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Tensors that every rank holds alike, and uses for its own term of a sum. Their gradients are summed."""
    return _Linear.apply(Tensor.detach, _summing(ranks), *tensors) if _is_tracked(*tensors) else tensors


def summed(ranks: Ranks, term: Tensor) -> Tensor:
    """The sum of the ranks' terms, which every rank then uses alike. It may overwrite `term`."""
    if _is_tracked(term):
        return _Linear.apply(_summing(ranks), Tensor.detach, term)[0]
    return ranks.sum_(term.contiguous())


@dataclass(frozen=True)
class Routes:
    """Which of a rank's `count` rows go to which ranks. A row goes to any number of them, and to each at most once.

    Attributes:
        rows: those for rank 0, then those for rank 1, and so on.
        sent, received: how many go to each rank, and come from each.
    """

    ranks: Ranks
    count: int
    rows: Tensor
    sent: list[int]
    received: list[int]

    @classmethod
    def of(cls, ranks: Ranks, wanted: Tensor) -> "Routes":
        """From bool [ranks, count]. It exchanges the numbers of rows, and waits once for the GPU to read them."""
        counts, ones = wanted.sum(1), [1] * ranks.size
        sent, received = torch.stack([counts, ranks.exchange(counts, ones, ones)]).tolist()
        places = (~wanted).flatten().to(torch.uint8).argsort(stable=True)[: sum(sent)]  # `nonzero` would wait again
        return cls(ranks, wanted.shape[1], places % max(wanted.shape[1], 1), sent, received)

    def _dispatch(self, own: Tensor) -> Tensor:
        return self.ranks.exchange(own.index_select(0, self.rows), self.sent, self.received)

    def _combine(self, copies: Tensor) -> Tensor:
        returned = self.ranks.exchange(copies, self.received, self.sent)
        total = copies.new_zeros((self.count, *copies.shape[1:]), dtype=torch.promote_types(copies.dtype, torch.float))
        # One rank's rows at a time are distinct, so the sum has a fixed order.
        for rows, terms in zip(self.rows.split(self.sent), returned.split(self.sent), strict=True):
            total.index_add_(0, rows, terms.to(total.dtype))
        return total.to(copies.dtype)

    def dispatch(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """From tensors [count, ...], the rows that each rank has for this one."""
        return _apply(self._dispatch, self._combine, *tensors)

    def combine(self, copies: Tensor) -> Tensor:
        """Returns each row to where it came from, and sums those of one origin in fp32."""
        return _apply(self._combine, self._dispatch, copies)[0]
