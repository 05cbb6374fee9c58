"""Tiles of [pairs, channels], read from and written to tensors of either order."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusewright.trimul.update.tiles import PITCH, outer_strides


class View(NamedTuple):
    """A tensor as [batch, rows, pairs, channels]."""

    start: Any
    batch_stride: Any
    row_stride: Any
    pair_stride: Any
    channel_stride: Any


def of_pair(tensor: torch.Tensor) -> View:
    return View(tensor, *outer_strides(tensor), 1)  # type: ignore[call-arg]


def of_planes(tensor: torch.Tensor) -> View:
    batch_stride, channel_stride, row_stride = outer_strides(tensor)
    return View(tensor, batch_stride, row_stride, 1, channel_stride)


class Pairs(NamedTuple):
    """Those of one tile."""

    batch: Any
    row: Any
    columns: Any
    inside: Any


@triton.jit
def pairs_of(tile, rows, length, PAIRS: tl.constexpr):
    columns = tile.column + tl.arange(0, PAIRS)
    return Pairs(tile.batch.to(tl.int64), tile.row.to(tl.int64), columns, (columns < length) & (tile.row < rows))


@triton.jit
def _pointers(view, pairs, channels):
    start = view.start + pairs.batch * view.batch_stride + pairs.row * view.row_stride
    return (
        start
        + pairs.columns.to(tl.int64)[:, None] * view.pair_stride
        + channels.to(tl.int64)[None, :] * view.channel_stride
    )


@triton.jit
def load(view, pairs, channels, WIDTH: tl.constexpr):
    """In fp32, with zeros outside the tensor."""
    inside = pairs.inside[:, None] & (channels < WIDTH)[None, :]
    return tl.load(_pointers(view, pairs, channels), inside, 0.0).to(tl.float32)


@triton.jit
def store(view, pairs, channels, values, WIDTH: tl.constexpr):
    inside = pairs.inside[:, None] & (channels < WIDTH)[None, :]
    tl.store(_pointers(view, pairs, channels), values.to(view.start.dtype.element_ty), inside)


@triton.jit
def load_mask(mask, pairs, length):
    """From the packed mask, if there is one. Pairs outside the tensor get 0."""
    if mask is None:
        return pairs.inside.to(tl.float32)
    else:
        start = (pairs.batch * length + pairs.row) * (tl.cdiv(length, PITCH) * PITCH)
        return tl.load(mask + start + pairs.columns, pairs.inside, 0.0)


@triton.jit
def moments(view, pairs, centres, eps, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """For `load_standardised`: the mean of each pair's channels, the reciprocal of their deviation, and `centres`."""
    sums = tl.zeros([pairs.columns.shape[0], STEP], tl.float32)
    for start in range(0, WIDTH, STEP):
        sums += load(view, pairs, start + tl.arange(0, STEP), WIDTH)
    mean, squares = tl.sum(sums, 1) / WIDTH, tl.zeros_like(sums)
    for start in range(0, WIDTH, STEP):
        channels = start + tl.arange(0, STEP)
        centred = tl.where((channels < WIDTH)[None, :], load(view, pairs, channels, WIDTH) - mean[:, None], 0.0)
        squares += centred * centred
    return mean, tl.rsqrt(tl.sum(squares, 1) / WIDTH + eps), centres


@triton.jit
def hold_standardised(view, pairs, centres, eps, dtype: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr):
    """What `load_standardised` gives, rounded to `dtype`, for every STEP channels. It reads each value once."""
    parts, sums = (), tl.zeros([pairs.columns.shape[0], STEP], tl.float32)
    for start in tl.static_range(0, WIDTH, STEP):
        parts += (load(view, pairs, start + tl.arange(0, STEP), WIDTH),)  # type: ignore[assignment]
        sums += parts[start // STEP]
    mean, centred, squares = tl.sum(sums, 1) / WIDTH, (), tl.zeros_like(sums)
    for part in tl.static_range(len(parts)):
        inside = (part * STEP + tl.arange(0, STEP) < WIDTH)[None, :]
        centred += (tl.where(inside, parts[part] - mean[:, None], 0.0),)  # type: ignore[assignment]
        squares += centred[part] * centred[part]
    reciprocal, held = tl.rsqrt(tl.sum(squares, 1) / WIDTH + eps), ()
    for part in tl.static_range(len(parts)):
        channels = part * STEP + tl.arange(0, STEP)
        values = centred[part] * reciprocal[:, None] - tl.load(centres + channels)[None, :]
        held += (tl.where((channels < WIDTH)[None, :], values, 0.0).to(dtype),)  # type: ignore[assignment]
    return held


@triton.jit
def load_standardised(view, pairs, channels, statistics, WIDTH: tl.constexpr):
    values = (load(view, pairs, channels, WIDTH) - statistics[0][:, None]) * statistics[1][:, None]
    return tl.where((channels < WIDTH)[None, :], values - tl.load(statistics[2] + channels)[None, :], 0.0)
