"""The gradients of q and k, and the dot products that give those of the gates.

A program has one chunk of the queries, or of the keys, of one key head, and sums over its value heads. It reaches the
rest of the tile by scores, and other tiles by the state before the tile or the gradient of the state after it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk.backward import common
from fusewright.gdn.chunk.backward.common import CHUNK, TILE, load_tokens, tile_at, token_pointers
from fusewright.gdn.chunk.common import L2NORM_EPS

STEP = tl.constexpr(64)  # columns of k or v at a time. Whole keys would not fit the registers


class Place(NamedTuple):
    row: Any  # this and the next are the tile's
    count: Any
    start: Any  # of the program's chunk, in the tile
    column: Any  # the first of the keys'
    key_head: Any
    head: Any
    levels: Any
    dots: Any


@triton.jit
def _keys(tensor, place, start, SPEC: tl.constexpr):
    columns = place.column + tl.arange(0, STEP)
    return load_tokens(tensor, place.row + start, place.count - start, place.key_head, columns, SPEC.key_dim)


@triton.jit
def _values(tensor, place, start, column, SPEC: tl.constexpr):
    columns = column + tl.arange(0, STEP)
    return load_tokens(tensor, place.row + start, place.count - start, place.head, columns, SPEC.value_dim)


@triton.jit
def _level(place, ROW: tl.constexpr, start):
    return tl.load(place.levels + ROW * TILE + start + tl.arange(0, CHUNK))


@triton.jit
def _add_dot(place, ROW: tl.constexpr, products):
    pointers = place.dots + ROW * TILE + place.start + tl.arange(0, CHUNK)
    sums = tl.load(pointers, place.column > 0, 0.0) + tl.sum(products, 1)
    tl.debug_barrier()  # several threads load each sum, and one stores it
    tl.store(pointers, sums)


@triton.jit
def _through_state(tensor, state, place, SPEC: tl.constexpr):
    total, columns = tl.zeros([CHUNK, STEP], tl.float32), place.column + tl.arange(0, STEP)[None, :]
    for column in range(0, SPEC.value_dim, STEP):
        rows = column + tl.arange(0, STEP)[:, None]
        part = tl.load(state + rows * SPEC.key_dim + columns, (rows < SPEC.value_dim) & (columns < SPEC.key_dim), 0.0)
        total = tl.dot(_values(tensor, place, place.start, column, SPEC), part, total)
    return total


@triton.jit
def _scores(left, right, place, other, SPEC: tl.constexpr):
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    for column in range(0, SPEC.value_dim, STEP):
        own = _values(left, place, place.start, column, SPEC)
        scores = tl.dot(own, _values(right, place, other, column, SPEC).T, scores)
    return scores


@triton.jit
def _add(total, scores, vectors, is_other_chunk):
    total = tl.dot(scores.to(vectors.dtype), vectors, total)
    if vectors.dtype == tl.bfloat16:
        if is_other_chunk:  # also what that rounding lost, so that a tile is as accurate as a chunk
            total = tl.dot((scores - scores.to(tl.bfloat16)).to(tl.bfloat16), vectors, total)
    return total


@triton.jit
def _reads(upstream, errors, k, state, place, KEYS: tl.constexpr, SPEC: tl.constexpr):
    """The gradient of the queries, or that of the keys where they read the state."""
    SIGN: tl.constexpr = -1.0 if KEYS else SPEC.sign
    levels = _level(place, common.KEY_LEVEL if KEYS else common.QUERY_LEVEL, place.start)[:, None]
    total = _through_state(upstream, state, place, SPEC) * (tl.exp2(levels) * SIGN)
    for other in range(0, place.start + 1, CHUNK):
        scores = _scores(upstream, errors, place, other, SPEC)
        ahead = (place.start + tl.arange(0, CHUNK))[:, None] - (other + tl.arange(0, CHUNK))[None, :]
        if KEYS:
            if (other == place.start) & (place.column == 0):
                _add_dot(place, common.ERROR_DOT, tl.where(ahead == 0, scores, 0.0))
        scores *= tl.exp2(levels - _level(place, common.WRITE_LEVEL, other)[None, :])
        scores *= _level(place, common.POWER, other)[None, :] * SIGN
        scores = tl.where(ahead >= (1 if KEYS else 0), scores, 0.0)
        total = _add(total, scores, _keys(k, place, other, SPEC), other != place.start)
    return total


@triton.jit
def _add_writes(total, errors, upstream, readers, place, KEYS: tl.constexpr, SPEC: tl.constexpr):
    """The scores of `_reads`, transposed. They must round alike, so that they cancel in the gradient of g."""
    for other in range(place.start, place.count, CHUNK):
        scores = _scores(errors, upstream, place, other, SPEC)
        ahead = (other + tl.arange(0, CHUNK))[None, :] - (place.start + tl.arange(0, CHUNK))[:, None]
        levels = _level(place, common.KEY_LEVEL if KEYS else common.QUERY_LEVEL, other)[None, :]
        scores *= tl.exp2(levels - _level(place, common.WRITE_LEVEL, place.start)[:, None])
        scores *= -1.0 if KEYS else SPEC.sign
        scores = tl.where(ahead >= (1 if KEYS else 0), scores, 0.0)
        total = _add(total, scores, _keys(readers, place, other, SPEC), other != place.start)
    return total


@triton.jit
def _store_state_dot(state, d_state, place, SPEC: tl.constexpr):
    SIZE: tl.constexpr = SPEC.value_dim * SPEC.key_dim
    sums, places = tl.zeros([TILE, 8], tl.float32), tl.arange(0, TILE)[:, None] * 8 + tl.arange(0, 8)[None, :]
    for first in range(0, SIZE, 8 * TILE):
        inside = first + places < SIZE
        part = tl.load(state + first + places, inside, 0.0).to(tl.float32)
        sums += part * tl.load(d_state + first + places, inside, 0.0).to(tl.float32)
    tl.store(place.dots + common.STATE_DOT * TILE + tl.arange(0, TILE), tl.sum(sums, 1))


@triton.jit
def _gradient(tensors, arrays, slot, place, KEYS: tl.constexpr, SPEC: tl.constexpr):
    """Of the place's columns."""
    q, k, errors, dv, d_out = tensors
    states, d_states, last_levels = arrays
    GROUP: tl.constexpr = SPEC.heads // SPEC.key_heads
    vectors, total = k if KEYS else q, tl.zeros([CHUNK, STEP], tl.float32)
    for member in tl.range(GROUP, disable_licm=True):  # hoisted addresses would spill
        head = place.key_head * GROUP + member
        entry = slot.to(tl.int64) * SPEC.heads + head
        levels, dots = place.levels + entry * 4 * TILE, place.dots + entry * common.DOTS * TILE
        own = Place(place.row, place.count, place.start, place.column, place.key_head, head, levels, dots)
        offset = entry * SPEC.value_dim * SPEC.key_dim
        part = _reads(dv if KEYS else d_out, errors, k, states + offset, own, KEYS, SPEC)
        _add_dot(own, common.READ_DOT if KEYS else common.QUERY_DOT, part * _keys(vectors, own, own.start, SPEC))
        total += part
        if KEYS:
            part = _through_state(errors, d_states + offset, own, SPEC)
            part *= tl.exp2(tl.load(last_levels + entry) - _level(own, common.WRITE_LEVEL, own.start))[:, None]
            _add_dot(own, common.LATER_DOT, part * _keys(k, own, own.start, SPEC))
            part = _add_writes(part, errors, d_out, q, own, False, SPEC)
            part = _add_writes(part, errors, dv, k, own, True, SPEC)
            _add_dot(own, common.WRITE_DOT, part * _keys(k, own, own.start, SPEC))
            total += part * _level(own, common.POWER, own.start)[:, None]
        elif (own.start == 0) & (own.column == 0):
            _store_state_dot(states + offset, d_states + offset, own, SPEC)
    return total


@triton.jit
def _store(target, values, place, columns, SPEC: tl.constexpr):
    inside = (place.start + tl.arange(0, CHUNK) < place.count)[:, None] & (columns < SPEC.key_dim)[None, :]
    tl.store(token_pointers(target, place.row + place.start, place.key_head)[:, None] + columns, values, inside)


@triton.jit
def _chunk(tensors, arrays, target, slot, place, KEYS: tl.constexpr, SPEC: tl.constexpr):
    """An l2norm takes away the part of the gradient that lies along the vector, which needs all its columns."""
    vectors, along, squares = tensors[1 if KEYS else 0], tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for column in tl.range(0, SPEC.key_dim, STEP, disable_licm=True):
        own = Place(place.row, place.count, place.start, column, place.key_head, place.head, place.levels, place.dots)
        gradient = _gradient(tensors, arrays, slot, own, KEYS, SPEC)
        _store(target, gradient, own, column + tl.arange(0, STEP), SPEC)
        if SPEC.l2norm:
            wide = _keys(vectors, own, own.start, SPEC).to(tl.float32)
            along, squares = along + tl.sum(wide * gradient, 1), squares + tl.sum(wide * wide, 1)
        tl.debug_barrier()  # other threads read what these have stored
    if SPEC.l2norm:
        for column in range(0, SPEC.key_dim, STEP):
            row, count, columns = place.row + place.start, place.count - place.start, column + tl.arange(0, STEP)
            stored = load_tokens(target, row, count, place.key_head, columns, SPEC.key_dim)
            wide = load_tokens(vectors, row, count, place.key_head, columns, SPEC.key_dim).to(tl.float32)
            _store(target, stored - wide * (along / (squares + L2NORM_EPS))[:, None], place, columns, SPEC)


@triton.jit(do_not_specialize=["tokens"])
def gdn_backward_qk(tensors, states, d_states, levels, last_levels, dq, dk, dots, table, tokens, SPEC: tl.constexpr):
    """`tensors` has q, k, the errors, dv and the output's gradient. A tile's four programs are neighbours, for L2."""
    pdl_wait(SPEC.pdl)
    pdl_launch_dependents(SPEC.pdl)
    item, start = tl.program_id(0) // 4, tl.program_id(0) % 2 * CHUNK
    slot, key_head = item // SPEC.key_heads, item % SPEC.key_heads
    row, count = tile_at(table, slot, tokens)
    place = Place(row, count, start, start * 0, key_head, key_head, levels, dots)
    if start < count:
        if tl.program_id(0) % 4 < 2:
            _chunk(tensors, (states, d_states, last_levels), dk, slot, place, True, SPEC)
        else:
            _chunk(tensors, (states, d_states, last_levels), dq, slot, place, False, SPEC)
