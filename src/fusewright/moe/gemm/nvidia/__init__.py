"""What the `hopper` and `ampere` backends share: the kernels for small batches, and the parts of those for large ones.

It is all mma.sync and cp.async, so it compiles from sm_80 on.
"""

from fusewright.moe.gemm.api import Call
from fusewright.runtime import checks
from fusewright.runtime.target import Target


def unsupported(call: Call, target: Target) -> str | None:
    if call.x.dtype not in checks.HALF_DTYPES:
        return f"x has dtype {call.x.dtype}; accepted: torch.bfloat16, torch.float16"
    return None
