"""Noticing that PEFT is given a packed model, without importing PEFT.

PEFT takes a packed layer for an `nn.Linear`. Its own LoRA layer would be right but slow, and could not merge. Only a
config can name another, and that is not saved with an adapter, so each config gets it just before it is used.
"""

import functools
from typing import Any

from torch import nn

from fusewright.models.adapters import norms
from fusewright.models.layers import SparseBlock


def _has_packed(module: nn.Module) -> bool:
    return any(hasattr(type(each), "packed") for each in module.modules())


def _inject(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **options: Any) -> Any:
    from fusewright.models.adapters import configs

    configs.prepare(tuner.peft_config[adapter_name], model)
    norms.fuse(model)
    tuner._check_merge_allowed = functools.partial(configs.check_merge, tuner)
    injected = type(tuner).inject_adapter(tuner, model, adapter_name, *args, **options)
    configs.hide_packed_embeddings(model)
    return injected


def _on_child(parent: Any, name: str, child: nn.Module | None) -> None:
    if name not in ("model", "original_module") or child is None or not type(parent).__module__.startswith("peft."):
        return
    if name == "original_module" and _has_packed(child):  # as for `modules_to_save`, which would train nothing
        raise ValueError(
            f"PEFT is to train the weights of a {type(child).__name__}, which are packed and frozen; accepted: layers"
            " that were loaded dense, as with widths={'embed_tokens': 16}, and 'lm_head': 16 if the head is not tied"
        )
    if name == "model" and hasattr(type(parent), "inject_adapter"):
        if _has_packed(child) or any(isinstance(each, SparseBlock) for each in child.modules()):
            parent.inject_adapter = functools.partial(_inject, parent)


@functools.cache
def watch() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_child)
