"""Attention in Gluon with mma.sync and cp.async, for NVIDIA GPUs from sm_80 on. See docs/design/attention.md."""

from fusewright.attention.flash.ampere.config import Config, choose
from fusewright.attention.flash.api import Call
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]


def unsupported(call: Call, target: Target) -> str | None:
    if call.sm_scale <= 0:
        return "it needs a positive sm_scale"
    checks.dtype("on the ampere backend, q", call.q, checks.HALF_DTYPES)
    return None if call.q.numel() and call.k.numel() else backends.DEFER


def build(plan: Plan, call: Call, config: Config) -> None:
    backends.load(__name__, "launches").build(plan, call, config)
