"""A model with no weights yet, the list of those that it needs, and putting them in place."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright import distributed, moe
from fusewright.distributed.ranks import Ranks
from fusewright.models import architectures, layers
from fusewright.models.architectures import Experts
from fusewright.models.checkpoints import validation
from fusewright.models.layers import shared_expert
from fusewright.models.layers.weights import ScaledEmbedding
from fusewright.runtime import checks

SELECTION_BIAS = "e_score_correction_bias"
Matrix = moe.PackedWeight | Tensor
Value = Matrix | tuple[Matrix, Matrix]


@dataclass(frozen=True)
class Slot:
    """One weight of a model.

    Attributes:
        name: as in the state dict, such as "model.layers.0.mlp.switch_mlp.up_proj.weight".
        shape, dtype: those of the dense weight.
        packable: whether a `PackedWeight` may fill it.
        experts: for a table of experts or its bias, those that this model holds.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    packable: bool = False
    experts: range | None = None


def _unchanged(logits: Tensor) -> Tensor:
    return logits


def _as_recorder(router: nn.Module) -> nn.Module:
    """transformers collects `router_logits` from modules of its routers' classes, so they pass through an empty one."""
    router._parameters.clear()
    router._buffers.clear()
    router.forward = _unchanged
    return router


def _tables(stock: Any, kind: Experts, config: Any) -> layers.UnfusedExperts:
    """In place of transformers' experts, whose `down_proj` is [E, hidden, inner] or its transpose."""
    if (activation := kind.activation) is None:
        checks.option(kind.activation_setting, named := getattr(config, kind.activation_setting), layers.ACTIVATIONS)
        activation = layers.ACTIVATIONS[named]
    down, hidden = stock.down_proj.detach(), config.hidden_size
    experts, inner = len(down), down.shape[1] * down.shape[2] // hidden

    def table(rows: int, columns: int) -> layers.DenseTable:
        bias = down.new_empty(experts, rows) if hasattr(stock, "down_proj_bias") else None
        return layers.DenseTable(down.new_empty(experts, rows, columns), bias)

    return layers.UnfusedExperts(table(inner, hidden), table(inner, hidden), table(hidden, inner), activation)


def _sparse_block(stock: Any, tables: nn.Module, kind: Experts, routing: dict[str, Any]) -> layers.SparseBlock:
    router = getattr(stock, kind.router)
    (experts, hidden), dtype = router.weight.shape, stock.experts.down_proj.dtype
    validation.check_routing(experts, **routing)
    selection_bias = torch.empty(experts, dtype=torch.float32)
    gate: nn.Module = nn.Linear(hidden, experts, bias=getattr(router, "bias", None) is not None, dtype=dtype)
    if kind.dense_router:
        bias = selection_bias if hasattr(router, SELECTION_BIAS) else None
        gate = layers.DenseRouter(torch.empty(experts, hidden, dtype=dtype), bias)
    block = layers.SparseBlock(stock, _as_recorder(router), gate, tables, routing)
    block.returns_routing = kind.returns_routing
    if hasattr(stock, SELECTION_BIAS):
        block.register_buffer(SELECTION_BIAS, selection_bias)
    return block


def _embedding_scale(module: nn.Module) -> float | None:
    """What transformers' subclasses of `nn.Embedding` multiply their rows by."""
    return getattr(module, "scalar_embed_scale", None)


def _is_packable(module: nn.Module) -> bool:
    """Any other subclass keeps its dense weight, since a packed module would not do what its forward does."""
    return type(module) in (nn.Linear, nn.Embedding, layers.DenseTable) or _embedding_scale(module) is not None


class Skeleton:
    """transformers' model for a config, on the meta device, with this package's MoE blocks.

    With `ranks`, its tables have only this rank's experts.
    """

    def __init__(self, config: Any, dtype: torch.dtype, ranks: Ranks | None = None) -> None:
        from transformers import AutoModelForCausalLM

        self.architecture, self.dtype, self.ranks = architectures.get(config.model_type), dtype, ranks
        checks.option("dtype", dtype, checks.FLOAT_DTYPES)
        self.experts = 0  # of a layer, whether or not this model holds them all
        self._expert_paths: list[str] = []  # of the modules that hold the three tables
        with torch.device("meta"):
            self.model: Any = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=False
            )
            self.config = self.model.config
            for name, module in list(self.model.named_modules()):
                if hasattr(module, "experts") and self.architecture.experts is not None:
                    self._replace_experts(name, module, self.architecture.experts)
        if ranks is not None and max(self.experts, 1) < ranks.size:
            accepted = "one or more for each, since only experts are divided"
            raise ValueError(f"the model has {self.experts} experts for {ranks.size} ranks; accepted: {accepted}")
        self.slots = [
            self._slot(name, tensor)
            for name, tensor in self.model.state_dict().items()
            if not (name == "lm_head.weight" and config.tie_word_embeddings)
        ]

    def _replace_experts(self, path: str, stock: Any, kind: Experts) -> None:
        self.experts, tables = len(stock.experts.down_proj), _tables(stock.experts, kind, self.config)
        if kind.routing is None:
            stock.experts = tables
        else:
            routing = dict(top_k=self.config.num_experts_per_tok, **kind.routing(self.config))
            self.model.set_submodule(path, _sparse_block(stock, tables, kind, routing))
        self._expert_paths.append(f"{path}.experts" if kind.routing is None else f"{path}.switch_mlp")

    def _slot(self, name: str, like: Tensor) -> Slot:
        path, _, leaf = name.rpartition(".")
        owner = self.model.get_submodule(path)
        packable = leaf == "weight" and _is_packable(owner)
        if not isinstance(owner, layers.DenseTable):
            return Slot(name, tuple(like.shape), like.dtype, packable)
        held = range(len(like))[slice(None) if self.ranks is None else distributed.share(len(like), self.ranks)]
        return Slot(name, (len(held), *like.shape[1:]), like.dtype, packable, held)

    def _place(self, slot: Slot, value: Value, device: torch.device) -> None:
        path, _, leaf = slot.name.rpartition(".")
        owner: Any = self.model.get_submodule(path)
        module: nn.Module
        if isinstance(value, tuple):
            module = layers.SplitLatent(value[0].to(device), value[1].to(device), self.dtype)
        elif tuple(value.shape) != slot.shape:
            raise ValueError(f"{slot.name} has shape {list(value.shape)}; accepted: {list(slot.shape)}")
        elif isinstance(value, Tensor):
            value = value.to(device, slot.dtype)
            setattr(owner, leaf, nn.Parameter(value) if leaf in owner._parameters else value)
            return
        elif not slot.packable:
            raise TypeError(f"{slot.name} is a PackedWeight; accepted: a torch.Tensor")
        elif (scale := _embedding_scale(owner)) is not None:
            module = ScaledEmbedding(value.to(device), self.dtype, scale)
        elif isinstance(owner, nn.Embedding):
            module = moe.Embedding(value.to(device), self.dtype)
        elif isinstance(owner, nn.Linear):
            module = moe.Linear(value.to(device), owner.bias, self.dtype)
        else:
            module = moe.IndexedLinear(value.to(device), owner.bias)
        self.model.set_submodule(path, module)

    def join_ranks(self) -> None:
        """Once the model is filled on every rank, makes each MoE block sum the ranks' experts."""
        for path in self._expert_paths:
            sharded = distributed.ShardedExperts(self.model.get_submodule(path), self.experts, self.ranks)
            self.model.set_submodule(path, sharded.eval())

    def _fuse_experts(self) -> None:
        for path in self._expert_paths:
            unfused = self.model.get_submodule(path)
            gate, up, down = tables = unfused.gate_proj, unfused.up_proj, unfused.down_proj
            if all(isinstance(table, moe.IndexedLinear) for table in tables):
                fused = moe.Experts(
                    gate.packed, up.packed, down.packed, activation=unfused.activation, gate_bias=gate.bias,
                    up_bias=up.bias, down_bias=down.bias, keep_fp16=True,
                )  # fmt: skip
                self.model.set_submodule(path, fused)

    def _store_shared_experts(self) -> None:
        for module in self.model.modules():
            if isinstance(module, layers.SparseBlock):
                shared_expert.store_behind_tables(module)

    def _make_constants(self, device: torch.device) -> None:
        """The buffers that are in no checkpoint."""
        trunk = self.model.model
        trunk.rotary_emb = type(trunk.rotary_emb)(self.config).to(device)
        for module in trunk.children():
            if (scale := _embedding_scale(module)) is not None:
                module.embed_scale = torch.tensor(scale, dtype=torch.float32, device=device)

    def _tie_head(self) -> None:
        embedding = self.model.get_input_embeddings()
        if isinstance(embedding, moe.Embedding):
            self.model.lm_head = layers.TiedHead(embedding)
            self.model._tied_weights_keys, self.model.all_tied_weights_keys = {}, {}
        else:
            self.model.lm_head.weight = embedding.weight

    def filled(self, fill: Callable[[Slot], Value], device: torch.device) -> Any:
        """The model, with `fill(slot)` in each slot. This uses the skeleton up."""
        for slot in sorted(self.slots, key=lambda slot: slot.packable):  # a packed layer is made with its bias
            self._place(slot, fill(slot), device)
        self._fuse_experts()
        if device.type == "cuda" and self.ranks is None:
            self._store_shared_experts()
        if self.config.tie_word_embeddings:
            self._tie_head()
        self._make_constants(device)
        return self.model.eval()
