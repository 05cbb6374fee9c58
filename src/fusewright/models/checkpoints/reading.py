"""An open checkpoint, which gives the weights of its model one at a time and quantises them on the way."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusewright.distributed.ranks import Ranks
from fusewright.models.checkpoints import configs, converting
from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.shards import Shards, read_json
from fusewright.models.checkpoints.skeleton import Skeleton, Slot
from fusewright.models.checkpoints.sources import Locator, Packing, Source
from fusewright.models.checkpoints.staging import CONFIG
from fusewright.models.checkpoints.widths import DENSE, Widths
from fusewright.runtime import checks

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def _stored_dtype(shards: Shards) -> torch.dtype:
    """As in MLX, the embedding sets it: older conversions are fp16 whatever their config says."""
    names = f"{EMBEDDING}.scales", f"{EMBEDDING}.weight", "model.norm.weight"
    dtypes = (shards.tensors[name].dtype for name in names if name in shards)
    return next((dtype for dtype in dtypes if dtype in checks.FLOAT_DTYPES), torch.bfloat16)


def _is_tied(shards: Shards, stated: bool | None) -> bool:
    """A config may leave it unsaid, or say so of a head that was then trained apart."""
    if f"{HEAD}.weight" not in shards:
        return stated is not False
    if not stated:
        return False
    head, embedding = shards.tensors[f"{HEAD}.weight"], shards[f"{EMBEDDING}.weight"]
    if (head.shape, head.dtype) != (embedding.shape, embedding.dtype):
        return False
    runs = (slice(first, first + 1024) for first in range(0, head.shape[0], 1024))
    return all(torch.equal(*(stored[run].read().view(torch.uint8) for stored in (head, embedding))) for run in runs)


class Checkpoint:
    """Opening it checks every file, name and shape, so that a fault shows before the long work starts."""

    def __init__(
        self, folder: Path, widths: Widths | None, dtype: torch.dtype | None, device: torch.device,
        ranks: Ranks | None = None,
    ) -> None:  # fmt: skip
        self.folder, self.device = folder, device
        settings = read_json(folder / CONFIG)
        config, block = configs.parse(settings, folder / CONFIG), configs.fp8_block(settings, folder / CONFIG)
        self.shards = Shards(folder)
        config.tie_word_embeddings = _is_tied(self.shards, settings.get("tie_word_embeddings"))
        self.skeleton = Skeleton(config, _stored_dtype(self.shards) if dtype is None else dtype, ranks)
        self.architecture, self.config = self.skeleton.architecture, self.skeleton.config
        self.sources = Locator(self.shards, self.skeleton, block).sources
        self.packings = self._plan(widths, settings)

    def _plan(self, widths: Widths | None, settings: dict[str, Any]) -> dict[str, Packing]:
        """The packing of each matrix that is to be quantised."""
        pieces = [source.pieces[0] for sources in self.sources.values() for source in sources]
        if packed := [piece.packing for piece in pieces if piece.packing]:
            bits = (settings.get("quantization") or {}).get("bits", packed[0].bits)
            if widths is not None and (widths.bits != bits or widths.patterns):
                raise ValueError(
                    f"{self.folder} is already quantised, to {bits} bits, and doing so again would add to its error;"
                    " leave out the bits, or start from the original checkpoint"
                )
            return {}
        if widths is None:
            if any(piece.block for piece in pieces):
                raise ValueError(
                    f"{self.folder} is in FP8; give bits, or {DENSE} bits for dense weights twice as large"
                )
            return {}
        columns: dict[str, int] = {}
        for slot in self.sources:
            if slot.packable and 0 not in slot.shape:
                shapes = self.architecture.latent_tables(slot.name, self.config) or {slot.name: slot.shape}
                columns |= {name: shape[-1] for name, shape in shapes.items()}
        return widths.assign(columns, self.architecture)

    def _weight(self, source: Source, dtype: torch.dtype) -> Tensor | Packed:
        if stored := source.pieces[0].packing:
            return converting.read_packed(source, stored, self.device)
        if packing := self.packings.get(source.name):
            runs = (run.flatten(0, -2) for run in converting.dense_runs(source, dtype, self.device))
            return converting.quantize(runs, source.shape, packing, dtype, self.device)
        dense = converting.read_dense(source, dtype, self.device)
        if self.shards.is_mlx:
            return self.architecture.from_mlx(source.name, dense)
        if self.packings:  # rounded as saving would, so that the model is the same once it is saved and loaded
            return self.architecture.from_mlx(source.name, self.architecture.to_mlx(source.name, dense))
        return dense

    def _split_latent(self, source: Source, names: list[str], dtype: torch.dtype) -> dict[str, Tensor | Packed]:
        """Quantised whole, the matrix would be split and quantised a second time by mlx-lm."""
        heads = converting.read_dense(source, dtype, self.device).unflatten(0, (self.config.num_attention_heads, -1))
        keys, values = heads.split([self.config.qk_nope_head_dim, self.config.v_head_dim], 1)
        tables = zip(names, (keys.mT.contiguous(), values.contiguous()), strict=True)
        return {
            name: converting.quantize_tensor(table, self.packings[name]) if name in self.packings else table
            for name, table in tables
        }

    def read(self, slot: Slot) -> dict[str, Tensor | Packed]:
        """The slot's weight by its name in the model, or the two tables that MLX makes of it."""
        sources, tables = self.sources[slot], self.architecture.latent_tables(slot.name, self.config)
        if len(sources) == 1 and tables.keys() & self.packings.keys():
            return self._split_latent(sources[0], list(tables), slot.dtype)
        return {source.name: self._weight(source, slot.dtype) for source in sources}
