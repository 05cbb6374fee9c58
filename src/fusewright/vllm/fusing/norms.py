"""The residual sum and RMSNorm between a model's blocks."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNorm

from fusewright.norm.add_rms.api import add_rms
from fusewright.vllm import warming


class Fused(RMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None or x.dim() != 2:
            return super().forward(x, residual)
        total, out = add_rms(residual, x, None, self.weight.data, self.variance_epsilon)
        return out, total


def fuse(module: Any) -> bool:
    """If the module is a plain RMSNorm. Returns whether it was."""
    if type(module) is not RMSNorm or not module.has_weight or module.variance_size_override is not None:
        return False
    module.__class__ = Fused
    return True


def work(modules: Sequence[Any], like: Tensor, sizes: Sequence[int]) -> warming.Work:
    def step(module: Any, count: int) -> None:
        module(*(like.new_empty(count, module.hidden_size) for _ in range(2)))

    return [(functools.partial(step, module), sizes) for module in modules[:1]]
