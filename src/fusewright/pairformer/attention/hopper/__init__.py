"""Triangle attention in Gluon, for sm_90."""

import torch

from fusewright.pairformer.attention.call import Call, Forward, width_of
from fusewright.pairformer.attention.hopper.config import Backward, Tiling, choose
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]

MIN_ROWS = 4  # with fewer there is little to share
BLOCK = 128  # the kernels pad queries and keys to at most this


def unsupported(call: Call, target: Target) -> str | None:
    if backends.forced() != "hopper":
        return "its fix for a race is not yet confirmed"
    batch, rows, heads, queries, _ = call.q.shape
    dtypes = (torch.bfloat16,) if isinstance(call, Forward) else checks.HALF_DTYPES  # the forward needs bf16's range
    if call.q.dtype not in dtypes or width_of(call) > 64 or rows < MIN_ROWS or call.q.numel() == 0:
        return backends.DEFER
    if batch * heads * (queries + BLOCK) * max(rows, (call.k.shape[3] + BLOCK) // 32) >= 2**31:
        return "TMA needs fewer than 2^31 queries, and as few lines of the bias"
    return None


def build(plan: Plan, call: Call, config: Tiling | Backward) -> None:
    launches = backends.load(__name__, "launches")
    (launches.build_backward if isinstance(config, Backward) else launches.build_forward)(plan, call, config)
