"""Writing weights, as they come, into shards in MLX's layout."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusewright.models import architectures
from fusewright.models.checkpoints import configs, replacing, staging, tokenizer
from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.shards import CONFIG, GENERATION, INDEX, SINGLE
from fusewright.models.checkpoints.sources import PARTS, Packing
from fusewright.models.checkpoints.widths import EMBEDDING, HEAD

SHARD_BYTES = 2 * 10**9
Weights = Iterable[tuple[str, Tensor | Packed]]


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


class _Writer:
    """Holds one shard in memory at a time."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self.folder, self.shard_bytes = folder, shard_bytes
        self.held: dict[str, Tensor] = {}
        self.shard_of: dict[str, int] = {}
        self.shards = self.held_bytes = self.total_bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self.held and self.held_bytes + tensor.nbytes > self.shard_bytes:
            self._flush()
        tensor = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self.held[name] = tensor.view(torch.uint32) if tensor.dtype == torch.int32 else tensor
        self.shard_of[name] = self.shards
        self.held_bytes += tensor.nbytes
        self.total_bytes += tensor.nbytes

    def _flush(self) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        try:
            save_file(self.held, self.folder / str(self.shards), {"format": "mlx"})
        except SafetensorError as error:
            raise OSError(f"shard {self.shards + 1} could not be written in {self.folder.parent}: {error}") from error
        self.held, self.held_bytes, self.shards = {}, 0, self.shards + 1

    def finish(self, parameters: int, notes: dict[str, Any]) -> None:
        self._flush()
        count = self.shards
        files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else [SINGLE]
        metadata = dict(total_size=self.total_bytes, total_parameters=parameters, **notes)
        listed = {name: files[shard] for name, shard in self.shard_of.items()}
        _write_json(self.folder / INDEX, dict(metadata=metadata, weight_map=listed))
        for shard, file in enumerate(files):
            shutil.copymode(self.folder / INDEX, self.folder / str(shard))  # safetensors ignores the umask
            (self.folder / str(shard)).rename(self.folder / file)


def _with_head(weights: Weights) -> Iterator[tuple[str, Tensor | Packed]]:
    for name, weight in weights:
        yield name, weight
        if name == f"{EMBEDDING}.weight":
            yield f"{HEAD}.weight", weight


def _write_weights(folder: Path, config: Any, weights: Weights, shard_bytes: int, notes: dict[str, Any]) -> None:
    architecture, writer = architectures.get(config.model_type), _Writer(folder, shard_bytes)
    packings: dict[str, Packing] = {}
    sizes: dict[str, int] = {}
    is_rearranged = False  # every weight of three axes is a table or a convolution
    for name, weight in _with_head(weights) if config.tie_word_embeddings and not architecture.can_tie else weights:
        stored = architecture.mlx_prefix + architecture.stored_name(name)
        is_rearranged |= (weight if isinstance(weight, Tensor) else weight.weight).dim() == 3
        if isinstance(weight, Tensor):
            sizes[stored] = weight.numel()
            writer.add(stored, architecture.to_mlx(name, weight))
            continue
        path = stored.removesuffix(".weight")
        packings[path], sizes[path] = weight.packing, math.prod(weight.scales.shape) * weight.packing.group_size
        for part, tensor in zip(PARTS, (weight.weight, weight.scales, weight.biases), strict=True):
            if tensor is not None:
                writer.add(f"{path}.{part}", tensor)
    writer.finish(sum(sizes.values()), notes)
    _write_json(folder / CONFIG, configs.stored_settings(config, packings, sizes, is_rearranged))


def write(
    staged: Path, config: Any, generation: Any, own_tokenizer: tokenizer.Files, weights: Weights,
    own_settings: dict[str, Any], shard_bytes: int = SHARD_BYTES,
) -> None:  # fmt: skip
    """Writes a checkpoint into the folder that `staging.staged` gave, unless `replacing.plan` refuses.

    `weights` have the model's names.
    """
    old, new_tokenizer = replacing.plan(staged.parent, own_tokenizer, own_settings)
    staging.replace(staged, old)
    notes = {replacing.TOKENIZER_DIGESTS: tokenizer.digests(own_tokenizer)}
    _write_weights(staged, config, weights, shard_bytes, notes)
    if generation is not None:
        generation.to_json_file(staged / GENERATION)
    for name, content in new_tokenizer.items():
        (staged / name).parent.mkdir(exist_ok=True)
        (staged / name).write_bytes(content)
