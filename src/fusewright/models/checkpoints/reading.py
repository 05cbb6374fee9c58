"""An open checkpoint, which gives the weights of its model one at a time and quantises them on the way."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusewright.distributed.ranks import Ranks
from fusewright.models import architectures
from fusewright.models.checkpoints import configs, converting, integers, tokenizer
from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.shards import CONFIG, GENERATION, Shards, read_json, version_of
from fusewright.models.checkpoints.skeleton import Skeleton, Slot
from fusewright.models.checkpoints.sources import PARTS, Locator, Packing, Source, keep_language_model
from fusewright.models.checkpoints.widths import DENSE, EMBEDDING, HEAD, MIN_UNIFORM_BITS, Widths
from fusewright.runtime import checks


def _stored_dtype(shards: Shards, overflows_fp16: bool) -> torch.dtype:
    """As in MLX, the embedding sets it: older conversions are fp16 whatever their config says."""
    names = f"{EMBEDDING}.scales", f"{EMBEDDING}.weight", "model.norm.weight"
    dtypes = (shards.tensors[name].dtype for name in names if name in shards)
    dtype = next((dtype for dtype in dtypes if dtype in checks.FLOAT_DTYPES), torch.bfloat16)
    return torch.bfloat16 if overflows_fp16 and dtype == torch.float16 else dtype


def _is_tied(shards: Shards, stated: bool | None) -> bool:
    """A config may leave it unsaid, or say so of a head that was then trained apart."""
    if stated is not False and f"{EMBEDDING}.weight" not in shards:  # safetensors keeps the first of two tied names
        for part in PARTS:
            if f"{HEAD}.{part}" in shards:
                shards.rename(f"{HEAD}.{part}", f"{EMBEDDING}.{part}")
    if f"{HEAD}.weight" not in shards:
        return stated is not False
    if not stated:
        return False
    head, embedding = shards.tensors[f"{HEAD}.weight"], shards[f"{EMBEDDING}.weight"]
    if (head.shape, head.dtype) != (embedding.shape, embedding.dtype):
        return False
    runs = (slice(first, first + 1024) for first in range(0, head.shape[0], 1024))
    return all(torch.equal(*(stored[run].read().view(torch.uint8) for stored in (head, embedding))) for run in runs)


def _check_requantising(source: Path, scheme: dict[str, Any], widths: Widths | None) -> None:
    """The config gives the width of most weights, which below 4 bits may be more than was asked for."""
    bits, others = scheme["bits"], [entry.get("bits") for entry in scheme.values() if isinstance(entry, dict)]
    if widths is None:
        return
    if widths.patterns or not (widths.bits == bits or (widths.bits < MIN_UNIFORM_BITS and widths.bits in others)):
        raise ValueError(
            f"{source} is already quantised, to {bits} bits, and doing so again would add to its error;"
            " leave out the bits, or start from the original checkpoint"
        )


def _needs_bits(source: Path) -> ValueError:
    return ValueError(f"{source} is in FP8; give bits, or {DENSE} bits for dense weights twice as large")


def vet(folder: Path, widths: Widths | None, ranks: Ranks | None) -> None:
    """Raises for what the configs alone show that `Checkpoint` would refuse, to save a download."""
    file = folder / CONFIG
    settings = configs.text_settings(read_json(file), file)
    config, scheme = configs.parse(settings, file), configs.scheme(settings, file)
    configs.fp8_block(settings, file)
    configs.generation(folder / GENERATION)
    config.tie_word_embeddings = False  # the weights may hold a head, which a pattern may name
    with configs.blaming(file):
        skeleton = Skeleton(config, torch.bfloat16, ranks)
        for entry in scheme, *scheme.values():
            if isinstance(entry, dict):
                checks.option("the mode of quantization", entry.get("mode") or "affine", ("affine", "mxfp4"))
    if "bits" in scheme:
        _check_requantising(file, scheme, widths)
    elif widths is not None:
        widths.assign(skeleton)
    elif scheme.get("quant_method") == "fp8":
        raise _needs_bits(file)


class Checkpoint:
    """Opening it checks every file, name and shape, so that a fault shows before the long work starts.

    All that it gives comes from one save: it raises if another replaces the files.

    Attributes:
        settings, config, architecture: those of the text model.
        skipped: the towers of a multimodal checkpoint, which are not read.
        packings, importance: for the matrices that `read` quantises, by name. The second comes from calibration.
    """

    def __init__(
        self, folder: Path, widths: Widths | None, dtype: torch.dtype | None, device: torch.device,
        ranks: Ranks | None = None,
    ) -> None:  # fmt: skip
        self.folder, self.device, file = folder, device, folder / CONFIG
        version = version_of(file.stat())
        stated = read_json(file)
        self.settings = settings = configs.text_settings(stated, file)
        origin, self.architecture = (architectures.get(each["model_type"]) for each in (stated, settings))
        config, block = configs.parse(settings, file), configs.fp8_block(settings, file)
        self.generation, self.tokenizer = configs.generation(folder / GENERATION), tokenizer.read(folder)
        if "eos_token_id" not in settings and self.generation is not None:
            config.eos_token_id = self.generation.eos_token_id  # the class's default is a token of another vocabulary
        self.shards = Shards(folder)
        if version_of(file.stat()) != version:  # a save removes this file first, and puts it back last
            raise OSError(f"{file} changed while the checkpoint was being read; load it again")
        self.skipped = keep_language_model(self.shards, origin.towers) if origin.towers or origin.mlx_prefix else []
        if form := configs.integer_form(settings, file):
            integers.name_as_weights(self.shards)
        config.tie_word_embeddings = _is_tied(self.shards, settings.get("tie_word_embeddings"))
        dtype = _stored_dtype(self.shards, self.architecture.overflows_fp16) if dtype is None else dtype
        with configs.blaming(file):
            self.skeleton = Skeleton(config, dtype, ranks)
        self.config = self.skeleton.config
        self.config.architectures = [type(self.skeleton.model).__name__]
        self.sources = Locator(self.shards, self.skeleton, block, origin, form).sources
        self.importance: dict[str, Tensor] = {}
        self.packings = self._plan(widths, configs.scheme(settings, file))

    def _plan(self, widths: Widths | None, scheme: dict[str, Any]) -> dict[str, Packing]:
        """The packing of each matrix that is to be quantised."""
        pieces = {source.name: source.pieces[0] for sources in self.sources.values() for source in sources}
        packed = {name: piece.packing.bits for name, piece in pieces.items() if piece.packing}
        if packed and scheme.get("quant_method") != "mxfp4":  # which packs the experts, and leaves the rest to us
            _check_requantising(self.folder, {"bits": next(iter(packed.values()))} | scheme, widths)
            return {}
        if widths is None and any(piece.block for piece in pieces.values()):
            raise _needs_bits(self.folder)
        return {} if widths is None else widths.assign(self.skeleton, packed)

    def as_stored(self) -> "Checkpoint":
        """The same files, read with no quantising."""
        plain = copy.copy(self)
        plain.packings = {}
        return plain

    def _weight(self, source: Source, dtype: torch.dtype) -> Tensor | Packed:
        if stored := source.pieces[0].packing:
            return converting.read_packed(source, stored, self.device)
        if packing := self.packings.get(source.name):
            runs = (run.flatten(0, -2) for run in converting.dense_runs(source, dtype, self.device))
            return converting.quantize(
                runs, source.shape, packing, dtype, self.device, self.importance.get(source.name)
            )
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
            name: converting.quantize_tensor(table, self.packings[name], self.importance.get(name))
            if name in self.packings
            else table
            for name, table in tables
        }

    def read(self, slot: Slot) -> dict[str, Tensor | Packed]:
        """The slot's weight by its name in the model, or the two tables that MLX makes of it."""
        sources, tables = self.sources[slot], self.architecture.latent_tables(slot.name, self.config)
        if len(sources) == 1 and tables.keys() & self.packings.keys():
            return self._split_latent(sources[0], list(tables), slot.dtype)
        if self.architecture.reads_traditional and self.settings.get("rope_traditional"):
            heads = dict(q_proj=self.config.num_attention_heads, k_proj=self.config.num_key_value_heads)
            if count := heads.get(slot.name.split(".")[-2]):
                return {slot.name: converting.pairs_to_halves(self._weight(sources[0], slot.dtype), count)}
        return {source.name: self._weight(source, slot.dtype) for source in sources}
