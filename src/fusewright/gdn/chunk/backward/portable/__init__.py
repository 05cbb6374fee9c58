"""The chunked gated delta rule's backward in Triton, for any GPU and any head dims."""

from fusewright.gdn.chunk.api import ChunkBackward
from fusewright.gdn.chunk.backward.portable.config import Config, choose
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]


def unsupported(call: ChunkBackward, target: Target) -> None:
    checks.dtype("on the portable backend, q", call.q, checks.HALF_DTYPES)


def build(plan: Plan, call: ChunkBackward, config: Config) -> None:
    backends.load(__name__, "launches").build(plan, call, config)
