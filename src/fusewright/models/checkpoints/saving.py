"""The class of a model that `load` or `build` made: saving it, and what it says about its packed weights."""

import copy
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusewright import moe
from fusewright.models import layers, sharding
from fusewright.models.adapters import wrapping
from fusewright.models.adapters.parts import FROZEN_EXPERTS
from fusewright.models.checkpoints import staging, tokenizer, writing
from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.shards import CONFIG, GENERATION
from fusewright.models.checkpoints.skeleton import Skeleton
from fusewright.models.checkpoints.sources import PREFIXES, Packing
from fusewright.moe.modules import lazy_state
from fusewright.runtime import checks

# Other arguments of transformers' `save_pretrained` make no difference here; these would.
FIXED_OPTIONS = dict(state_dict=None, variant=None, push_to_hub=False, distributed_checkpoint=False)


def _names(model: Any) -> list[str]:
    """Those of the model's weights. Raises for any that its config does not account for, rather than drop it."""
    skeleton = Skeleton(model.config, model.dtype)
    names: list[str] = []
    for slot in skeleton.slots:
        is_split = isinstance(model.get_submodule(slot.name.rpartition(".")[0]), layers.SplitLatent)
        names += skeleton.architecture.latent_tables(slot.name, model.config) if is_split else [slot.name]
    if extra := sorted(dict(model.named_parameters()).keys() - set(names)):
        raise ValueError(f"{extra[0]} has no place in MLX's layout of {model.config.model_type}; save adapters apart")
    return names


def _weights(model: Any, names: list[str]) -> Iterator[tuple[str, Tensor | Packed]]:
    for name in names:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf == "weight" and hasattr(module, "packed"):
            packed = module.packed
            words, scales, biases = packed.to_mlx()
            packing = Packing(packed.bits, packed.group_size, packed.mode)
            yield name, Packed(words.view(torch.int32), scales, biases, packing)
        else:
            yield name, getattr(module, leaf)


class SavedAsMlx:
    """Goes ahead of transformers' class for a model."""

    tokenizer_files: tokenizer.Files = {}  # their contents: the folder may be gone, or another model's, by the save
    # PEFT renames an adapter's weights by this. It would drop those that were trained inside a multimodal model.
    _checkpoint_conversion_mapping = {f"^{re.escape(old)}": new for old, new in PREFIXES}

    @property
    def dtype(self: Any) -> torch.dtype:
        """That of the activations. transformers would take the first parameter's, which may be an adapter's."""
        embedding = self.get_input_embeddings()
        return embedding.dtype if isinstance(embedding, moe.Embedding) else embedding.weight.dtype

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """As transformers counts them, with the packed weights and their biases."""
        count = super().num_parameters(only_trainable, exclude_embeddings)  # type: ignore[misc]
        for module in () if only_trainable else self.modules():
            if "codes" in module._buffers and not (exclude_embeddings and isinstance(module, nn.Embedding)):
                bias = module._buffers.get("bias")
                count += math.prod(module.shape) + (0 if bias is None else bias.numel())
        return count

    def state_dict(self: Any, *args: Any, **options: Any) -> Any:
        """PEFT picks an adapter out of the whole state dict, for which a copy of every packed weight would be made."""
        has_adapters = bool(getattr(self, "peft_config", None))
        with lazy_state(self.model.layers.modules() if has_adapters else ()):
            return super().state_dict(*args, **options)  # type: ignore[misc]

    def _load_from_state_dict(self: Any, state_dict: Any, *args: Any) -> None:
        """PEFT would drop, without a word, the part of an older adapter that has a layer for each expert."""
        if key := next((key for key in state_dict if ".experts." in key and ".lora_" in key), None):
            raise ValueError(f"the adapter has {key}; {FROZEN_EXPERTS}")
        if key := next((key for key in state_dict if "language_model." in key and ".lora_" in key), None):
            raise ValueError(f"the adapter has {key}, of a multimodal model; load it with `PeftModel.from_pretrained`")
        super()._load_from_state_dict(state_dict, *args)  # type: ignore[misc]

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, *,
        max_shard_size: int | str = writing.SHARD_BYTES, **options: object,
    ) -> None:  # fmt: skip
        """Writes a checkpoint that mlx-lm and `fusewright.models.load` open, with the tokenizer that came with it.

        It replaces a checkpoint in MLX's layout that is there, and keeps all other files. An interruption leaves
        either the old checkpoint or the new one. After `load_adapter` or `add_adapter` it writes only the adapter.
        """
        from huggingface_hub.serialization._base import parse_size_to_int

        if self._hf_peft_config_loaded:
            return super().save_pretrained(save_directory, is_main_process, **options)  # type: ignore[misc]
        for option, accepted in FIXED_OPTIONS.items():
            if options.get(option, accepted) is not accepted:
                raise ValueError(f"{option} is given; accepted for a model on packed weights: {accepted}")
        shard_bytes = parse_size_to_int(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
        checks.integer("max_shard_size", shard_bytes, 1)
        if sharding.ranks_of(self) is not None:
            raise ValueError("this model has only its rank's experts; accepted: one that was loaded without a mesh")
        if not is_main_process:
            return
        folder, names, config = Path(save_directory).expanduser(), _names(self), copy.deepcopy(self.config)
        config.dtype, config.architectures = self.dtype, [type(self).__name__]
        weights, settings = _weights(self, names), {CONFIG: self.config, GENERATION: self.generation_config}
        with staging.staged(folder) as staged:
            writing.write(staged, config, self.generation_config, self.tokenizer_files, weights, settings, shard_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[attr-defined]


@functools.cache
def saved_as_mlx(stock: type) -> type:
    """A subclass under the same name: transformers looks up what a model supports by its name and its module."""
    wrapping.watch()
    return type(stock.__name__, (SavedAsMlx, stock), {"__module__": stock.__module__})


def _blank(stock: type) -> Any:
    return object.__new__(saved_as_mlx(stock))
