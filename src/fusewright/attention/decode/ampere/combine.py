"""Merges the parts of split requests.

Tile: a program has BLOCK_R rows and BLOCK_C columns of one split request, and reads BLOCK_S parts at a time. Each of
its four warps has rows of its own, so there is no shared memory and no barrier. What counts is the time after
`pdl_wait`. So that and the stores are inside the loop, which mostly runs once, and the addresses come before it.
The next kernel is admitted only then: any earlier, its blocks would crowd onto the SMs that attention leaves free.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusewright.attention.decode import common, launches
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.softmax import LN_2, LOWEST


@gluon.constexpr_function
def in_each_warp(size):
    """A layout in which every warp holds the whole vector, so a sum or a scan needs no barrier."""
    return gl.BlockedLayout([max(1, size // 32)], [32], [4], [0])


@gluon.jit
def log2(x):
    """In one instruction, where the library's takes thirty."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit(**launches.UNSPECIALIZED)
def combine_splits(
    lengths, parts, part_lses, out, lse, with_lse, requests, queries, row_blocks, shares, max_length, reach,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, BLOCK_B: gl.constexpr, BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr, BLOCK_D: gl.constexpr, BLOCK_S: gl.constexpr, BLOCK_R: gl.constexpr, BLOCK_C: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    LANES: gl.constexpr = [512 // (BLOCK_R * BLOCK_C), BLOCK_R // 4, BLOCK_C // 4]
    TILE: gl.constexpr = gl.BlockedLayout([1, 1, 4], LANES, [1, 4, 1], [2, 1, 0])
    BY_PART: gl.constexpr = gl.SliceLayout(2, TILE)  # [parts, rows]
    MERGED: gl.constexpr = gl.SliceLayout(0, TILE)  # [rows, columns]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, MERGED)
    batch = gl.arange(0, BLOCK_B, in_each_warp(BLOCK_B))
    request, first, count = common.find_split(batch, lengths, requests, max_length, reach, shares, BLOCK_N)
    each = gl.arange(0, BLOCK_S, gl.SliceLayout(1, BY_PART))[:, None]
    in_slot = gl.program_id(0) * BLOCK_R + gl.arange(0, BLOCK_R, BY_ROW)
    columns = gl.program_id(1) * BLOCK_C + gl.arange(0, BLOCK_C, gl.SliceLayout(0, MERGED))[None, :]
    tokens, heads = common.find_rows(in_slot, KV_HEADS, GROUP, BLOCK_M)
    out_rows, lse_rows = common.find_results(request, tokens, heads, queries, KV_HEADS * GROUP)
    targets, lse_targets, live = out + out_rows[:, None] * DIM + columns, lse + lse_rows, tokens < queries
    read_slot = gl.convert_layout(in_slot, gl.SliceLayout(0, BY_PART))[None, :]
    read_live = gl.convert_layout(live, gl.SliceLayout(0, BY_PART))[None, :]
    peak = gl.full([BLOCK_R], LOWEST, gl.float32, gl.SliceLayout(0, BY_PART))
    total, acc = gl.zeros([BLOCK_R], gl.float32, BY_ROW), gl.zeros([BLOCK_R, BLOCK_C], gl.float32, MERGED)
    if count == 0:
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)

    for start in range(0, count, BLOCK_S):
        slots = common.find_slots(first + start + each, start + each == 0, KV_HEADS * row_blocks * BLOCK_M) + read_slot
        present = read_live & (each < count - start)
        sources, lse_sources = parts + (slots[:, :, None] * BLOCK_D + columns[None, :, :]), part_lses + slots
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)
        # Volatile loads keep their order. The assembler would move others down to their uses, where they would queue.
        partials = gl.load(sources, present[:, :, None], other=0.0, volatile=True)
        logs = gl.load(lse_sources, present, other=float("-inf"), volatile=True)
        new_peak = gl.maximum(peak, gl.max(logs, 0))
        rescale, weights = gl.convert_layout(gl.exp2(peak - new_peak), BY_ROW), gl.exp2(logs - new_peak[None, :])
        peak, total = new_peak, total * rescale + gl.convert_layout(gl.sum(weights, 0), BY_ROW)
        acc = acc * rescale[:, None] + gl.sum(partials * weights[:, :, None], 0)
        merged = acc * (1.0 / gl.maximum(total, 1.0))[:, None]  # only a row that sees nothing has a sum below 1
        gl.store(targets, merged.to(out.dtype.element_ty), live[:, None] & (columns < DIM))
        if with_lse != 0 and gl.program_id(1) == 0:
            gl.store(lse_targets, (gl.convert_layout(peak, BY_ROW) + log2(total)) * LN_2, live)
