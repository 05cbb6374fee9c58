"""The inputs of a benchmark, and the check that every contender's answer must pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from fusewright import attention
from fusewright.attention import IntervalMask
from fusewright.harness.accuracy import Expected, exactly
from fusewright.harness.cases import Contender, Trial
from fusewright.harness.families.attention import judging

Direction = Literal["forward", "backward", "both"]
NAMES = {"forward": ("out",), "backward": ("dq", "dk", "dv"), "both": ("out", "dq", "dk", "dv")}


@dataclass(frozen=True)
class Problem:
    """One copy of the inputs is enough: at these sizes it is several times the L2 cache."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor
    mask: IntervalMask | None
    causal: bool
    direction: Direction

    def leaves(self) -> list[torch.Tensor]:
        """New ones for each call, so that autograd ties none to the stream of an earlier call."""
        return [tensor.detach().requires_grad_() for tensor in (self.q, self.k, self.v)]

    def train(self, attend: Callable[..., torch.Tensor]) -> Sequence[torch.Tensor]:
        leaves = self.leaves()
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, self.d_out)

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        """The last KV head of the last sequence, or its query heads."""
        return tensor[-1:, :, -(tensor.shape[2] // self.k.shape[2]) :]

    def _expect(self) -> dict[str, Expected]:
        q, k, v, d_out = (self._sample(tensor).float() for tensor in (self.q, self.k, self.v, self.d_out))
        sample = replace(self, q=q, k=k, v=v, d_out=d_out)
        results = sample.train(lambda q, k, v: attention.attention(q, k, v, self.mask, causal=self.causal))
        exact = dict(zip(NAMES["both"], results, strict=True))
        found = {name: judging.expected(name, exact[name], self.q.dtype) for name in NAMES[self.direction]}
        return {**found, "all finite": exactly(torch.tensor(True, device=q.device))}

    def contender(self, run: Callable[[], Sequence[torch.Tensor]]) -> Contender:
        """`run` gives the direction's results, each [batch, tokens, heads, dim]."""

        def call() -> dict[str, torch.Tensor]:
            with judging.default_algorithms():
                results = run()
            samples = dict(zip(NAMES[self.direction], map(self._sample, results), strict=True))
            return {**samples, "all finite": torch.stack([result.isfinite().all() for result in results]).all()}

        return Contender([run], Trial(call, self._expect))
