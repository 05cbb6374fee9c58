"""All that lies between a grouped-query layer's projections and its attention.

A program has ROWS heads of q, of k or of v, numbered through heads and then tokens. It holds a head as three tiles: the
first and the second members of the rotated pairs, and the columns that are not rotated.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusewright.attention import kv_cache
from fusewright.attention.append.api import Append
from fusewright.device import rope
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.prefetch import prefetch_l2
from fusewright.formats.device import encode_e4m3
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target


@triton.constexpr_function
def _block(size):
    return 1 << (max(size, 1) - 1).bit_length()


@triton.jit
def _rows(program, tokens, HEADS: tl.constexpr, ROWS: tl.constexpr):
    """The token and the head of each row, and whether it exists: [ROWS, 1] each."""
    first = program.to(tl.int64) * ROWS
    head = (first % HEADS).to(tl.int32) + tl.arange(0, ROWS)[:, None]
    token = first // HEADS + head // HEADS
    return token, (head % HEADS).to(tl.int64), token < tokens


@triton.jit
def _transform(
    heads, live, weight, position, cos_sin, table_rows, weight_offset, eps,
    NORM: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, STYLE: tl.constexpr,
):  # fmt: skip
    """The three tiles in fp32. One that has no columns is zeros."""
    BLOCK: tl.constexpr = _block(PAIRS)
    REST: tl.constexpr = _block(DIM - 2 * PAIRS)
    zeros = tl.zeros(live.shape, tl.float32)
    first, second, rest = zeros, zeros, zeros
    if PAIRS:
        first, second = rope.load_pairs(heads, 1, live, PAIRS, BLOCK, STYLE)
        first, second = first.to(tl.float32), second.to(tl.float32)
        cos, sin = rope.load_angles(cos_sin, position, table_rows, 2 * PAIRS, 1, PAIRS, BLOCK)
    if DIM > 2 * PAIRS:
        rest = rope.load_columns(heads, 1, live, 2 * PAIRS, REST, DIM).to(tl.float32)
    if NORM:
        squares = tl.sum(first * first + second * second, 1, keep_dims=True) + tl.sum(rest * rest, 1, keep_dims=True)
        factor = tl.rsqrt(squares * (1.0 / DIM) + eps)
        first, second, rest = first * factor, second * factor, rest * factor
    if weight is not None:
        gains = weight + tl.zeros(live.shape, tl.int32)
        if PAIRS:
            first_gains, second_gains = rope.load_pairs(gains, 1, True, PAIRS, BLOCK, STYLE)
            first *= first_gains.to(tl.float32) + weight_offset
            second *= second_gains.to(tl.float32) + weight_offset
        if DIM > 2 * PAIRS:
            rest *= rope.load_columns(gains, 1, True, 2 * PAIRS, REST, DIM).to(tl.float32) + weight_offset
    if PAIRS:
        first, second = rope.rotate_pairs(first, second, cos, sin)
    return first, second, rest


@triton.jit
def _store(heads, stride, live, first, second, rest, DIM: tl.constexpr, PAIRS: tl.constexpr, STYLE: tl.constexpr):
    if PAIRS:
        rope.store_pairs(heads, stride, first, second, live, PAIRS, STYLE)
    if DIM > 2 * PAIRS:
        rope.store_columns(heads, stride, rest, live, 2 * PAIRS, DIM)


@triton.jit
def _key_or_value(
    x, out, cache, scale, weight, strides, program, tokens, slots, positions, cos_sin, sizes, weight_offset, eps,
    NORM: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, STYLE: tl.constexpr,
    RING: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr, CACHE_UNIT: tl.constexpr, CONVERTS_FP8: tl.constexpr,
):  # fmt: skip
    x_token, x_head, cache_page, cache_row, cache_head, cache_column, scale_stride = strides
    table_rows, pages, page_size = sizes
    token, head, live = _rows(program, tokens, KV_HEADS, ROWS)
    position = 0
    if PAIRS or RING:
        position = tl.load(positions + token, live, other=0).to(tl.int64)
    if cache is not None:
        slot = tl.load(slots + token, live, other=-1)
    heads = x + (token * x_token + head * x_head) * UNIT
    first, second, rest = _transform(
        heads, live, weight, position, cos_sin, table_rows, weight_offset, eps, NORM, DIM, PAIRS, STYLE
    )
    first, second, rest = first.to(x.dtype.element_ty), second.to(x.dtype.element_ty), rest.to(x.dtype.element_ty)
    if out is not None:
        _store(out + (token * KV_HEADS + head) * DIM, 1, live, first, second, rest, DIM, PAIRS, STYLE)
    if cache is not None:
        page, row = slot // page_size, slot % page_size
        kept = (slot >= 0) & (page < pages)
        if RING:
            row, kept = position % page_size, kept & (position >= 0)
        if cache.dtype.element_ty == tl.uint8:
            inverse = 1.0
            if scale is not None:
                inverse = tl.div_rn(1.0, tl.load(scale + head * scale_stride))
            first = encode_e4m3(first.to(tl.float32) * inverse, CONVERTS_FP8)
            second = encode_e4m3(second.to(tl.float32) * inverse, CONVERTS_FP8)
            rest = encode_e4m3(rest.to(tl.float32) * inverse, CONVERTS_FP8)
        offsets = page.to(tl.int64) * cache_page + row.to(tl.int64) * cache_row + head * cache_head
        _store(cache + offsets * CACHE_UNIT, cache_column, kept, first, second, rest, DIM, PAIRS, STYLE)


@triton.jit
def _prefetch_angles(
    program, tokens, slots, positions, cos_sin, table_rows, HEADS: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr
):
    """A layer's weights push these out of L2. The position is a guess, which passes by L1 to leave nothing stale."""
    token, columns = program * ROWS // HEADS, tl.arange(0, 32) * 8
    position = tl.load(positions + token, token < tokens, other=-1, cache_modifier=".cg").to(tl.int64)
    inside = (position >= 0) & (position < table_rows) & (columns < 2 * PAIRS)
    prefetch_l2(cos_sin + position * (2 * PAIRS) + columns, inside)
    if slots is not None:
        prefetch_l2(slots + token + columns, (columns == 0) & (token < tokens))


@triton.jit(
    do_not_specialize=[
        "tokens", "q_programs", "k_programs", "table_rows", "scale_rows", "pages", "page_size", "q_token", "q_head",
        "k_token", "k_head", "v_token", "v_head", "k_cache_page", "k_cache_row", "k_cache_head", "v_cache_page",
        "v_cache_row", "v_cache_head", "k_scale_stride", "v_scale_stride",
    ],
    do_not_specialize_on_alignment=["slots", "positions", "q_scales", "k_scale", "v_scale"],
)  # fmt: skip
def rotate_and_append(
    q, k, v, k_cache, v_cache, slots, positions, cos_sin, q_weight, k_weight, q_scales, k_scale, v_scale,
    new_q, new_k, new_v, tokens, q_programs, k_programs, table_rows, scale_rows, pages, page_size, weight_offset, eps,
    q_token, q_head, k_token, k_head, v_token, v_head, k_cache_page, k_cache_row, k_cache_head, k_column,
    v_cache_page, v_cache_row, v_cache_head, v_column, k_scale_stride, v_scale_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, STYLE: tl.constexpr,
    NORM_V: tl.constexpr, RING: tl.constexpr, ROWS: tl.constexpr, UNIT: tl.constexpr, CACHE_UNIT: tl.constexpr,
    CONVERTS_FP8: tl.constexpr, PDL: tl.constexpr, GUESSES: tl.constexpr,
):  # fmt: skip
    program, sizes = tl.program_id(0), (table_rows, pages, page_size)
    pdl_launch_dependents(PDL)  # at once, so that attention can ask for its keys while the projection still runs
    if PDL:
        lines = tl.arange(0, 32) * 32
        if q_weight is not None:
            prefetch_l2(q_weight + lines, (lines < DIM) & (program == 0))
        if k_weight is not None:
            prefetch_l2(k_weight + lines, (lines < DIM) & (program == 0))
    if GUESSES and program < q_programs:
        _prefetch_angles(program, tokens, slots, positions, cos_sin, table_rows, HEADS, PAIRS, ROWS)
    pdl_wait(PDL)

    if program < q_programs:
        token, head, live = _rows(program, tokens, HEADS, ROWS)
        position, factor = 0, tl.full([ROWS, 1], 1.0, tl.float32)
        if positions is not None:
            position = tl.load(positions + token, live, other=0).to(tl.int64)
        if q_scales is not None:
            inside = (position >= 0) & (position < scale_rows)
            factor = tl.load(q_scales + position, inside, other=float("nan")).to(tl.float32)
        if PAIRS or RING:
            factor = tl.where((position >= 0) & ((position < table_rows) | (PAIRS == 0)), factor, float("nan"))
        if slots is not None:
            slot = tl.load(slots + token, live, other=-1)
            factor = tl.where((slot >= -1) & (slot < pages.to(tl.int64) * page_size), factor, float("nan"))
        first, second, rest = _transform(
            q + (token * q_token + head * q_head) * UNIT, live, q_weight, position, cos_sin, table_rows, weight_offset,
            eps, q_weight is not None, DIM, PAIRS, STYLE,
        )  # fmt: skip
        heads = new_q + (token * HEADS + head) * DIM
        _store(heads, 1, live, first * factor, second * factor, rest * factor, DIM, PAIRS, STYLE)
    elif KV_HEADS:
        if program < q_programs + k_programs:
            _key_or_value(
                k, new_k, k_cache, k_scale, k_weight,
                (k_token, k_head, k_cache_page, k_cache_row, k_cache_head, k_column, k_scale_stride),
                program - q_programs, tokens, slots, positions, cos_sin, sizes, weight_offset, eps,
                k_weight is not None, KV_HEADS, DIM, PAIRS, STYLE, RING, ROWS, UNIT, CACHE_UNIT, CONVERTS_FP8,
            )  # fmt: skip
        else:
            _key_or_value(
                v, new_v, v_cache, v_scale, None,
                (v_token, v_head, v_cache_page, v_cache_row, v_cache_head, v_column, v_scale_stride),
                program - q_programs - k_programs, tokens, slots, positions, cos_sin, sizes, weight_offset, eps,
                NORM_V, KV_HEADS, DIM, 0, STYLE, RING, ROWS, UNIT, CACHE_UNIT, CONVERTS_FP8,
            )  # fmt: skip


class Config(NamedTuple):
    rows: int  # heads
    num_warps: int


def unsupported(call: Append, target: Target) -> str | None:
    return None


def choose(call: Append, target: Target) -> Config:
    """A thread has 16 columns. A step's few heads spread over many SMs, a warp on each."""
    tokens, heads, dim = call.q.shape
    num_warps = 1 if tokens * heads * dim <= 4096 * target.num_sms else 4
    return Config(num_warps * 512 // padded(dim, 16), num_warps)


def build(plan: Plan, call: Append, config: Config) -> None:
    (tokens, heads, dim), target = call.q.shape, plan.target
    q, k, v = (x if x is None or x.stride(2) == 1 else plan.copy(x) for x in (call.q, call.k, call.v))
    caches = [x if x is None else kv_cache.as_stored(x) for x in (call.k_cache, call.v_cache)]
    pages, page_size = (0, 0) if call.k_cache is None else call.k_cache.shape[:2]
    unit, cache_unit, kv_heads = (
        kv_cache.stride_unit(q, k, v),
        kv_cache.stride_unit(*caches),
        0 if k is None else k.shape[1],
    )
    named: dict[str, Any] = {}
    for name in "slots", "positions", "cos_sin", "q_weight", "k_weight", "q_scales":
        given: Tensor | None = getattr(call, name)
        named[name] = None if given is None else plan.contiguous(given)
    for name, x, new in zip("qkv", (q, k, v), plan.outputs, strict=True):
        named[name], named[f"new_{name}"] = x, new if new.dim() == 3 else None
        named[f"{name}_token"], named[f"{name}_head"] = (0, 0) if x is None else kv_cache.strides(x, unit)
    for name, cache, scale in zip("kv", caches, (call.k_scale, call.v_scale), strict=True):
        steps = [0, 0, 0, 1] if cache is None else [*kv_cache.strides(cache, cache_unit), cache.stride(3)]
        fields = "cache", "cache_page", "cache_row", "cache_head", "column", "scale", "scale_stride"
        for field, value in zip(fields, (cache, *steps, scale, kv_cache.scale_stride(scale)), strict=True):
            named[f"{name}_{field}"] = value
    q_programs, k_programs = (ceil_div(tokens * each, config.rows) for each in (heads, kv_heads))
    table_rows, width = (0, 0) if call.cos_sin is None else call.cos_sin.shape
    plan.launch(
        rotate_and_append, (q_programs + 2 * k_programs,), num_warps=config.num_warps, pdl=target.has_pdl, **named,
        tokens=tokens, q_programs=q_programs, k_programs=k_programs, table_rows=table_rows,
        scale_rows=0 if call.q_scales is None else len(call.q_scales), pages=pages if page_size else 0,
        page_size=max(page_size, 1), weight_offset=call.weight_offset, eps=call.eps,
        HEADS=max(heads, 1), KV_HEADS=kv_heads, DIM=dim, PAIRS=width // 2, STYLE=call.style, NORM_V=call.norm_v,
        RING=call.ring, ROWS=config.rows, UNIT=unit, CACHE_UNIT=cache_unit,
        CONVERTS_FP8=target.has_fp8 and target.arch != 89, PDL=target.has_pdl,
        GUESSES=target.has_pdl and width > 0 and config.num_warps == 1,
    )  # fmt: skip
