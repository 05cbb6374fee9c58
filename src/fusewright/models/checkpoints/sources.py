"""Where a checkpoint keeps each weight of a model, in MLX's layout or in either of transformers'."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusewright.formats import affine, mxfp4
from fusewright.models.checkpoints.architectures import CONVOLUTION
from fusewright.models.checkpoints.shards import Shards, Stored
from fusewright.models.checkpoints.skeleton import Skeleton, Slot
from fusewright.runtime import checks
from fusewright.runtime.sizes import ceil_div

PARTS = ("weight", "scales", "biases")
MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
GRANITE_NAMES = {"gate_up_proj": "input_linear.weight", "down_proj": "output_linear.weight"}


class Packing(NamedTuple):
    bits: int
    group_size: int
    mode: str = "affine"


@dataclass(frozen=True)
class Piece:
    """A weight on disk, or one expert's matrix. With `scales`, it is packed or, with a `block`, in FP8."""

    weight: Stored
    scales: Stored | None = None
    biases: Stored | None = None
    packing: Packing | None = None
    block: tuple[int, int] | None = None

    def __getitem__(self, index: int | slice) -> "Piece":
        parts = {name: part[index] for name, part in vars(self).items() if isinstance(part, Stored)}
        return replace(self, **parts)  # type: ignore[arg-type]

    @property
    def format(self) -> tuple[Packing | None, torch.dtype | None]:
        """What the experts of a table must share."""
        return self.packing, None if self.biases is None else self.biases.dtype


@dataclass(frozen=True)
class Source:
    """The pieces of a weight that has this name in the model, and this dense shape."""

    name: str
    shape: tuple[int, ...]
    pieces: list[Piece]


def _packing(weight: Stored, scales: Stored, shape: tuple[int, ...]) -> Packing:
    """From the shapes alone: a config's entry for a module may be absent, null or without a mode."""
    *outer, columns = shape
    words, groups = ((stored.shape or (0,))[-1] for stored in (weight, scales))
    bits, group_size = 32 * words / columns, columns / max(groups, 1)
    if bits not in affine.BITS or weight.shape[:-1] != shape[:-1]:
        accepted = f"{list(shape)} packed, which is {outer} rows of {columns} × bits / 32 words"
        raise ValueError(f"{weight} has shape {list(weight.shape)}; accepted: {accepted}")
    if scales.dtype == torch.uint8 and (bits, group_size) != (4, mxfp4.BLOCK):
        mode = "nvfp4" if bits == 4 else "mxfp8"
        raise ValueError(f"{weight} is in MLX's mode {mode!r}; accepted: 'affine', 'mxfp4'")
    if group_size not in affine.GROUP_SIZES or scales.shape[:-1] != shape[:-1]:
        accepted = f"{outer} rows of {columns} / group size, with groups of 32, 64 or 128"
        raise ValueError(f"{scales} has shape {list(scales.shape)}; accepted: {accepted}")
    weight.require(weight.shape, torch.uint32, torch.int32)
    scales.require(scales.shape, *checks.FLOAT_DTYPES, torch.uint8)
    return Packing(int(bits), int(group_size), "mxfp4" if scales.dtype == torch.uint8 else "affine")


class Locator:
    """Finds every slot's tensors and checks their shapes, without reading any."""

    def __init__(self, shards: Shards, skeleton: Skeleton, block: tuple[int, int]) -> None:
        self.shards, self.block = shards, block
        self.architecture, self.config, self.experts = skeleton.architecture, skeleton.config, skeleton.experts
        self.sources = {slot: self._sources(slot) for slot in skeleton.slots}
        for name, stored in shards.unused.items():
            if not _is_spare(name, self.config):
                raise ValueError(f"{stored} has no place in the model that config.json describes")

    def _piece(self, name: str, shape: tuple[int, ...], packable: bool = True) -> Piece:
        weight, path = self.shards[name], name.removesuffix(".weight")
        if packable and (f"{path}.scales" in self.shards or weight.dtype == torch.uint32):
            scales = self.shards[f"{path}.scales"]
            packing = _packing(weight, scales, shape)
            biases = self.shards[f"{path}.biases"] if packing.mode == "affine" else None
            if biases is not None:
                biases.require(scales.shape, scales.dtype)
            return Piece(weight, scales, biases, packing)
        if weight.dtype == torch.float8_e4m3fn and len(shape) == 2:
            scales = self.shards[f"{name}_scale_inv"]
            weight.require(shape)
            blocks = tuple(ceil_div(size, step) for size, step in zip(shape, self.block, strict=True))
            scales.require(blocks, *checks.FLOAT_DTYPES, torch.float8_e8m0fnu)
            return Piece(weight, scales, block=self.block)
        weight.require(shape, *checks.FLOAT_DTYPES)
        return Piece(weight)

    def _every_expert(self, name: str, shape: tuple[int, ...]) -> list[Piece]:
        block, _, projection, _ = name.rsplit(".", 3)
        experts, rows, columns = shape
        for alias in (projection, MIXTRAL_NAMES[projection]):
            if any(f"{block}.experts.{expert}.{alias}.weight" in self.shards for expert in (0, experts - 1)):
                return [self._piece(f"{block}.experts.{e}.{alias}.weight", shape[1:]) for e in range(experts)]
        fused = "down_proj" if projection == "down_proj" else "gate_up_proj"
        for alias in (f"{block}.experts.{fused}", f"{block}.{GRANITE_NAMES[fused]}"):
            if alias in self.shards:
                table = self._piece(alias, (experts, rows if fused == projection else 2 * rows, columns))
                first = rows if projection == "up_proj" else 0
                return [table[expert][first : first + rows] for expert in range(experts)]
        table = self._piece(name, shape)
        return [table[expert] for expert in range(experts)]

    def _experts(self, slot: Slot, held: range) -> Source:
        # transformers can also store Mixtral's blocks under their names in the model.
        renamed = slot.name.replace("switch_mlp", "experts").rsplit(".", 2)[0] + ".down_proj" not in self.shards
        name = self.architecture.stored_name(slot.name) if renamed else slot.name
        pieces = self._every_expert(name, (self.experts, *slot.shape[1:]))
        for piece in pieces:
            if piece.format != pieces[0].format:
                raise ValueError(f"{piece.weight} is not packed like {pieces[0].weight.name}, but shares its table")
        return Source(slot.name, slot.shape, [pieces[expert] for expert in held])

    def _source(self, name: str, shape: tuple[int, ...], packable: bool) -> Source:
        router = name.replace(".gate.", ".router.")  # Granite's name in transformers' own modules
        stored = next((alias for alias in (name, router) if alias in self.shards), self.architecture.stored_name(name))
        if self.shards.is_mlx and name.endswith(CONVOLUTION):
            shape = shape[0], shape[2], shape[1]
        return Source(name, shape, [self._piece(stored, shape, packable)])

    def _sources(self, slot: Slot) -> list[Source]:
        if slot.experts is not None:
            return [self._experts(slot, slot.experts)]
        tables = self.architecture.latent_tables(slot.name, self.config)
        if any(self.architecture.stored_name(name) in self.shards for name in tables):
            return [self._source(name, shape, packable=True) for name, shape in tables.items()]
        return [self._source(slot.name, slot.shape, slot.packable)]


def _is_spare(name: str, config: Any) -> bool:
    """RoPE's frequencies, a copy of a tied head, and the layers that predict further tokens."""
    if layer := re.match(r"model\.layers\.(\d+)\.", name):
        further = int(layer[1]) - config.num_hidden_layers
        if 0 <= further < (getattr(config, "num_nextn_predict_layers", None) or 0):
            return True
    return name.endswith(".inv_freq") or name.startswith("mtp.") or name.removeprefix("lm_head.") in PARTS
