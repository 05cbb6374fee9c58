"""The decode step at dims of 128, on every NVIDIA GPU from sm_80 on. Memory bounds it, on Hopper too."""

from fusewright.gdn.step.ampere.config import Config, choose
from fusewright.gdn.step.api import Step
from fusewright.gdn.step.common import arguments
from fusewright.runtime import backends
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]

MAX_GROUP = 8
MAX_HEAD_TOKENS = 32


def unsupported(call: Step, target: Target) -> str | None:
    states = call.states
    if states.shape[2:] != (128, 128) or states.shape[1] > MAX_GROUP * call.q.shape[2]:
        return f"it takes dims of 128, and up to {MAX_GROUP} value heads for each key head"
    if call.q.shape[1] * padded(states.shape[1] // call.q.shape[2]) > MAX_HEAD_TOKENS:
        return f"its tokens, times the value heads of a key head, are more than {MAX_HEAD_TOKENS}"
    if not states[:1].is_contiguous() or states.data_ptr() % 16 or (len(states) > 1 and states.stride(0) % 4):
        return "the states are not each contiguous, at multiples of 16 bytes"
    return None


def build(plan: Plan, call: Step, config: Config) -> None:
    common = arguments(plan, call)
    common["states"] = call.states, call.states.stride(0) // 4 if len(call.states) > 1 else 0
    cluster = common["GROUP"] if config.cluster else 1
    plan.launch(
        backends.load(__package__, "kernel").step_streamed, (len(call.q) * call.q.shape[2] * cluster,),
        num_warps=config.num_warps, cluster=cluster, **common,
        TOKENS=call.q.shape[1], BLOCK_G=padded(common["GROUP"]), BLOCK_V=config.block_v, DEPTH=config.depth,
        EARLY=config.early, PREFETCH=config.prefetch, CLUSTER=config.cluster,
    )  # fmt: skip
