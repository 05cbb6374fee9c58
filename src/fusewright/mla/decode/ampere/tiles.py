"""Brings tiles of keys into shared memory, as they are stored, and from there into registers.

A row has two parts, the latent and the RoPE columns. Packed codes are held as int16 words. Tokens past a segment's end
are filled with zeros, so a step past its last needs no branch.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fusewright.device.versions import keep_alive
from fusewright.formats.device import decode_e8m0
from fusewright.mla.decode import common
from fusewright.mla.decode.ampere import layouts, operands
from fusewright.mla.decode.ampere.operands import LATENT, ROPE, packing, part_format
from fusewright.mla.decode.nvidia.loads import copy_rows, load_scales


class Keys(NamedTuple):
    """Tuples with a buffer for each part that needs one."""

    words: Any  # [stages, tokens, words]
    scales: Any  # "fp8_block": fp32 [stages, tokens, blocks]. "mxfp4": bf16 [tokens, blocks] of the next tile


@gluon.jit
def _allocate(call, PART: gl.constexpr, SPEC: gl.constexpr):
    FORMAT: gl.constexpr = part_format(SPEC.format, PART)
    COLUMNS: gl.constexpr = SPEC.rope if PART == ROPE else SPEC.latent
    WORDS: gl.constexpr = COLUMNS // packing(FORMAT)
    UNPACKED: gl.constexpr = call.tensors.data.dtype.element_ty if SPEC.format == "native" else gl.bfloat16
    DTYPE: gl.constexpr = UNPACKED if FORMAT == "native" else gl.int16
    LAYOUT: gl.constexpr = layouts.shared(2, 2 * WORDS, 2 * packing(FORMAT), 32 // packing(FORMAT))  # by 32 columns
    words = gl.allocate_shared_memory(DTYPE, [SPEC.stages, SPEC.block_n, WORDS], LAYOUT)
    scales = ()
    if FORMAT == "mxfp4":
        scales = (gl.allocate_shared_memory(gl.bfloat16, [SPEC.block_n, COLUMNS // 32], layouts.shared(2)),)
    if FORMAT == "fp8_block":
        SHAPE: gl.constexpr = [SPEC.stages, SPEC.block_n, COLUMNS // 128]
        scales = (gl.allocate_shared_memory(gl.float32, SHAPE, layouts.shared(2)),)
    return (words,), scales


@gluon.jit
def _find(call, segment, step, LANES: gl.constexpr, ELEMENTS: gl.constexpr, SPEC: gl.constexpr):
    """The pages and rows of a tile's tokens, what to add to those rows, and which tokens the segment has."""
    LAYOUT: gl.constexpr = layouts.cached_rows(ELEMENTS, LANES, SPEC.block_n, gl.num_warps())
    first, rows = segment.begin + step * SPEC.block_n, gl.arange(0, SPEC.block_n, gl.SliceLayout(1, LAYOUT))
    live = rows < gl.where(step < segment.steps, segment.end - first, 0)
    if call.tensors.table is None or (SPEC.page_size % SPEC.block_n == 0 and call.tensors.starts is None):
        pages, in_page = common.key_pages(call, segment, first, SPEC)  # one page holds it all
    else:
        pages, in_page = common.key_pages(call, segment, first + rows, SPEC)
        rows = gl.zeros_like(rows)
    return pages, in_page, rows.to(gl.int64), live


@gluon.jit
def find(call, segment, step, SPEC: gl.constexpr):
    """Reads the page table, so it should come well before `copy`."""
    return _find(call, segment, step, 4 if SPEC.format == "mxfp4" else 8, 8, SPEC)


@gluon.jit
def copy(call, tile, keys, slot, SPEC: gl.constexpr):
    """Starts one group of cp.async."""
    pages, in_page, rows, live = tile
    latent, rope = common.key_rows(call, pages, in_page, SPEC)
    latent += rows * call.strides.data_token
    copy_rows(keys.words[LATENT].index(slot), latent, live, SPEC)
    if SPEC.format == "fp8_block":
        copy_rows(keys.scales[LATENT].index(slot), latent + SPEC.latent, live, SPEC)
    if SPEC.rope > 0:
        copy_rows(keys.words[ROPE].index(slot), rope + rows * call.strides.rope_token, live, SPEC)
    async_copy.commit_group()


@gluon.jit
def allocate(call, SPEC: gl.constexpr):
    words, scales = _allocate(call, LATENT, SPEC)
    if SPEC.rope > 0:
        rope_words, rope_scales = _allocate(call, ROPE, SPEC)
        words, scales = words + rope_words, scales + rope_scales
    return Keys(words, scales)


@gluon.jit
def finish(keys):
    """Waits for the zeros of the steps past the end. Only then may the compiler reuse the buffers."""
    async_copy.wait_group(0)
    buffers = keys.words + keys.scales
    for buffer in gl.static_range(len(buffers)):
        keep_alive(buffers[buffer])


@gluon.jit
def find_exponents(call, segment, step, SPEC: gl.constexpr):
    return _find(call, segment, step, 4, 1, SPEC)


@gluon.jit
def load_exponents(call, tile, SPEC: gl.constexpr):
    """A tile's MXFP4 scales, for each part. They have no alignment, so they cannot come by cp.async."""
    pages, in_page, rows, live = tile
    rows = common.scale_rows(call, pages, in_page) + rows * call.strides.scale_token
    BLOCKS: gl.constexpr = SPEC.latent // 32
    LAYOUT: gl.constexpr = layouts.cached_rows(BLOCKS // 4, 4, SPEC.block_n, gl.num_warps())
    exponents = (load_scales(call, rows, live, 0, BLOCKS, LAYOUT),)
    if SPEC.rope > 0:
        ROPE_LAYOUT: gl.constexpr = rows.type.layout.parent
        exponents += (load_scales(call, rows, live, BLOCKS, SPEC.rope // 32, ROPE_LAYOUT),)
    return exponents


@gluon.jit
def store_scales(keys, exponents):
    for part in gl.static_range(len(exponents)):
        bits = decode_e8m0(exponents[part]).to(gl.int32, bitcast=True) >> 16
        keys.scales[part].store(bits.to(gl.int16).to(gl.bfloat16, bitcast=True))


@gluon.jit
def load_keys(keys, slot, PART: gl.constexpr, SPEC: gl.constexpr):
    """[tokens, columns] in 16 bits, as `operands.unpacked` gives them."""
    WORDS: gl.constexpr = keys.words[PART].shape[2]
    GROUPS: gl.constexpr = 1 if PART == ROPE else SPEC.column_groups
    RUN: gl.constexpr = 8 // packing(part_format(SPEC.format, PART))
    LAYOUT: gl.constexpr = layouts.keys(SPEC.block_n, WORDS, RUN, GROUPS, SPEC.block_m, gl.num_warps())
    words, scales = keys.words[PART].index(slot).load(LAYOUT), ()
    if SPEC.format == "mxfp4":
        blocks = words.reshape([SPEC.block_n, WORDS // 8, 8])
        scales = keys.scales[PART].load(gl.SliceLayout(2, blocks.type.layout))[:, :, None].broadcast_to(blocks.shape)
        scales = gl.convert_layout(scales.reshape(words.shape), LAYOUT, assert_trivial=True)
    return operands.unpacked(words, scales, part_format(SPEC.format, PART), SPEC.has_fp8)


@gluon.jit
def load_block_scales(keys, slot, LAYOUT: gl.constexpr, SPEC: gl.constexpr):
    """Those of "fp8_block" as [column groups, 1, tokens]. Narrow groups share a scale."""
    BY_BLOCK: gl.constexpr = layouts.softmax(4, SPEC.block_m, SPEC.block_n, gl.num_warps())
    scales = keys.scales[LATENT].index(slot).permute((1, 0)).load(gl.SliceLayout(1, gl.SliceLayout(2, BY_BLOCK)))
    SHAPE: gl.constexpr = [scales.shape[0], SPEC.column_groups // scales.shape[0], 1, SPEC.block_n]
    scales = scales[:, None, :][:, :, None, :].broadcast_to(SHAPE).reshape([SPEC.column_groups, 1, SPEC.block_n])
    return gl.convert_layout(scales, LAYOUT, assert_trivial=True)
