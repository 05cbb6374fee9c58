"""A checkpoint as the loader reads it: its weights by name, and its experts by layer."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright.models.checkpoints import configs, folders, published, reading
from fusewright.models.checkpoints.shards import CONFIG, read_json
from fusewright.models.checkpoints.widths import Widths
from fusewright.runtime import checks
from fusewright.vllm import cutting, versions
from fusewright.vllm.config import is_mlx
from fusewright.vllm.experts import Tables
from fusewright.vllm.placing import Weight

OPTIONS: dict[str, Any] = dict(bits=4, group_size=64, widths=None)  # of --model-loader-extra-config, with defaults
TABLE = re.compile(r".*\.layers\.(\d+)\..*\.(gate|up|down)_proj\.(weight|bias)")


class Source:
    def __init__(self, checkpoint: reading.Checkpoint) -> None:
        weights, self._kind = published.weights(checkpoint), checkpoint.architecture.experts
        self._config, self._fixed = checkpoint.config, checkpoint.architecture.fixed
        self.weights = [Weight(each.name, each.shape, each.read) for each in weights if each.slot.experts is None]
        self._tables: dict[int, dict[str, published.Published]] = {}
        for each in weights:
            if each.slot.experts is not None and (found := TABLE.fullmatch(each.name)):
                layer, projection, part = found.groups()
                self._tables.setdefault(int(layer), {})[projection + "_bias" * (part == "bias")] = each

    @classmethod
    def open(
        cls, name: str, revision: str | None, dtype: torch.dtype, device: torch.device, options: Mapping[str, Any]
    ) -> "Source":
        """A checkpoint that is not from MLX, AWQ, GPTQ or compressed-tensors is quantised as it is read."""
        for option in options:
            checks.option("a key of --model-loader-extra-config", option, tuple(OPTIONS))

        def widths(folder: Path) -> Widths | None:
            settings = read_json(file := folder / CONFIG)
            if (is_mlx(settings) or configs.integer_form(settings, file)) and not options:
                return None
            return Widths(*(options.get(name, default) for name, default in OPTIONS.items()))

        folder = folders.find(name, revision, vet=lambda small: reading.vet(small, widths(small), None))
        return cls(reading.Checkpoint(folder, widths(folder), dtype, device))

    def complete(self, config: Any) -> None:
        """Puts in vLLM's config what its models would miss, some of them without a word."""
        checks.option("in vLLM, rope_interleave", getattr(config, "rope_interleave", True), (True,))
        config.tie_word_embeddings = self._config.tie_word_embeddings  # the weights may contradict config.json
        versions.complete_yarn(config)
        for name, (usual, *_) in self._fixed.items():
            if not hasattr(config, name):
                setattr(config, name, usual)
        if (beta := self._config.rope_parameters.get("llama_4_scaling_beta")) is not None:
            length = self._config.rope_parameters["original_max_position_embeddings"]
            config.llama_4_scaling = dict(beta=beta, original_max_position_embeddings=length)

    def routing(self, config: Any) -> dict[str, Any] | None:
        """The options of `moe.route`, or None if the model has no experts or a router of another kind.

        vLLM's `config` goes before the checkpoint's, since `--hf-overrides` may have changed it.
        """
        if self._kind is None or self._kind.routing is None:
            return None
        merged = copy.copy(self._config)
        vars(merged).update(vars(config))
        return self._kind.routing(merged)

    def experts(self, layer: int, ids: Sequence[int]) -> Tables:
        if layer not in self._tables:
            raise ValueError(f"vLLM's model has experts in layer {layer}, and the checkpoint has none there")
        read: dict[str, Any] = {name: cutting.experts(each.read(), ids) for name, each in self._tables[layer].items()}
        return Tables(**read)
