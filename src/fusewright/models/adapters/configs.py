"""Fitting a config of PEFT's to a model from `load`. Importing this needs PEFT."""

import warnings
from typing import Any

from peft import PeftType
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from torch import nn

from fusewright import moe
from fusewright.models.adapters import lora
from fusewright.models.adapters.parts import FROZEN_EXPERTS
from fusewright.models.layers import DenseTable, SparseBlock

TABLES = moe.IndexedLinear, DenseTable


def _layers(model: nn.Module) -> dict[str, Any]:
    """By name. One that already has an adapter stands there as it was before."""
    found = dict(model.named_modules())
    insides = tuple(f"{name}." for name, module in found.items() if isinstance(module, BaseTunerLayer))
    return {
        name: module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
        for name, module in found.items()
        if not name.startswith(insides)
    }


def _leave_out_experts(config: Any, layers: dict[str, Any]) -> None:
    """PEFT would turn names such as "up_proj" into those of transformers' tables, and drop the dense MLPs with them."""
    if isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        routers = {f"{name}.gate" for name, module in layers.items() if isinstance(module, SparseBlock)}
        routers |= {name for name in layers if ".router." in name}  # a model's own, as in Gemma 4
        linear = {name for name, module in layers.items() if isinstance(module, nn.Linear)}
        config.target_modules = {name for name in linear - routers if not name.endswith("lm_head")}
        return
    named = {name for name in layers if config.target_modules and check_target_module_exists(config, name)}
    if tables := {name for name in named if isinstance(layers[name], TABLES)}:
        if named == tables:
            raise ValueError(f"target_modules names only {min(tables)} and its like; {FROZEN_EXPERTS}")
        warnings.warn("The routed experts stay frozen: the adapter is put on the other layers.", stacklevel=1)
        config.target_modules = named - tables
        config.layers_to_transform = config.layers_pattern = None  # the names already say which layers


def check_merge(tuner: Any) -> None:
    """Comes first: PEFT unloads each layer as it merges it, so a failure halfway would lose most of the adapter."""
    type(tuner)._check_merge_allowed(tuner)
    for name, layer in tuner.model.named_modules():
        if isinstance(layer, BaseTunerLayer) and not isinstance(layer, lora.Linear):
            is_active = not set(layer.active_adapters).isdisjoint(layer._all_available_adapter_names())
            if is_active and hasattr(type(layer.get_base_layer()), "packed"):
                raise TypeError(
                    f"the adapter on {name} cannot be merged, since its packed weight cannot be changed in place;"
                    " accepted: keeping the adapter apart, or a layer loaded with 16 bits, through `widths`"
                )


def _drop_base_layer(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name in [name for name in state if name.startswith(f"{prefix}base_layer.")]:
        del state[name]


def hide_packed_embeddings(model: nn.Module) -> None:
    """PEFT saves an adapted embedding or head with the adapter. A packed one would then replace another model's."""
    for name, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer) and name.endswith(("embed_tokens", "lm_head")):
            if hasattr(type(layer.get_base_layer()), "packed"):
                layer.register_state_dict_post_hook(_drop_base_layer)


def prepare(config: Any, model: nn.Module) -> None:
    """Changes `config` in place, as PEFT itself does."""
    layers = _layers(model)
    has_biases = any(type(module) is moe.Linear and module.bias is not None for module in layers.values())
    if has_biases and getattr(config, "bias", "none") != "none":
        raise ValueError(f"bias is {config.bias!r}; accepted: 'none', since a packed layer's bias is frozen")
    if any(isinstance(module, TABLES) for module in layers.values()):
        if parameters := getattr(config, "target_parameters", None):
            raise ValueError(f"target_parameters is {sorted(parameters)}; {FROZEN_EXPERTS}")
        if hasattr(config, "target_modules"):
            _leave_out_experts(config, layers)
    if config.peft_type == PeftType.LORA:
        config.fan_in_fan_out = False  # as PEFT sets it for an `nn.Linear`
        config._register_custom_module({moe.Linear: lora.Linear} | (config._custom_modules or {}))
