"""Where a checkpoint keeps each weight of a model, in MLX's layout or as it was published."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.formats import affine, mxfp4
from fusewright.models.architectures import CONVOLUTION, Architecture, Fused, OneByOne
from fusewright.models.checkpoints import integers
from fusewright.models.checkpoints.integer_forms import Form
from fusewright.models.checkpoints.shards import Shards, Stored
from fusewright.models.checkpoints.skeleton import Skeleton, Slot
from fusewright.runtime import checks
from fusewright.runtime.sizes import ceil_div

PARTS = ("weight", "scales", "biases")
# Where a multimodal checkpoint has its language model, and the names that this has on its own.
PREFIXES = (("model.language_model.", "model."), ("language_model.", ""))


class Packing(NamedTuple):
    bits: int
    group_size: int
    mode: str = "affine"


@dataclass(frozen=True)
class Piece:
    """A weight on disk, or one expert's matrix. With `scales`, it is packed or, with a `block`, in FP8.

    Attributes:
        transposed, rows: how the matrix is taken from what is stored, where that is not a run of its bytes.
        foreign: all of a matrix that is packed in the layout of AWQ, GPTQ or compressed-tensors.
    """

    weight: Stored
    scales: Stored | None = None
    biases: Stored | None = None
    packing: Packing | None = None
    block: tuple[int, int] | None = None
    transposed: bool = False
    rows: slice | None = None
    foreign: integers.Matrix | None = None

    @property
    def is_run(self) -> bool:
        return not self.transposed and self.rows is None

    def taken_from(self, stored: Tensor) -> Tensor:
        return (stored.mT if self.transposed else stored)[self.rows or slice(None)]

    def __getitem__(self, index: int | slice) -> "Piece":
        parts = {name: part[index] for name, part in vars(self).items() if isinstance(part, Stored)}
        return replace(self, **parts)  # type: ignore[arg-type]

    @property
    def format(self) -> tuple[Packing | None, torch.dtype | None, bool]:
        """What the experts of a table must share."""
        return self.packing, None if self.biases is None else self.biases.dtype, self.foreign is None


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


def keep_language_model(shards: Shards, towers: tuple[str, ...]) -> list[str]:
    """Gives a multimodal checkpoint's language model its own names, and drops the towers. Returns those it had."""
    found = set()
    for name in list(shards.tensors):
        if (tower := name.removeprefix("model.").partition(".")[0]) in towers:
            found.add(tower)
            del shards.unused[name]
        elif alone := [new + name.removeprefix(old) for old, new in PREFIXES if name.startswith(old)]:
            if alone[0] not in shards:  # otherwise it is left over, and reported
                shards.rename(name, alone[0])
    return sorted(found)


class Locator:
    """Finds every slot's tensors and checks their shapes, without reading any.

    Args:
        origin: the architecture of the checkpoint, which may run as another.
        form: that of an AWQ, GPTQ or compressed-tensors checkpoint, whose codes are named as weights.
    """

    def __init__(
        self, shards: Shards, skeleton: Skeleton, block: tuple[int, int], origin: Architecture, form: Form | None = None
    ) -> None:
        self.shards, self.block, self.form = shards, block, form
        self.architecture, self.config, self.experts = skeleton.architecture, skeleton.config, skeleton.experts
        as_linear = (OneByOne(),) if form else ()  # those tools make a linear layer of each expert's matrix
        self.layouts = tuple(dict.fromkeys(origin.layouts + self.architecture.layouts + as_linear))
        self.sources = {slot: self._sources(slot) for slot in skeleton.slots}
        for name, stored in shards.unused.items():
            is_spare = _is_spare(name, self.config) or self.architecture.spare(name, self.config)
            if not (is_spare or (form and integers.is_spare(name, shards))):
                raise ValueError(f"{stored} has no place in the model that config.json describes")

    def _fp8(self, name: str, shape: tuple[int, ...]) -> Piece:
        """With a scale for each block of a matrix, or one for all of it."""
        weight, scales = self.shards[name], self.shards[f"{name}_scale_inv"]
        weight.require(shape)
        *outer, rows, columns = shape
        block = self.block
        if not outer and scales.shape in ((), (1,)):
            block, scales = (rows, columns), replace(scales, shape=(1, 1))
        blocks = *outer, ceil_div(rows, block[0]), ceil_div(columns, block[1])
        scales.require(blocks, *checks.FLOAT_DTYPES, torch.float8_e8m0fnu)
        return Piece(weight, scales, block=block)

    def _mxfp4(self, name: str, shape: tuple[int, ...]) -> Piece:
        """As transformers stores it: the bytes of MLX's words, with an axis for the groups."""
        codes, scales = self.shards[f"{name}_blocks"], self.shards[f"{name}_scales"]
        *outer, columns = shape
        codes.require((*outer, columns // mxfp4.BLOCK, mxfp4.BLOCK // 2), torch.uint8)
        scales.require(codes.shape[:-1], torch.uint8)
        words = replace(codes, dtype=torch.uint32, shape=(*outer, codes.shape[-2] * mxfp4.BLOCK // 8))
        return Piece(words, scales, packing=_packing(words, scales, shape))

    def _piece(self, name: str, shape: tuple[int, ...], packable: bool = True) -> Piece:
        weight, path = self.shards[name], name.removesuffix(".weight")
        if packable and self.form and not weight.dtype.is_floating_point:
            matrix = integers.find(self.shards, self.form, path, shape)
            return Piece(weight, packing=Packing(matrix.bits, matrix.group_size), foreign=matrix)
        if packable and (f"{path}.scales" in self.shards or weight.dtype == torch.uint32):
            scales = self.shards[f"{path}.scales"]
            packing = _packing(weight, scales, shape)
            biases = self.shards[f"{path}.biases"] if packing.mode == "affine" else None
            if biases is not None:
                biases.require(scales.shape, scales.dtype)
            return Piece(weight, scales, biases, packing)
        if weight.dtype == torch.float8_e4m3fn and len(shape) >= 2:
            return self._fp8(name, shape)
        weight.require(shape, *checks.FLOAT_DTYPES)
        return Piece(weight)

    def _one_by_one(self, block: str, layout: OneByOne, part: str, shape: tuple[int, ...]) -> list[Piece] | None:
        projection, leaf = part.split("_proj.")
        names = [f"{block}.experts.{expert}.{getattr(layout, projection)}.{leaf}" for expert in range(self.experts)]
        is_stored = names[0] in self.shards or names[-1] in self.shards
        return [self._piece(name, shape[1:], leaf == "weight") for name in names] if is_stored else None

    def _is_transposed(self, block: str, layout: Fused) -> bool:
        """A model may be stored either way. Only one of its two tables can be square, so their shapes tell which."""
        gate_up, down = (self.shards[f"{block}.{name}"].shape for name in (layout.gate_up, layout.down))
        return layout.transposed and gate_up[1:2] == down[2:] == (self.config.hidden_size,)

    def _fused(self, block: str, layout: Fused, part: str, shape: tuple[int, ...]) -> list[Piece] | None:
        projection, leaf = part.split("_proj.")
        name = f"{block}.{layout.down if projection == 'down' else layout.gate_up}"
        experts, rows, *columns = shape
        whole = experts, rows if projection == "down" else 2 * rows, *columns
        if name not in self.shards and f"{name}_blocks" not in self.shards:
            return None
        if leaf == "bias":
            table = self._piece(f"{name}_bias", whole, packable=False)
        elif name not in self.shards:
            table = self._mxfp4(name, whole)
        elif self._is_transposed(block, layout):
            table = replace(self._piece(name, (experts, *whole[:0:-1]), packable=False), transposed=True)
        else:
            table = self._piece(name, whole)
        pieces, half = [table[expert] for expert in range(experts)], int(projection == "up")
        if projection == "down":
            return pieces
        chosen = slice(half, None, 2) if layout.interleaved else slice(half * rows, (half + 1) * rows)
        is_run = table.is_run and table.block is None and not layout.interleaved
        return [piece[chosen] if is_run else replace(piece, rows=chosen) for piece in pieces]

    def _every_expert(self, name: str, shape: tuple[int, ...]) -> list[Piece]:
        block, _, projection, leaf = name.rsplit(".", 3)
        published = self.architecture.published_name(f"{block}.").removesuffix(".")
        for path in dict.fromkeys((published, block)):  # transformers can also store the names in the model
            for layout in self.layouts:
                find: Any = self._one_by_one if isinstance(layout, OneByOne) else self._fused
                if pieces := find(path, layout, f"{projection}.{leaf}", shape):
                    return pieces
        table = self._piece(self.architecture.stored_name(name), shape, leaf == "weight")
        return [table[expert] for expert in range(self.experts)]

    def _experts(self, slot: Slot, held: range) -> Source:
        pieces = self._every_expert(slot.name, (self.experts, *slot.shape[1:]))
        for piece in pieces:
            if piece.format != pieces[0].format:
                raise ValueError(f"{piece.weight} is not packed like {pieces[0].weight.name}, but shares its table")
        return Source(slot.name, slot.shape, [pieces[expert] for expert in held])

    def _source(self, name: str, shape: tuple[int, ...], packable: bool) -> Source:
        experts = self.architecture.experts
        router = name.replace(".gate.", f".{experts.router}.") if experts else name  # in transformers' own modules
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
    """RoPE's frequencies, FP8 activations' scales, a copy of a tied head, and layers that predict further tokens."""
    if layer := re.match(r"model\.layers\.(\d+)\.", name):
        further = int(layer[1]) - config.num_hidden_layers
        if 0 <= further < (getattr(config, "num_nextn_predict_layers", None) or 0):
            return True
    is_unread = name.endswith((".inv_freq", ".activation_scale"))
    return is_unread or name.startswith("mtp.") or name.removeprefix("lm_head.") in PARTS
