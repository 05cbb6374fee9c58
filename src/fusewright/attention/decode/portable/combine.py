"""Merges the parts of split requests. A program has BLOCK_R rows and BLOCK_C columns of one, BLOCK_S parts at a time."""

import triton
import triton.language as tl

from fusewright.attention.decode.portable import schedule
from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.device.softmax import LN_2, LOWEST


@triton.jit(
    do_not_specialize=["requests", "queries", "row_blocks", "shares", "max_length", "reach"],
    do_not_specialize_on_alignment=["lengths"],
)
def combine_splits(
    lengths, parts, part_lses, out, lse, requests, queries, row_blocks, shares, max_length, reach,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
    PDL: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    # The kernel ahead admitted this one after its own wait, so the lengths are final.
    pdl_launch_dependents(PDL and EARLY)
    batch = tl.arange(0, BLOCK_B)
    given = tl.load(lengths + batch, batch < requests, other=0)
    request, first, count = schedule.find_split(
        tl.program_id(2), given, batch < requests, max_length, reach, shares, BLOCK_N
    )
    in_slot = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :, None]
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, None, :]
    unit = in_slot // BLOCK_M
    rows = unit // KV_HEADS * BLOCK_M + in_slot % BLOCK_M
    tokens, heads = rows // GROUP, unit % KV_HEADS * GROUP + rows % GROUP
    live = (rows < queries * GROUP) & (count > 0)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL and not EARLY)

    peak = tl.full([1, BLOCK_R, 1], LOWEST, tl.float32)
    total, acc = tl.zeros([1, BLOCK_R, 1], tl.float32), tl.zeros([1, BLOCK_R, BLOCK_C], tl.float32)
    for start in range(0, count, BLOCK_S):
        each = start + tl.arange(0, BLOCK_S)[:, None, None]
        slots = (2 * (first + each) + (each == 0)) * (KV_HEADS * row_blocks * BLOCK_M) + in_slot
        logs = tl.load(part_lses + slots, live & (each < count), other=float("-inf"))
        partials = tl.load(parts + slots * BLOCK_D + columns, live & (each < count) & (columns < DIM), other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 0, keep_dims=True))
        rescale, weights, peak = tl.exp2(peak - new_peak), tl.exp2(logs - new_peak), new_peak
        total = total * rescale + tl.sum(weights, 0, keep_dims=True)
        acc = acc * rescale + tl.sum(partials * weights, 0, keep_dims=True)

    wide, merged = request.to(tl.int64), acc / tl.where(total == 0, 1.0, total)
    out_rows = out + ((wide * queries + tokens) * (KV_HEADS * GROUP) + heads) * DIM
    tl.store(out_rows + columns, merged.to(out.dtype.element_ty), live & (columns < DIM))
    lse_rows = lse + (wide * (KV_HEADS * GROUP) + heads) * queries + tokens
    tl.store(lse_rows, (peak + tl.log2(total)) * LN_2, live & (tl.program_id(1) == 0))
