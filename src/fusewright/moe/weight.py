"""A quantised matrix, or a table of them: a code for each weight, and factors [..., groups, parts]."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fusewright.formats import affine, mxfp4
from fusewright.moe import cpu_layout, layout
from fusewright.runtime import checks, dry_run
from fusewright.runtime.sizes import ceil_div

MODES = ("affine", "mxfp4")


def _decode(codes: Tensor, factors: Tensor) -> Tensor:
    if factors.dtype != torch.uint8:
        return affine.decode(codes, *factors.unbind(-1))
    return (mxfp4.decode_e2m1(codes).unflatten(-1, (-1, mxfp4.BLOCK)) * mxfp4.decode_e8m0(factors)).flatten(-2)


def _encode_mxfp4(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each block takes the best of three neighbouring scales, among which are those that other encoders pick."""
    blocks = values.float().contiguous().unflatten(-1, (-1, mxfp4.BLOCK))
    usual = mxfp4.encode_e8m0(values.unflatten(-1, (-1, mxfp4.BLOCK)).abs().amax(-1, keepdim=True))

    def nearest_codes(scales: Tensor) -> Tensor:
        return mxfp4.encode_e2m1((blocks / mxfp4.decode_e8m0(scales)).nan_to_num(nan=0.0))

    def error(scales: Tensor) -> Tensor:
        misses = mxfp4.decode_e2m1(nearest_codes(scales)) * mxfp4.decode_e8m0(scales) - blocks
        return misses.square().sum(-1, keepdim=True)

    best = usual
    for shift in (-1, 1):
        rival = (usual.int() + shift).clamp(0, mxfp4.largest_scale(values.dtype)).to(torch.uint8)
        best = torch.where(error(rival) < error(best), rival, best)
    return nearest_codes(best).flatten(-2), best


def _encode(values: Tensor, bits: int, group_size: int, mode: str) -> tuple[Tensor, Tensor]:
    if mode == "mxfp4":
        return _encode_mxfp4(values)
    codes, *parts = affine.encode(values, bits, group_size)
    return codes, torch.stack(parts, -1)


def _check_packing(bits: int, group_size: int, mode: str) -> None:
    checks.option("mode", mode, MODES)
    checks.integer("bits", bits, 1)
    checks.integer("group_size", group_size, 1)
    checks.option("bits", bits, affine.BITS if mode == "affine" else (4,))
    checks.option("group_size", group_size, affine.GROUP_SIZES if mode == "affine" else (mxfp4.BLOCK,))


def _check_matrices(name: str, tensor: Tensor) -> None:
    if tensor.dim() not in (2, 3) or tensor.numel() == 0:
        accepted = "[rows, columns] or [experts, rows, columns], not empty"
        raise ValueError(f"{name} has shape {list(tensor.shape)}; accepted: {accepted}")


def _default_group_size(mode: str) -> int:
    return mxfp4.BLOCK if mode == "mxfp4" else 64


def _as_table(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.dim() == 3 else tensor.detach()[None]


def _repeated_zeros(like: Tensor, device: torch.device | str | int | None) -> Tensor:
    tile = torch.zeros(like.shape[3:], dtype=like.dtype, device=device)
    return tile.as_strided(like.shape, (0, 0, 0, *tile.stride()))


class PackedWeight:
    """Weights [N, K] or [E, N, K] in one of MLX's quantised formats, rearranged once for their device's kernels.

    Make one with `quantize`, `from_mlx` or `zeros`. No gradient flows to it. Pickles hold MLX's layout.
    """

    def __init__(self, codes: Tensor, factors: Tensor, shape: tuple[int, ...]) -> None:
        self.codes, self.factors, self.shape = codes, factors, tuple(shape)

    @classmethod
    def _build(
        cls, shape: tuple[int, ...], bits: int, group_size: int, dtype: torch.dtype, device: torch.device,
        read: Callable[[tuple[slice, ...]], tuple[Tensor, Tensor]],
    ) -> "PackedWeight":  # fmt: skip
        experts, rows, columns = (1, *shape)[-3:]
        order = cpu_layout if cpu_layout.suits(device, dtype) else layout
        codes, factors = order.build(experts, rows, columns, bits, group_size, dtype, device, read)
        return cls(codes, factors, shape)

    @classmethod
    def quantize(
        cls, dense: Tensor, bits: int = 4, group_size: int | None = None, *, mode: str = "affine"
    ) -> "PackedWeight":
        """Quantises `dense` [N, K] or [E, N, K], on its device. Scales and biases take its dtype.

        Args:
            dense: bf16, fp16 or fp32. The group size must divide K.
            bits: 1, 2, 3, 4, 5, 6 or 8.
            group_size: 32, 64 (the default) or 128.
            mode: "affine", or "mxfp4", which has 4 bits and groups of 32.
        """
        checks.tensors(dense=dense)
        group = _default_group_size(mode) if group_size is None else group_size
        _check_packing(bits, group, mode)
        checks.dtype("dense", dense, checks.FLOAT_DTYPES)
        _check_matrices("dense", dense)
        if dense.shape[-1] % group:
            raise ValueError(f"dense has {dense.shape[-1]} columns; accepted: a multiple of the group size, {group}")
        table, dtype = _as_table(dense), torch.uint8 if mode == "mxfp4" else dense.dtype
        return cls._build(
            dense.shape, bits, group, dtype, dense.device, lambda piece: _encode(table[piece], bits, group, mode)
        )

    @classmethod
    def from_mlx(
        cls, weight: Tensor, scales: Tensor, biases: Tensor | None = None,
        bits: int | None = None, group_size: int | None = None,
    ) -> "PackedWeight":  # fmt: skip
        """Copies MLX's tensors into the kernels' order, on their device.

        Args:
            weight: uint32 or int32 [N, K * bits / 32], or [E, N, K * bits / 32].
            scales, biases: [..., N, K / group_size] in bf16, fp16 or fp32. For mxfp4, uint8 scales and no biases.
            bits, group_size: the shapes give either from the other. With neither, groups are of 64 (mxfp4: 32).
        """
        checks.tensors(weight=weight, scales=scales)
        checks.dtype("weight", weight, (torch.uint32, torch.int32))
        checks.dtype("scales", scales, (*checks.FLOAT_DTYPES, torch.uint8))
        _check_matrices("weight", weight)
        _check_matrices("scales", scales)
        checks.shape("scales", scales, *weight.shape[:-1], "groups")
        mode = "mxfp4" if scales.dtype == torch.uint8 else "affine"
        if mode == "affine":
            checks.tensors(biases=biases)
        elif biases is not None:
            raise ValueError("biases is given; accepted: None, since uint8 scales mean mxfp4")
        if biases is not None:
            checks.dtype("biases", biases, (scales.dtype,))
            checks.shape("biases", biases, *scales.shape)
        checks.same_device(weight=weight, scales=scales, biases=biases)
        width, group = _read_packing(weight.shape[-1], scales.shape[-1], bits, group_size, mode)

        words = _as_table(weight.view(torch.int32))
        parts = [_as_table(part) for part in (scales, biases) if part is not None]

        def read(piece: tuple[slice, ...]) -> tuple[Tensor, Tensor]:
            return affine.unpack(words[piece], width), torch.stack([part[piece] for part in parts], -1)

        shape = *weight.shape[:-1], scales.shape[-1] * group
        return cls._build(shape, width, group, scales.dtype, weight.device, read)

    @classmethod
    def zeros(
        cls, shape: tuple[int, ...], bits: int = 4, group_size: int | None = None, *, mode: str = "affine",
        dtype: torch.dtype = torch.bfloat16, device: torch.device | str | None = None,
    ) -> "PackedWeight":  # fmt: skip
        """A placeholder that takes no memory, for modules that will load state dicts. `dtype` is the scales'."""
        hollow = cls.quantize(torch.empty(shape, dtype=dtype, device="meta"), bits, group_size, mode=mode)
        codes, factors = (_repeated_zeros(like, device) for like in (hollow.codes, hollow.factors))
        return cls(codes, factors, shape)

    @property
    def bits(self) -> int:
        return cpu_layout.bits_of(self.codes) if cpu_layout.holds(self.codes) else self.codes.shape[3]

    @property
    def group_size(self) -> int:
        if cpu_layout.holds(self.codes):
            return self.shape[-1] // self.factors.shape[2]
        return layout.STEP // self.factors.shape[4]

    @property
    def mode(self) -> str:
        return "mxfp4" if self.factors.dtype == torch.uint8 else "affine"

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.factors.nbytes

    def _read(self, piece: tuple[slice, ...]) -> tuple[Tensor, Tensor]:
        """The plain codes and factors of a piece of [experts, rows]."""
        order, columns = cpu_layout if cpu_layout.holds(self.codes) else layout, self.shape[-1]
        codes, factors = order.read(self.codes, self.factors, *piece)
        return codes[:, :, :columns], factors[:, :, : columns // self.group_size]

    def _read_out(self, outs: list[Tensor], convert: Callable[[Tensor, Tensor], list[Tensor]]) -> None:
        rows, columns = self.shape[-2:]
        tile = 2 * self.codes.shape[3] if cpu_layout.holds(self.codes) else layout.TILE
        for plain, _ in () if self.codes.is_meta else layout.chunks(len(self.codes), rows, columns, tile, self.device):
            for out, piece in zip(outs, convert(*self._read(plain)), strict=True):
                _as_table(out)[plain] = piece

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense weights, computed in fp32 and rounded once."""
        checks.option("dtype", dtype, (*checks.FLOAT_DTYPES, torch.float64))
        dense = self.codes.new_empty(self.shape, dtype=dtype)
        self._read_out([dense], lambda codes, factors: [_decode(codes, factors)])
        return dense

    def to_mlx(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """MLX's `weight` (uint32), `scales` and `biases`, bit for bit. For mxfp4 the biases are None."""
        *outer, columns = self.shape
        words = self.codes.new_empty((*outer, columns * self.bits // 32), dtype=torch.int32)
        groups = *outer, columns // self.group_size
        parts = [self.factors.new_empty(groups) for _ in range(2 if self.mode == "affine" else 1)]
        self._read_out([words, *parts], lambda codes, factors: [affine.pack(codes, self.bits), *factors.unbind(-1)])
        return words.view(torch.uint32), parts[0], parts[1] if self.mode == "affine" else None

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """The same weights on `device`. They share memory with these if they are already there."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is a {type(device).__name__}; accepted: a torch.device, its name or its index")
        moved = self._derived(lambda tensor: tensor.to(device), self.shape, device)
        return moved if moved.device == self.device else moved.for_device()

    def _rearranged(self, order: Any) -> "PackedWeight":
        sizes = *(1, *self.shape)[-3:], self.bits, self.group_size, self.factors.dtype, self.device
        codes, factors = order.build(*sizes, self._read)
        return PackedWeight(codes, factors, self.shape)

    def tiled(self) -> "PackedWeight":
        """These weights in the order that GPU kernels read, on their own device. A copy, if they were in the CPU's."""
        return self._rearranged(layout) if cpu_layout.holds(self.codes) else self

    def for_device(self) -> "PackedWeight":
        """These weights in the order that their device reads fastest. A copy, if they were in another."""
        if self.is_placeholder or not cpu_layout.suits(self.device, self.factors.dtype):
            return self.tiled()
        return self if cpu_layout.holds(self.codes) else self._rearranged(cpu_layout)

    @classmethod
    def cat(cls, weights: Sequence["PackedWeight"]) -> "PackedWeight":
        """A copy with the rows of each in turn. They must agree in all but their number of rows."""
        kinds = {(w.shape[:-2], w.shape[-1], w.bits, w.group_size, w.factors.dtype, w.device) for w in weights}
        if len(kinds) != 1:
            raise ValueError(f"weights is {list(weights)}; accepted: one or more that differ only in their rows")
        first = weights[0]
        if any(cpu_layout.holds(w.codes) or w.shape[-2] % layout.TILE for w in weights):
            stored = [(w.view(torch.int32), s, b) for w, s, b in map(cls.to_mlx, weights)]
            parts: list[Any] = [None if part[0] is None else torch.cat(part, -2) for part in zip(*stored, strict=True)]
            return cls.from_mlx(parts[0], parts[1], parts[2], first.bits)
        shape = *first.shape[:-2], sum(w.shape[-2] for w in weights), first.shape[-1]
        codes, factors = (  # with more than four dimensions, a GPU would copy each tensor in a launch of its own
            torch.cat([each.flatten(2) for each in part], 2).unflatten(2, (-1, *part[0].shape[3:]))
            for part in ([w.codes for w in weights], [w.factors for w in weights])
        )
        return cls(codes, factors, shape)

    @property
    def is_placeholder(self) -> bool:
        """Whether this came from `zeros`, and so has no memory to write to."""
        return self.codes.stride(0) == 0

    def _derived(
        self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...], device: torch.device | str | int
    ) -> "PackedWeight":
        """A placeholder stays one, or modules that share it would load over each other."""
        if self.is_placeholder:
            codes, factors = (
                tensor[:1].expand((1, *shape)[-3], *tensor.shape[1:]) for tensor in (self.codes, self.factors)
            )
            return PackedWeight(_repeated_zeros(codes, device), _repeated_zeros(factors, device), shape)
        return PackedWeight(change(self.codes), change(self.factors), shape)

    def __getitem__(self, experts: int | slice | Tensor) -> "PackedWeight":
        """One expert's matrix, or a table of some experts. An int or a plain slice shares memory with this."""
        if len(self.shape) == 2:
            raise TypeError(f"weights of shape {list(self.shape)} have no experts to index")
        if isinstance(experts, int | numpy.integer) and not isinstance(experts, bool):
            return self._derived(lambda tensor: tensor[int(experts)][None], self.shape[1:], self.device)
        if not isinstance(experts, slice) and not (isinstance(experts, Tensor) and experts.dim() == 1):
            raise TypeError(f"the index is a {type(experts).__name__}; accepted: an int, a slice or a 1-D tensor")
        if (count := len(self.codes[:, 0, 0, 0, 0][experts])) == 0:
            raise ValueError("the index selects no expert; accepted: one or more")
        return self._derived(lambda tensor: tensor[experts].contiguous(), (count, *self.shape[1:]), self.device)

    def __getstate__(self) -> dict[str, Any]:
        weight, scales, biases = self.to_mlx()
        # Plain pickle cannot restore a uint32 tensor.
        return dict(weight=weight.view(torch.int32), scales=scales, biases=biases, bits=self.bits)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(PackedWeight.from_mlx(**state)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self._derived(Tensor.clone, self.shape, self.device)

    def __repr__(self) -> str:
        packing = f"bits={self.bits}, group_size={self.group_size}, mode={self.mode!r}"
        return f"PackedWeight(shape={list(self.shape)}, {packing}, device='{self.device}')"


def _read_packing(words: int, groups: int, bits: int | None, group_size: int | None, mode: str) -> tuple[int, int]:
    """The bits and the group size of rows with this many words and groups."""
    if bits is None and group_size is None:
        group_size = _default_group_size(mode)
    _check_packing(4 if bits is None else bits, 32 if group_size is None else group_size, mode)
    for width in (affine.BITS if mode == "affine" else (4,)) if bits is None else (bits,):
        for group in (affine.GROUP_SIZES if mode == "affine" else (32,)) if group_size is None else (group_size,):
            if width * group * groups == 32 * words:
                return width, group
    raise ValueError(
        f"weight has {words} words in a row and scales has {groups} groups, with bits={bits} and"
        f" group_size={group_size}; accepted: K * bits / 32 words and K / group_size groups"
    )


def check_weight(name: str, weight: PackedWeight, *dimensions: str) -> None:
    if not isinstance(weight, PackedWeight) or len(weight.shape) != len(dimensions):
        checks.instance(name, weight, PackedWeight, "a PackedWeight")
        checks.shape(name, weight, *dimensions)


def check_mlp_weights(gate: PackedWeight, up: PackedWeight, down: PackedWeight) -> None:
    check_weight("gate", gate, "E", "I", "H")
    experts, inner, hidden = gate.shape
    for name, weight, shape in ("up", up, gate.shape), ("down", down, (experts, hidden, inner)):
        if not isinstance(weight, PackedWeight) or weight.shape != shape:
            checks.instance(name, weight, PackedWeight, "a PackedWeight")
            checks.shape(name, weight, *shape)


def for_kernels(codes: Tensor, factors: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """A call's codes and factors in the order that GPU kernels read. A dry run needs only their shapes."""
    weight = PackedWeight(codes, factors, (len(codes), rows, columns))
    if dry_run.state.current and cpu_layout.holds(codes):
        return layout.allocate(len(codes), rows, columns, weight.bits, weight.group_size, factors.dtype, codes.device)
    weight = weight.tiled()
    return weight.codes, weight.factors


def check_storage(name: str, codes: Tensor, factors: Tensor, experts: int, rows: int, columns: int) -> None:
    if cpu_layout.holds(codes):
        return cpu_layout.check_storage(name, codes, factors, experts, rows, columns)
    blocks = experts, ceil_div(columns, layout.STEP), ceil_div(rows, layout.TILE)
    checks.dtype(f"{name}.codes", codes, (torch.int32,))
    checks.shape(f"{name}.codes", codes, *blocks, "bits", 64)
    checks.option(f"{name}.bits", codes.shape[3], affine.BITS)
    checks.dtype(f"{name}.factors", factors, (*checks.FLOAT_DTYPES, torch.uint8))
    checks.shape(f"{name}.factors", factors, *blocks, 8, "groups", 2, 1 if factors.dtype == torch.uint8 else 2)


torch.serialization.add_safe_globals([PackedWeight])
