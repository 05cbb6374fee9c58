"""Adding up the parts of a weight's gradient, in a fixed order. Importing this needs Triton."""

import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div


@triton.jit(do_not_specialize=["count"])
def sum_parts(parts, out, part_strides, out_strides, count, columns, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    own, row = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C), tl.program_id(1)
    total = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    for first in range(0, count, BLOCK_P):
        numbers = (first + tl.arange(0, BLOCK_P)).to(tl.int64)[:, None]
        offsets = numbers * part_strides[0] + row * part_strides[1] + own[None, :]
        total += tl.load(parts + offsets, (numbers < count) & (own < columns)[None, :], other=0.0)
    sums = tl.sum(total, 0).to(out.dtype.element_ty)
    tl.store(out + row * out_strides[0] + own * out_strides[1], sums, own < columns)


def add_up(plan: Plan, parts: Tensor, out: Tensor) -> None:
    """From fp32 [parts, rows, columns] with contiguous columns, to [rows, columns]."""
    count, rows, columns = parts.shape
    block_p, block_c = (64, 64) if columns >= 1024 else (512, 8)
    plan.launch(
        sum_parts, (ceil_div(columns, block_c), rows),
        parts=parts, out=out, part_strides=parts.stride()[:2], out_strides=out.stride(), count=count, columns=columns,
        BLOCK_P=block_p, BLOCK_C=block_c,
    )  # fmt: skip
