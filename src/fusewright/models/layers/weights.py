"""Modules that stand in for those of transformers, beside `fusewright.moe`'s. Their children have MLX's names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusewright import moe
from fusewright.moe import dense
from fusewright.moe.gemm.reference import activate, slots_of
from fusewright.runtime import checks


def _is_eager_on_cpu(x: Tensor) -> bool:
    """Then reading the expert ids costs nothing."""
    return x.is_cpu and not torch.compiler.is_compiling()


class DenseTable(nn.Module):
    """`moe.IndexedLinear` for a weight [E, N, K] that is not packed, and any bias [E, N]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def _products(self, x: Tensor, expert_ids: Tensor) -> Tensor:
        experts = len(self.weight)
        if len(x) <= experts or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            # Copying each row's matrix needs no synchronisation.
            pieces = zip(x.split(experts), expert_ids.split(experts), strict=True)
            return torch.cat([(self.weight[ids] @ rows[..., None])[..., 0] for rows, ids in pieces])
        order = expert_ids.argsort(stable=True)
        runs = x[order].split(expert_ids.bincount(minlength=experts).tolist())
        return torch.cat(list(map(functional.linear, runs, self.weight)))[order.argsort()]

    def forward(self, x: Tensor, expert_ids: Tensor) -> Tensor:
        if _is_eager_on_cpu(x):
            return dense.indexed_linear(x, self.weight, expert_ids, self.bias)
        products = self._products(x, expert_ids)
        return products if self.bias is None else products + self.bias[expert_ids]


def table(weight: moe.PackedWeight | Tensor) -> nn.Module:
    return DenseTable(weight) if isinstance(weight, Tensor) else moe.IndexedLinear(weight)


class UnfusedExperts(nn.Module):
    """`moe.Experts` for a layer with a table that is not packed."""

    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.activation = gate, up, down, activation

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, expert_map: Tensor | None = None) -> Tensor:
        tables: Any = self.gate_proj, self.up_proj, self.down_proj
        if expert_map is not None:
            expert_ids = slots_of(expert_ids, expert_map, len(expert_map))
        if _is_eager_on_cpu(x) and all(type(each) is DenseTable and not each._forward_pre_hooks for each in tables):
            gate, up, down = (each.weight for each in tables)
            return dense.experts(
                x, gate, up, down, expert_ids, weights, self.activation, [each.bias for each in tables]
            )
        if expert_map is not None:  # a route to another rank's expert takes the first here, with no weight
            expert_ids, weights = expert_ids.clamp(min=0), torch.where(expert_ids >= 0, weights, 0)
        rows, ids = x.repeat_interleave(expert_ids.shape[1], 0), expert_ids.flatten()
        inner = activate(self.gate_proj(rows, ids), self.up_proj(rows, ids), self.activation)
        return (self.down_proj(inner, ids).unflatten(0, expert_ids.shape) * weights[..., None]).sum(1).to(x.dtype)


class ScaledEmbedding(moe.Embedding):
    """A packed embedding whose rows are multiplied by `scale`, which is first rounded to their dtype."""

    def __init__(self, weight: moe.PackedWeight, dtype: torch.dtype, scale: float) -> None:
        super().__init__(weight, dtype)
        self.scales_by_dtype = {
            each: torch.tensor(scale, dtype=each, device="cpu").item() for each in checks.FLOAT_DTYPES
        }

    @property
    def embed_scale(self) -> float:
        """Under transformers' name, since PEFT scales an adapter's rows by it too."""
        return self.scales_by_dtype[self.dtype]

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) * self.embed_scale


class TiedHead(nn.Linear):
    """An output layer that multiplies by a packed embedding."""

    embedding: moe.Embedding
    bias: Any = None
    _is_hf_initialized = True  # as in `moe.Linear`

    def __init__(self, embedding: moe.Embedding) -> None:
        nn.Module.__init__(self)
        vars(self)["embedding"] = embedding  # as a child, it would be in the state dict twice
        self.out_features, self.in_features = embedding.shape

    @property
    def packed(self) -> moe.PackedWeight:
        return self.embedding.packed

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self.embedding.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.embedding.as_linear(x)


class SplitLatent(nn.Module):
    """DeepSeek-V3's `kv_b_proj` from MLX's two tables, which are kept as they came so that saving loses nothing.

    The keys' table is transposed and grouped along the other axis, so the forward uses a dense copy, `weight`.

    Args:
        keys: [heads, latent, key width].
        values: [heads, value width, latent].
    """

    weight: Tensor

    def __init__(self, keys: moe.PackedWeight | Tensor, values: moe.PackedWeight | Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.embed_q, self.unembed_out = table(keys).requires_grad_(False), table(values).requires_grad_(False)
        self.register_buffer("weight", self._joined(dtype), persistent=False)
        self.out_features, self.in_features = self.weight.shape
        self.register_load_state_dict_post_hook(SplitLatent._refresh)

    def _joined(self, dtype: torch.dtype) -> Tensor:
        keys, values = dense_weight(self.embed_q, dtype), dense_weight(self.unembed_out, dtype)
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    def _refresh(self, incompatible_keys: object) -> None:
        self.weight.copy_(self._joined(self.weight.dtype))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


def dense_weight(module: Any, dtype: torch.dtype) -> Tensor:
    """The weight of a linear layer, an embedding or a table, packed or not. It may share the module's memory."""
    return module.packed.dequantize(dtype) if hasattr(module, "packed") else module.weight.detach().to(dtype)
