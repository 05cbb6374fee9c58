"""From the pieces of a weight on disk to a dense or a packed tensor, a few rows at a time."""

import ctypes
import math
import platform
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright import moe
from fusewright.formats import affine
from fusewright.models.checkpoints import integers
from fusewright.models.checkpoints.shards import Stored
from fusewright.models.checkpoints.sources import Packing, Piece, Source

CPU_RUN, GPU_RUN = 2**19, 2**24  # weights at a time: few enough for a CPU's cache, or enough to keep a GPU busy


class Packed(NamedTuple):
    """A packed weight as MLX stores it."""

    weight: Tensor
    scales: Tensor
    biases: Tensor | None
    packing: Packing

    def arranged(self) -> moe.PackedWeight:
        if self.weight.is_cpu:
            _trim_heap()
        return moe.PackedWeight.from_mlx(self.weight, self.scales, self.biases, bits=self.packing.bits)


def _trim_heap() -> None:
    """glibc would keep the pages of freed temporaries that lie between the weights, which can double the memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _is_finite(part: Tensor) -> bool:
    if part.dtype == torch.uint8:  # MXFP4's scales, of which the largest code is NaN
        return not (part == 255).any()
    return not part.is_floating_point() or bool(part.isfinite().all())


def read_packed(source: Source, packing: Packing, device: torch.device) -> Packed:
    if matrices := [piece.foreign for piece in source.pieces if piece.foreign]:
        return Packed(*integers.read(matrices, source.shape, device), packing)

    def stacked(name: str) -> Tensor:
        parts: list[Stored] = [getattr(piece, name) for piece in source.pieces]
        dtype = torch.int32 if parts[0].dtype == torch.uint32 else parts[0].dtype
        table = torch.empty((*source.shape[:-1], parts[0].shape[-1]), dtype=dtype, device="cpu")
        for piece, part, place in zip(source.pieces, parts, table.view(len(parts), -1, table.shape[-1]), strict=True):
            part.read(place) if piece.is_run else place.copy_(piece.taken_from(part.read().view(dtype)))
            if not _is_finite(place):
                raise ValueError(f"{part} holds a value that is NaN or infinite")
        return table.to(device)

    biases = None if source.pieces[0].biases is None else stacked("biases")
    return Packed(stacked("weight"), stacked("scales"), biases, packing)


def pairs_to_halves(weight: Tensor | Packed, heads: int) -> Tensor | Packed:
    """Reorders each head's rows, so that rotating its halves does what rotating neighbours did."""

    def reordered(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2).contiguous()

    if isinstance(weight, Tensor):
        return reordered(weight)
    biases = None if weight.biases is None else reordered(weight.biases)
    return Packed(reordered(weight.weight), reordered(weight.scales), biases, weight.packing)


def _run_length(columns: int, device: torch.device) -> int:
    return max((CPU_RUN if device.type == "cpu" else GPU_RUN) // max(columns, 1), 1)


def _rows(piece: Piece, rows: slice, device: torch.device) -> Tensor:
    values = piece.weight[rows].read().to(device)
    if piece.block is None or piece.scales is None:
        return values
    (height, width), (count, columns) = piece.block, values.shape
    scales = piece.scales.read().float()[torch.arange(rows.start, rows.start + count, device="cpu") // height]
    return values.float() * scales.to(device).repeat_interleave(width, 1)[:, :columns]


def _runs(piece: Piece, device: torch.device) -> Iterable[Tensor]:
    length, *rest = piece.weight.shape
    if piece.is_run:
        step = _run_length(math.prod(rest), device)
        return (_rows(piece, slice(first, first + step), device) for first in range(0, length, step))
    matrix = piece.taken_from(_rows(piece, slice(0, length), device))  # one expert's, so it is small
    return matrix.contiguous().split(_run_length(math.prod(matrix.shape[1:]), device))


def dense_runs(source: Source, dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """Runs along the first axis of each piece."""
    for piece in source.pieces:
        for run in _runs(piece, device):
            run = run.to(dtype)
            if run.numel() and not torch.stack(run.aminmax()).isfinite().all():
                raise ValueError(f"{piece.weight} holds a value that is NaN or infinite in {dtype}")
            yield run


def read_dense(source: Source, dtype: torch.dtype, device: torch.device) -> Tensor:
    dense, filled = torch.empty(source.shape, dtype=dtype, device=device), 0
    for run in dense_runs(source, dtype, device):
        dense.view(-1)[filled : filled + run.numel()] = run.flatten()
        filled += run.numel()
    return dense


def quantize(
    runs: Iterable[Tensor], shape: tuple[int, ...], packing: Packing, dtype: torch.dtype, device: torch.device,
    importance: Tensor | None = None,
) -> Packed:  # fmt: skip
    """`runs` are all the rows [count, columns] of a weight, in order. `importance` is [experts or 1, columns]."""
    *outer, columns = shape
    weight = torch.empty((*outer, columns * packing.bits // 32), dtype=torch.int32, device=device)
    scales, biases = (weight.new_empty((*outer, columns // packing.group_size), dtype=dtype) for _ in range(2))
    filled, importance = 0, None if importance is None else importance.to(device)
    for run in runs:
        own = importance
        if importance is not None and len(importance) > 1:
            own = importance[torch.arange(filled, filled + len(run), device=device) // outer[-1]]
        codes, *factors = affine.encode(run, packing.bits, packing.group_size, own)
        for out, part in zip((weight, scales, biases), (affine.pack(codes, packing.bits), *factors), strict=True):
            out.flatten(0, -2)[filled : filled + len(run)] = part
        filled += len(run)
    return Packed(weight, scales, biases, packing)


def quantize_tensor(dense: Tensor, packing: Packing, importance: Tensor | None = None) -> Packed:
    runs = dense.flatten(0, -2).split(_run_length(dense.shape[-1], dense.device))
    return quantize(runs, dense.shape, packing, dense.dtype, dense.device, importance)
