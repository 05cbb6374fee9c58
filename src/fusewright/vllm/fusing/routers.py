"""The product of a router whose matrix is dense. Up to a few tokens it is ours, and beyond that vLLM's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.mla.absorb.api import absorb
from fusewright.runtime import checks
from fusewright.vllm import grouped, warming

MAX_TOKENS = 16


class Fused(nn.Module):
    weight: Tensor

    def forward(self, x: Tensor) -> Any:
        if len(x) > MAX_TOKENS:
            return super().forward(x)
        logits = x.new_empty(len(x), 1, len(self.weight), dtype=torch.float32)
        return absorb(x[:, None], self.weight.data[None], logits)[:, 0], None


def fuse(runner: Any, dtype: torch.dtype) -> bool:
    """Only a router that the runner calls, since `torch.compile` sees any other and would fix the number of tokens."""
    gate = runner.gate
    is_plain = gate is not None and not hasattr(gate, "parts") and gate.bias is None
    if not (is_plain and gate.weight.dtype == dtype and dtype in checks.HALF_DTYPES):
        return False
    gate.__class__ = grouped.extended(Fused, gate.__class__)
    return True


def work(runners: Sequence[Any], like: Tensor) -> warming.Work:
    def step(gate: Any, count: int) -> None:
        gate(like.new_empty(count, gate.weight.shape[1]))

    return [(functools.partial(step, runner.gate), range(1, MAX_TOKENS + 1)) for runner in runners[:1]]
