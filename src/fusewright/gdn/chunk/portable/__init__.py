"""The chunked gated delta rule's forward in Triton, for any GPU and any head dims."""

from fusewright.gdn.chunk.api import Chunk
from fusewright.gdn.chunk.portable.config import Config, choose
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]


def unsupported(call: Chunk, target: Target) -> None:
    checks.dtype("on the portable backend, q", call.q, checks.HALF_DTYPES)


def build(plan: Plan, call: Chunk, config: Config) -> None:
    backends.load(__name__, "forward").build(plan, call, config)
