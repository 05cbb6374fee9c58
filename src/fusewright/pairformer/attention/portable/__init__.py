"""Triangle attention in Triton, for any GPU."""

from torch import Tensor

from fusewright.pairformer.attention.call import Call
from fusewright.pairformer.attention.portable.config import Backward, Tiling, choose
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]


def unsupported(call: Call, target: Target) -> str | None:
    checks.dtype("on the portable backend, q", call.q, checks.FLOAT_DTYPES)
    return None


def build(plan: Plan, call: Call, config: Tiling | Backward) -> None:
    if call.q.numel() == 0:
        for output in plan.outputs:
            plan.torch(Tensor.zero_, output)
        return
    launches = backends.load(__name__, "launches")
    (launches.build_backward if isinstance(config, Backward) else launches.build_forward)(plan, call, config)
