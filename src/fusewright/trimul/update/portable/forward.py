"""The first and last stages. A program takes one tile of pairs, and streams the weights past it.

A tile that fits is standardised once and held on the chip. A larger one is read again from the cache for each block of
results.
"""

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_wait
from fusewright.trimul.update.packing import A_GATE_UNIT, GATE_UNIT, OUT_EPS, OUT_UNIT
from fusewright.trimul.update.portable import views
from fusewright.trimul.update.tiles import locate


@triton.jit
def _multiply(sums, values, matrix, rows, channels, PADDED: tl.constexpr):
    """sums + values · matrix[rows, channels]ᵀ."""
    weights = tl.load(matrix + rows[None, :] * PADDED + channels[:, None])
    return tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")


@triton.jit
def _prepare(view, pairs, centres, eps, matrix, WIDTH: tl.constexpr, DEPTH: tl.constexpr, HELD: tl.constexpr):
    """For `_project`: the standardised tile if it is held, and otherwise its statistics."""
    if HELD:
        return views.hold_standardised(view, pairs, centres, eps, matrix.dtype.element_ty, WIDTH, DEPTH)
    else:
        return views.moments(view, pairs, centres, eps, WIDTH, DEPTH)


@triton.jit
def _project(
    view, pairs, prepared, matrix, rows,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, DEPTH: tl.constexpr, HELD: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros([pairs.columns.shape[0], rows.shape[0]], tl.float32)
    if HELD:
        for part in tl.static_range(len(prepared)):
            sums = _multiply(sums, prepared[part], matrix, rows, part * DEPTH + tl.arange(0, DEPTH), PADDED)
    else:
        for start in range(0, WIDTH, DEPTH):
            channels = start + tl.arange(0, DEPTH)
            values = views.load_standardised(view, pairs, channels, prepared, WIDTH)
            sums = _multiply(sums, values, matrix, rows, channels, PADDED)
    return sums


@triton.jit
def _gate(sums, vectors, rows, unit):
    return tl.sigmoid(2 * (sums * tl.load(unit) + tl.load(vectors + rows)[None, :]))


@triton.jit(do_not_specialize=["first_side", "batch", "rows", "length", "across"])
def trimul_project(
    packed, pair, mask, planes, first_side, batch, rows, length, padded_rows, padded_length, across, eps,
    W: tl.constexpr, SIDES: tl.constexpr, PAIRS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
    HELD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tile = locate(tl.program_id(0), tl.cast(padded_rows, tl.int32), across, PAIRS)
    pairs, padded = views.pairs_of(tile, rows, length, PAIRS), views.pairs_of(tile, padded_rows, padded_length, PAIRS)
    x = _prepare(pair, pairs, packed.vectors + W.centres, eps, packed.inner, W.dim, DEPTH, HELD)
    factors = views.load_mask(mask, pairs, length)
    for first in range(0, SIDES * W.padded_hidden, CHANNELS):
        side = tl.cast(first, tl.int32) // W.padded_hidden
        channels = tl.arange(0, CHANNELS) + first - side * W.padded_hidden
        own = (first_side + side) * 2 * W.padded_hidden + channels
        if HELD:
            values = _project(pair, pairs, x, packed.inner, own, W.dim, W.padded_dim, DEPTH, HELD)
            logits = _project(pair, pairs, x, packed.inner, own + W.padded_hidden, W.dim, W.padded_dim, DEPTH, HELD)
        else:
            values, logits = tl.zeros([PAIRS, CHANNELS], tl.float32), tl.zeros([PAIRS, CHANNELS], tl.float32)
            for start in range(0, W.dim, DEPTH):
                depths = start + tl.arange(0, DEPTH)
                part = views.load_standardised(pair, pairs, depths, x, W.dim)
                values = _multiply(values, part, packed.inner, own, depths, W.padded_dim)
                logits = _multiply(logits, part, packed.inner, own + W.padded_hidden, depths, W.padded_dim)
        unit = packed.vectors + W.scalars + A_GATE_UNIT + first_side + side
        values += tl.load(packed.vectors + own)[None, :]
        values *= _gate(logits, packed.vectors, own + W.padded_hidden, unit) * factors[:, None]
        target = views.Pairs(padded.batch + side * batch, padded.row, padded.columns, padded.inside)
        views.store(planes, target, channels, values, W.hidden)


@triton.jit(do_not_specialize=["rows", "length", "across"])
def trimul_finish(
    packed, pair, t, out, rows, length, padded_length, across, eps,
    W: tl.constexpr, RESIDUAL: tl.constexpr, PAIRS: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr,
    HELD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tile = locate(tl.program_id(0), rows, across, PAIRS)
    pairs, padded = views.pairs_of(tile, rows, length, PAIRS), views.pairs_of(tile, rows, padded_length, PAIRS)
    inner, outer, vectors, scalars = packed.inner, packed.outer, packed.vectors, packed.vectors + W.scalars
    x = _prepare(pair, pairs, vectors + W.centres, eps, inner, W.dim, DEPTH, HELD)
    if outer.dtype.element_ty.is_fp16():
        t_eps = tl.load(vectors + W.end + tile.batch)
    else:
        t_eps = tl.load(scalars + OUT_EPS)
    if W.hidden_gate and HELD:  # in fp32, since it is gated before it is rounded
        y = _prepare(t, padded, vectors + W.t_centres, t_eps, vectors, W.hidden, CHANNELS, HELD)
    else:
        y = _prepare(t, padded, vectors + W.t_centres, t_eps, outer, W.hidden, DEPTH, HELD)

    mixed = ()
    if W.hidden_gate:
        for block in tl.static_range((W.hidden + CHANNELS - 1) // CHANNELS):
            own = tl.arange(0, CHANNELS) + block * CHANNELS
            logits = _project(pair, pairs, x, inner, own + W.gate_row, W.dim, W.padded_dim, DEPTH, HELD)
            gain, shift = tl.load(vectors + W.norm_row + own), tl.load(vectors + W.norm_row + W.padded_hidden + own)
            standard = y[block] if HELD else views.load_standardised(t, padded, own, y, W.hidden)
            normed = standard * gain[None, :] + shift[None, :]
            normed *= _gate(logits, vectors, own + W.gate_row, scalars + GATE_UNIT)
            mixed += (normed.to(outer.dtype.element_ty),)

    for start in tl.range(0, W.dim, CHANNELS, num_stages=None if HELD else 1):
        channels = start + tl.arange(0, CHANNELS)
        if W.hidden_gate:
            values = tl.zeros([PAIRS, CHANNELS], tl.float32)
            for part in tl.static_range(len(mixed)):
                depths = tl.arange(0, CHANNELS) + part * CHANNELS
                values = _multiply(values, mixed[part], outer, channels, depths, W.padded_hidden)
        else:
            values = _project(t, padded, y, outer, channels, W.hidden, W.padded_hidden, DEPTH, HELD)
        values = values * tl.load(scalars + OUT_UNIT) + tl.load(vectors + W.outer_row + channels)[None, :]
        if not W.hidden_gate:
            sums = _project(pair, pairs, x, inner, channels + W.gate_row, W.dim, W.padded_dim, DEPTH, HELD)
            values *= _gate(sums, vectors, channels + W.gate_row, scalars + GATE_UNIT)
        if RESIDUAL:
            values += views.load(pair, pairs, channels, W.dim)
        views.store(out, pairs, channels, values, W.dim)
