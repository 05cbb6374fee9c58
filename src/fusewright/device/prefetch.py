"""Asking L2 for memory ahead of its use, on NVIDIA GPUs. Importing this needs Triton."""

import triton
import triton.language as tl


@triton.jit
def prefetch_l2(pointers, wanted):
    """Starts to fetch the 128-byte line of each wanted pointer. L2 is coherent, so this may come before `pdl_wait`."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }", "=r,l,r",
        [pointers.to(tl.int64, bitcast=True), wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
