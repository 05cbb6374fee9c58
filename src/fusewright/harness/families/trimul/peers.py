"""cuEquivariance, and the plain layer in PyTorch, eager and compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusewright.harness.cases import Contender, Peer
from fusewright.harness.families.trimul.problems import Layer, Problem
from fusewright.trimul import Weights


def _cuequivariance(problem: Problem) -> Layer:
    """It takes a's and b's weights stacked, as a model would keep them, so the stacking is not timed."""
    from cuequivariance_torch import triangle_multiplicative_update

    own = problem.weights
    stacks = torch.cat([own.a, own.b]), torch.cat([own.a_gate, own.b_gate])

    def layer(pair: torch.Tensor, weights: Weights, mask: torch.Tensor | None) -> torch.Tensor:
        values = _Stacked.apply(stacks[0], weights.a, weights.b)
        gates = _Stacked.apply(stacks[1], weights.a_gate, weights.b_gate)
        return triangle_multiplicative_update(
            pair, problem.direction, mask, norm_in_weight=weights.norm_weight, norm_in_bias=weights.norm_bias,
            p_in_weight=values, g_in_weight=gates, norm_out_weight=weights.out_norm_weight,
            norm_out_bias=weights.out_norm_bias, p_out_weight=weights.out, g_out_weight=weights.gate,
        )  # fmt: skip

    return layer


class _Stacked(torch.autograd.Function):
    """`torch.cat` of two halves, given its result."""

    @staticmethod
    def forward(ctx: Any, stack: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return stack.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *gradient.chunk(2)


def _compiled(problem: Problem) -> Layer:
    torch.compiler.reset()  # the shapes of all the cases would pass the limit on recompiling
    return torch.compile(problem.plain, dynamic=False, fullgraph=True)


_PEERS: dict[str, tuple[str, Callable[[Problem], Layer]]] = {
    "cuEquivariance": ("cuequivariance_ops_torch", _cuequivariance),
    "eager": ("torch", lambda problem: problem.plain),
    "compiled": ("torch", _compiled),
}


def peers(names: tuple[str, ...], problem: Problem, enter: Callable[[Layer], Contender]) -> list[Peer]:
    def build(name: str) -> Contender:
        return enter(_PEERS[name][1](problem))

    return [Peer(name, _PEERS[name][0], partial(build, name)) for name in names]
