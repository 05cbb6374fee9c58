"""The second half of a block: an MLP, experts, or both."""

from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusewright import moe
from fusewright.mla.absorb.api import absorb
from fusewright.models import structure
from fusewright.models.adapters.parts import split
from fusewright.models.layers import linear, shared_expert
from fusewright.models.layers.batch import Batch, Room, Rows, Unsupported
from fusewright.models.layers.norm import Norm, Residual
from fusewright.models.layers.sparse import DenseRouter, SparseBlock

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}  # theirs, and ours
MAX_FUSED_ROUTER_TOKENS = 16
MAX_FUSED_LOGITS = 4096  # with more, a GEMM of its own is faster

Update = tuple[Tensor, Tensor | None]  # the output is the sum of the two


class FeedForward(Protocol):
    """
    Attributes:
        can_capture: whether a call never waits for the GPU.
    """

    can_capture: bool

    def bypassed(self) -> list[nn.Module]: ...

    def allocate(self, room: Room) -> None: ...

    def __call__(self, hidden: Residual, norm: Norm, batch: Batch) -> Update:
        """Its input is `hidden.normed(norm)`."""


def _is_ours(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("fusewright.")


def _called(module: nn.Module, x: Tensor) -> Tensor:
    out = module(x[None])
    return (out[0] if isinstance(out, tuple) else out)[0]


class MLP:
    """A packed gated MLP runs as a table of one expert, which shares its memory. Any other module is called.

    With LoRA adapters, gate and up are joined as attention's projections are.

    Args:
        activation: transformers' name for it.
    """

    can_capture = True

    def __init__(self, module: nn.Module, activation: str = "silu") -> None:
        self.module, self._activation = module, activation
        self._tables: dict[str, Any] = {}
        self._adapted: tuple[linear.Projections, linear.Projections] | None = None

    def bypassed(self) -> list[nn.Module]:
        return []

    def allocate(self, room: Room) -> None:
        from transformers.activations import ACT2FN

        name, children = self._activation, self.module._modules
        layers = {part: children.get(f"{part}_proj") for part in ("gate", "up", "down")}
        parts = {part: split(layer)[0] for part, layer in layers.items()}
        if not room.has_kernels or name not in ACTIVATIONS or any(type(p) is not moe.Linear for p in parts.values()):
            return
        has_activation = type(children.get("act_fn")) is room.once(("activation", name), lambda: type(ACT2FN[name]))
        if not (has_activation and len(children) == 4 and (structure.stock_name(self.module) or "").endswith("MLP")):
            return
        if any(split(layer)[1] for layer in layers.values()):
            self._adapted = linear.joined(room, layers["gate"], layers["up"]), linear.joined(room, layers["down"])
            return
        self._tables.update(activation=ACTIVATIONS[name], keep_fp16=True)
        for part, layer in parts.items():
            self._tables[part] = moe.PackedWeight(layer.codes, layer.factors, (1, *layer.shape))
            self._tables[f"{part}_bias"] = None if layer.bias is None else layer.bias[None]

    def output(self, x: Tensor, batch: Batch) -> Tensor:
        if self._adapted is not None:
            gate, up = self._adapted[0](x)
            return self._adapted[1](self.module.act_fn(gate) * up)[0]  # type: ignore[operator]
        if not self._tables:
            return _called(self.module, x)

        def only_expert() -> dict[str, Any]:
            weights = x.new_ones(len(x), 1, dtype=torch.float32)
            return dict(expert_ids=torch.zeros_like(weights, dtype=torch.int32), weights=weights)

        return moe.experts(x, **batch.once("only expert", only_expert), **self._tables)

    def __call__(self, hidden: Residual, norm: Norm, batch: Batch) -> Update:
        return self.output(hidden.normed(norm), batch), None


class MoE:
    """Runs a `SparseBlock` by its parts. Any other block is called, and may wait for the GPU.

    Args:
        activation: of the shared expert.

    Attributes:
        all_experts: the routed experts and a gated shared one, if one call can run them all.
    """

    all_experts: moe.Experts | None = None

    def __init__(self, module: Any, activation: str = "silu") -> None:
        self.module, self._shared = module, None
        self.can_capture = isinstance(module, SparseBlock)
        self._has_parts = self.can_capture and _is_ours(module)
        if self._has_parts:
            shared = module.shared_expert if module.shared_experts is None else module.shared_experts
            self._shared = None if shared is None else MLP(shared, activation)

    def bypassed(self) -> list[nn.Module]:
        return []

    def allocate(self, room: Room) -> None:
        if self._shared is not None:
            self._shared.allocate(room)
        self._has_kernels, self._dtype = room.has_kernels, room.dtype
        if self._shared is not None and self._shared._tables and (both := shared_expert.all_experts(self.module)):
            gates = self._router, self._dense(self.module.shared_expert_gate)
            weights = [gate[0] for gate in gates if gate is not None and gate[1] is None and gate[2] == room.dtype]
            if len(weights) == 2 and self._shared._tables["activation"] == both.activation:
                padding = weights[1].new_zeros(-(len(weights[0]) + 1) % 8, weights[1].shape[1])  # for cuBLAS
                self.all_experts, self._all_gates = both, torch.cat((*weights, padding))
                del self._router

    @cached_property
    def _router(self) -> tuple[Tensor, Tensor | None, torch.dtype] | None:
        return self._dense(self.module.gate)

    def _dense(self, gate: Any) -> tuple[Tensor, Tensor | None, torch.dtype] | None:
        """A router's dense weight, its bias and its logits' dtype, if it computes no more than that."""
        if type(gate) is moe.Linear:
            rows = torch.arange(gate.out_features, device=gate.codes.device)
            return moe.embedding(rows, gate.packed, self._dtype), gate.bias, self._dtype
        if type(gate) in (DenseRouter, nn.Linear) and type(gate.weight) is nn.Parameter:
            return gate.weight, getattr(gate, "bias", None), torch.float32 if type(gate) is DenseRouter else self._dtype
        return None

    def _logits(self, hidden: Residual, norm: Norm, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The normalised states, and the router's logits where there is a quicker way to them than its forward."""
        if not (self._has_kernels and isinstance(batch, Rows)):
            return hidden.normed(norm), None
        if (tokens := batch.tokens.shape[0]) <= MAX_FUSED_ROUTER_TOKENS and self._router is not None:
            return hidden.projected(norm, *self._router)
        x, gate = hidden.normed(norm), self.module.gate
        if type(gate) is not DenseRouter or gate.weight.dtype != x.dtype:
            return x, None
        logits = x.new_empty(tokens, 1, len(gate.weight), dtype=torch.float32)
        return x, absorb(x[:, None], gate.weight[None], logits)[:, 0]  # PyTorch's GEMM would not overlap through PDL

    def _through_all(self, experts: Any, hidden: Residual, norm: Norm, batch: Batch) -> Tensor:
        count, logits = experts.down_proj.shape[0], None
        if (tokens := batch.tokens.shape[0]) <= MAX_FUSED_ROUTER_TOKENS and tokens * count <= MAX_FUSED_LOGITS:
            x, logits = hidden.projected(norm, self._all_gates[:count], None, self._dtype)
        else:
            x = hidden.normed(norm)
        logits = functional.linear(x, self._all_gates)[:, :count] if logits is None else logits
        return experts(x, *moe.route(logits, **self.module.routing, shared_expert=True))

    def __call__(self, hidden: Residual, norm: Norm, batch: Batch) -> Update:
        if self.all_experts is not None:
            return self._through_all(self.all_experts, hidden, norm, batch), None
        if not self._has_parts:
            return _called(self.module, hidden.normed(norm)), None
        shared = None if self._shared is None else partial(self._shared.output, batch=batch)
        return self.module.parts(*self._logits(hidden, norm, batch), shared)[:2]


def feed_forward(module: nn.Module, activation: str = "silu") -> MLP | MoE:
    has_experts = isinstance(module, SparseBlock) or "experts" in module._modules
    return (MoE if has_experts else MLP)(module, activation)


class MLPAndExperts:
    """An MLP beside experts, each with a norm after it. The router and the experts have their own input norms.

    Args:
        router: has a `norm` without a weight, then `scale` [hidden] times `scalar_root_size`, `proj`, and
            `per_expert_scale` [experts], which multiplies the renormalised softmax.
        experts: called with x, expert ids and weights.
    """

    def __init__(
        self, *, mlp: MLP, mlp_out_norm: Norm, router: Any, top_k: int, experts_norm: Norm, experts: nn.Module,
        experts_out_norm: Norm,
    ) -> None:  # fmt: skip
        if not hasattr(router, "per_expert_scale"):
            raise Unsupported(f"its router is a {type(router).__name__}")
        self._mlp, self._router, self._top_k, self._experts = mlp, router, top_k, experts
        self._norms = mlp_out_norm, Norm(router.norm), experts_norm, experts_out_norm
        self.can_capture = _is_ours(experts)

    def bypassed(self) -> list[nn.Module]:
        return [self._router, *(norm.module for norm in self._norms)]

    def allocate(self, room: Room) -> None:
        self._mlp.allocate(room)
        self._norms[1].weight = self._router.scale.float() * self._router.scalar_root_size

    def __call__(self, hidden: Residual, norm: Norm, batch: Batch) -> Update:
        mlp_out_norm, router_norm, experts_norm, experts_out_norm = self._norms
        x, residual = hidden.normed(norm), hidden.total
        ids, weights = moe.route(self._router.proj(router_norm(residual)), self._top_k)
        weights = weights * self._router.per_expert_scale.index_select(0, ids.view(-1)).view(ids.shape)
        routed = self._experts(experts_norm(residual), ids if self.can_capture else ids.long(), weights)
        return mlp_out_norm(self._mlp.output(x, batch)), experts_out_norm(routed)
