"""The chunked gated delta rule's backward in Gluon, for sm_90 and head dims of 128."""

from fusewright.gdn.chunk.api import ChunkBackward, sequences_of
from fusewright.gdn.chunk.backward.hopper.config import Config, choose
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]

MAX_GROUP = 8  # dq and dk are summed over a key head's value heads in 16 bits


def unsupported(call: ChunkBackward, target: Target) -> str | None:
    batch, tokens, heads, value_dim = call.v.shape
    checks.dtype("on the hopper backend, q", call.q, checks.HALF_DTYPES)
    if (call.q.shape[3], value_dim) != (128, 128):
        return "it needs head dims of 128"
    if heads > MAX_GROUP * call.q.shape[2]:
        return f"its backward needs at most {MAX_GROUP} value heads for a key head"
    if (batch * tokens + 128 * sequences_of(call)) * heads >= 2**29:
        return "its backward needs fewer than 2^29 rows of v"
    return None if batch and tokens and sequences_of(call) else backends.DEFER


def build(plan: Plan, call: ChunkBackward, config: Config) -> None:
    backends.load(__name__, "launches").build(plan, call, config)
