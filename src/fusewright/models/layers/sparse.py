"""The MoE block that `load` puts in place of transformers', and that the fused step runs too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusewright import moe
from fusewright.runtime import checks

Function = Callable[[Tensor], Tensor]


class DenseRouter(nn.Module):
    """A router whose weight [E, H] is never packed, with fp32 logits and perhaps a bias to choose by."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.register_buffer("e_score_correction_bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.dtype == self.weight.dtype in checks.HALF_DTYPES and not torch.is_grad_enabled():
            return torch.mm(x, self.weight.T, out_dtype=torch.float32)  # saves two casts, but has no backward
        return functional.linear(x.float(), self.weight.float())


class SparseBlock(nn.Module):
    """The router's GEMM, `moe.route`, the experts and any shared expert: [..., H] to [..., H].

    Attributes:
        gate: gives the logits.
        routing: the arguments of `moe.route`, but for the logits and the bias.
        switch_mlp: `moe.Experts` or `UnfusedExperts`, or a `distributed.ShardedExperts` around either.
        shared_experts: an MLP that every token takes, or None.
        shared_expert, shared_expert_gate: one that is scaled by a gate of its own, or None.
        returns_routing: whether the forward also returns the routing weights, as some decoder layers expect.
    """

    shared_experts: nn.Module | None
    shared_expert: nn.Module | None
    shared_expert_gate: nn.Module
    returns_routing = False

    def __init__(
        self, stock: nn.Module, recorder: nn.Module, gate: nn.Module, experts: nn.Module, routing: dict[str, Any]
    ) -> None:
        super().__init__()
        self.gate, self.switch_mlp, self.routing, self.recorder = gate, experts, routing, recorder
        for name in ("shared_experts", "shared_expert", "shared_expert_gate"):
            setattr(self, name, getattr(stock, name, None))

    def route(self, x: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[T, H] to expert ids and weights [T, k]."""
        name = "e_score_correction_bias"
        bias = getattr(self.gate if hasattr(self.gate, name) else self, name, None)
        return moe.route(self.recorder(self.gate(x) if logits is None else logits), bias=bias, **self.routing)

    def parts(
        self, x: Tensor, logits: Tensor | None = None, shared: Function | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """For x [T, H]: the outputs of the routed experts and of any shared one, and the routing weights.

        A caller with a quicker way to the router's `logits` or to the `shared` expert may give those.
        """
        expert_ids, weights = self.route(x, logits)
        routed, extra = self.switch_mlp(x, expert_ids, weights), None
        if self.shared_experts is not None:
            extra = (shared or self.shared_experts)(x)
        elif self.shared_expert is not None:
            extra = (shared or self.shared_expert)(x) * self.shared_expert_gate(x).sigmoid()
        return routed, extra, weights

    def forward(self, hidden_states: Tensor) -> Any:
        routed, extra, weights = self.parts(hidden_states.reshape(-1, hidden_states.shape[-1]))
        out = (routed if extra is None else routed + extra).view(hidden_states.shape)
        return (out, weights) if self.returns_routing else out
