"""PEFT's LoRA layer, for a packed base layer. Importing this needs PEFT."""

from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from fusewright import moe
from fusewright.models.adapters.parts import LowRank
from fusewright.models.adapters.product import adapted_linear

MERGED_BITS = 8  # an adapter changes a weight by much less than a step of 4 bits, so rounding to those would undo it


def _packed(dense: Tensor, group_size: int, dtype: torch.dtype) -> moe.PackedWeight:
    """With seeded dither. The old values lie on the new grid, so plain rounding would take small changes back."""
    groups = dense.unflatten(1, (-1, group_size))
    step = (groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True)) / (2**MERGED_BITS - 1)
    noise = torch.empty_like(groups).uniform_(-0.5, 0.5, generator=torch.Generator(dense.device).manual_seed(0))
    return moe.PackedWeight.quantize(noise.mul_(step).add_(groups).flatten(1).to(dtype), MERGED_BITS, group_size)


def _is_bare(module: nn.Module, *kinds: type) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return type(module) in kinds and not any(hooks) and "forward" not in vars(module)


class _PassesForLinear(nn.Linear):
    """In a model with experts, PEFT gives a further adapter only to those MLPs whose layers are still `nn.Linear`."""

    _is_hf_initialized = True  # as in `moe.Linear`
    extra_repr = nn.Module.extra_repr

    def __init__(self) -> None:
        nn.Module.__init__(self)


class Linear(lora.Linear, _PassesForLinear):
    """One active adapter of plain LoRA takes `adapted_linear`. Anything else, such as DoRA, takes PEFT's forward."""

    base_layer: Any
    lora_A: nn.ModuleDict
    lora_variant: dict[str, Any]
    scaling: dict[str, float]
    active_adapters: list[str]
    merged_adapters: list[str]
    merged: bool

    def settings(self) -> tuple[Any, ...]:
        """Those that PEFT changes in place."""
        return *self.scaling.items(), *self.active_adapters, None, *self.merged_adapters

    @property
    def is_idle(self) -> bool:
        """Whether the forward only calls the base layer. That of a disabled layer first unmerges it."""
        if self.disable_adapters:
            return not self.merged
        return self.merged or not any(name in self.lora_A for name in self.active_adapters)

    def low_rank(self) -> LowRank | None:
        """What the forward adds to the base layer's, if that is one plain term."""
        modules: Any = self._modules  # a module's attribute look-up is slow
        names = [name for name in self.active_adapters if name in modules["lora_A"]]
        if len(names) != 1 or self.disable_adapters or self.merged or (name := names[0]) in self.lora_variant:
            return None
        a, b = modules["lora_A"][name], modules["lora_B"][name]
        if _is_bare(modules["base_layer"], moe.Linear) and _is_bare(a, nn.Linear) and _is_bare(b, nn.Linear):
            if b.bias is None:
                return LowRank(a.weight, b.weight, self.scaling[name], modules["lora_dropout"][name])
        return None

    def forward(self, x: Tensor, *args: Any, **options: Any) -> Tensor:  # type: ignore[override]
        if args or options or (parts := self.low_rank()) is None:
            return super().forward(x, *args, **options)
        (a, b, scale, dropout), base = parts, self.base_layer
        dropped = dropout(x)
        return adapted_linear(x, base.packed, base.bias, a, b, scale, None if dropped is x else dropped)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """PEFT merges into a dense copy, which is then packed. The old layer is kept for `unmerge`."""
        if not (names := [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]):
            return
        old = self.base_layer
        dense: Any = nn.Linear(self.in_features, self.out_features, device="meta")
        dense.weight = nn.Parameter(old.packed.dequantize())
        dense.bias = None if old.bias is None else nn.Parameter(old.bias.to(torch.float32, copy=True))
        self.base_layer, merged = dense, list(self.merged_adapters)
        try:
            super().merge(safe_merge, names)
            packed = _packed(dense.weight, old.packed.group_size, old.dtype)
        except BaseException:
            self.base_layer, self.merged_adapters = old, merged
            raise
        self.base_layer = moe.Linear(packed, None if old.bias is None else dense.bias.to(old.bias.dtype), old.dtype)
        self.base_layer.train(old.training)
        self.__dict__.setdefault("_unmerged", old)  # as a child, it would be in the state dict

    def unmerge(self) -> None:
        """Gives back exactly the weights from before the first merge."""
        if not self.merged:
            return super().unmerge()
        merged = self.base_layer
        self.base_layer = self.__dict__.pop("_unmerged").to(merged.codes.device, merged.dtype)
        self.merged_adapters.clear()
