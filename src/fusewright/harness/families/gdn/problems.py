"""What the gated delta net's cases share: drawing gates and boundaries, taking gradients, and judging by head."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.gdn.chunk.reference import l2norm
from fusewright.harness import accuracy
from fusewright.harness.inputs import BulkInputs, Inputs

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
Source = Inputs | BulkInputs
Tensors = dict[str, Tensor]


def is_hollow(inputs: Source) -> bool:
    return isinstance(inputs, BulkInputs) and inputs.hollow


def activations(inputs: Source, *shape: int, dtype: torch.dtype) -> Tensor:
    return (inputs.with_outliers if isinstance(inputs, Inputs) else inputs.normal)(*shape, dtype=dtype)


def unit_vectors(inputs: Source, *shape: int, dtype: torch.dtype) -> Tensor:
    values = activations(inputs, *shape, dtype=dtype)
    return values if is_hollow(inputs) else l2norm(values.float()).to(dtype)


def gate_weights(inputs: Source, heads: int) -> tuple[Tensor, Tensor]:
    """a_log and dt_bias, as flash-linear-attention starts them: rates of 0 to 16, and steps of 0.001 to 0.1."""
    rates, steps = torch.special.ndtr(inputs.normal(2, heads, dtype=FP64))
    return (16 * rates).log().float(), (1e-3 * 100**steps).expm1().log().float()


def boundaries(inputs: Source, lengths: Sequence[int] | None, start: int = 0) -> Tensor | None:
    if lengths is None:
        return None
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=torch.int32, device=inputs.device)


def widened(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Copies, with the floating-point ones in fp64."""
    return {
        name: t if t is None else t.to(FP64 if t.is_floating_point() else t.dtype, copy=True)
        for name, t in tensors.items()
    }


def tensor_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Over the whole tensor, for a sum whose single elements may cancel."""
    return accuracy.relative_error(actual.flatten(), expected.flatten())


def head_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Of each head in each row of the batch, for [B, T, heads, ...]."""
    return accuracy.relative_error(*(t[..., None].transpose(1, 2).flatten(2) for t in (actual, expected)))


def state_error(actual: Tensor, expected: Tensor) -> Tensor:
    return accuracy.relative_error(actual.flatten(-2), expected.flatten(-2))


@dataclass(frozen=True)
class Differentiable:
    """Inputs by name, and the gradients that come in for some results. With none, there is no backward pass."""

    tensors: Tensors
    incoming: Tensors

    def run(self, function: Callable[..., Tensors]) -> Tensors:
        """The results, and each input's gradient under "d_" and its name."""
        if not self.incoming:
            return function(**self.tensors)
        leaves = {name: t.detach().requires_grad_() for name, t in self.tensors.items()}
        results = function(**leaves)
        found = torch.autograd.grad(
            [results[name] for name in self.incoming], [*leaves.values()], [*self.incoming.values()]
        )
        gradients = {f"d_{name}": t for name, t in zip(leaves, found, strict=True)}
        return {name: t.detach() for name, t in results.items()} | gradients

    def in_fp64(self) -> "Differentiable":
        return Differentiable(widened(self.tensors), widened(self.incoming))

    def copy(self) -> "Differentiable":
        return Differentiable(
            *({name: t.clone() for name, t in each.items()} for each in (self.tensors, self.incoming))
        )
