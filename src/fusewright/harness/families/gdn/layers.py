"""Problems for the convolution and the gated norm, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fusewright import gdn
from fusewright.gdn.conv import api as conv_api
from fusewright.gdn.conv import reference as conv_reference
from fusewright.gdn.norm import reference as norm_reference
from fusewright.harness.accuracy import PRODUCT, SINGLE_PRECISION, Expected, exactly, relative_error
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.families.gdn import problems
from fusewright.harness.families.gdn.problems import BF16, FP32, Differentiable, Source, Tensors
from fusewright.harness.inputs import Inputs
from fusewright.harness.layouts import laid_out

EPS = 1e-6


def _expected(exact: Tensors, dtype: torch.dtype) -> dict[str, Expected]:
    """Autograd gives the exact gradients, so they also check the reference's own formulas."""
    limit = 10 * SINGLE_PRECISION if dtype == FP32 else PRODUCT
    measures = dict(d_weight=problems.tensor_error, d_bias=problems.tensor_error, d_initial_state=problems.state_error)
    return {
        name: exactly(t.to(dtype)) if name == "state" else Expected(t, dtype, limit, measures.get(name, relative_error))
        for name, t in exact.items()
    }


@dataclass(frozen=True)
class Conv:
    tokens: int = 0
    batch: int = 1
    lengths: tuple[int, ...] | None = None  # of packed sequences, with `tokens` of padding on either side
    channels: tuple[int, ...] = (96,)  # or heads and their dim
    taps: int = 4
    dtype: torch.dtype = BF16
    activation: str | None = "silu"
    bias: bool = False
    states: bool = False  # an initial state, and a gradient for the final one
    training: bool = False
    layout: str = "padded"

    def problem(self, inputs: Source) -> Differentiable:
        shape = self.batch, 2 * self.tokens + sum(self.lengths) if self.lengths else self.tokens, *self.channels
        channels, draw = torch.Size(self.channels).numel(), partial(inputs.normal, dtype=self.dtype)
        tensors = {"x": laid_out(problems.activations(inputs, *shape, dtype=self.dtype), self.layout)}
        tensors |= {"weight": draw(channels, self.taps, std=0.5)} | ({"bias": draw(channels)} if self.bias else {})
        incoming = {"out": laid_out(draw(*shape), self.layout)} if self.training else {}
        if self.states:
            state = len(self.lengths) if self.lengths else self.batch, channels, self.taps - 1
            tensors["initial_state"] = draw(*state)
            incoming |= {"state": draw(*state)} if self.training else {}
        return Differentiable(tensors, incoming)

    def ours(self, cu_seqlens: Tensor | None) -> Callable[..., Tensors]:
        def run(**tensors: Tensor) -> Tensors:
            out, state = gdn.conv(activation=self.activation, cu_seqlens=cu_seqlens, **tensors)
            return {"out": out, "state": state}

        return run

    def expect(self, problem: Differentiable, cu_seqlens: Tensor | None) -> dict[str, Expected]:
        def exact(
            x: Tensor, weight: Tensor, bias: Tensor | None = None, initial_state: Tensor | None = None
        ) -> Tensors:
            call = conv_api.Conv(x, weight, bias, initial_state, cu_seqlens, self.activation or "none")
            return dict(zip(("out", "state"), conv_reference.conv(call), strict=True))

        return _expected(problem.in_fp64().run(exact), self.dtype)

    def __call__(self, inputs: Inputs) -> Trial:
        problem, cu_seqlens = self.problem(inputs), problems.boundaries(inputs, self.lengths, self.tokens)
        return Trial(partial(problem.run, self.ours(cu_seqlens)), partial(self.expect, problem, cu_seqlens))

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "gdn.conv", self)


@dataclass(frozen=True)
class Norm:
    shape: tuple[int, ...]
    dtype: torch.dtype = BF16
    gate: str = "silu"
    weight: bool = True
    training: bool = False
    layout: str = "sliced"  # z's

    def problem(self, inputs: Source) -> Differentiable:
        draw = partial(inputs.normal, dtype=self.dtype)
        x, z = problems.activations(inputs, *self.shape, dtype=self.dtype), laid_out(draw(*self.shape), self.layout)
        tensors = {"x": x, "z": z} | ({"weight": draw(self.shape[-1])} if self.weight else {})
        return Differentiable(tensors, {"out": draw(*self.shape)} if self.training else {})

    def ours(self, x: Tensor, z: Tensor, weight: Tensor | None = None) -> Tensors:
        return {"out": gdn.gated_norm(x, z, weight, eps=EPS, gate=self.gate)}

    def expect(self, problem: Differentiable) -> dict[str, Expected]:
        def exact(x: Tensor, z: Tensor, weight: Tensor | None = None) -> Tensors:
            return {"out": norm_reference.gated_norm(x, z, weight, EPS, self.gate)}

        return _expected(problem.in_fp64().run(exact), self.dtype)

    def __call__(self, inputs: Inputs) -> Trial:
        problem = self.problem(inputs)
        return Trial(partial(problem.run, self.ours), partial(self.expect, problem))

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "gdn.gated_norm", self)
