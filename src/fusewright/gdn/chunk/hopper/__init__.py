"""The chunked gated delta rule's forward in Gluon, for sm_90. docs/design/gdn.md describes the kernel."""

from fusewright.gdn.chunk.api import Chunk, sequences_of
from fusewright.gdn.chunk.hopper.config import DIM, Config, choose
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]


def unsupported(call: Chunk, target: Target) -> str | None:
    checks.dtype("on the hopper backend, q", call.q, checks.HALF_DTYPES)
    return (
        None if call.q.shape[3] == call.v.shape[3] == DIM and call.q.numel() and sequences_of(call) else backends.DEFER
    )


def build(plan: Plan, call: Chunk, config: Config) -> None:
    backends.load(__name__, "launches").build(plan, call, config)
