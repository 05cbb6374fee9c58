"""Attention in Triton, for any GPU. The backward takes two passes, so it needs no atomics and always repeats."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.attention.flash import config as shared
from fusewright.attention.flash import reference
from fusewright.attention.flash.api import Attention, Call
from fusewright.attention.flash.portable.config import Config, choose
from fusewright.runtime import checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]


def unsupported(call: Call, target: Target) -> None:
    checks.dtype("on the portable backend, q", call.q, checks.HALF_DTYPES)


def _fill(call: Call, results: Sequence[Tensor]) -> None:
    """With no query or no key, there is nothing to multiply."""
    values = reference.forward(call) if isinstance(call, Attention) else reference.backward(call)
    for result, value in zip(results, values, strict=True):
        result.copy_(value)


def build(plan: Plan, call: Call, config: Config) -> None:
    from fusewright.attention.flash.portable import backward, forward
    from fusewright.attention.flash.steps import Steps

    if not (call.q.numel() and call.k.numel()):
        return plan.torch(_fill, call, tuple(plan.outputs))
    steps = Steps(plan, call, config.width, config.value_width, config.kv_copies)
    shape, tensors = steps.shape, steps.start()
    for tiling in config.tilings:
        if tiling.keeps_keys:
            body, blocks = backward.attention_dkv_portable, shared.blocks(shape.keys, tiling.block_n)
        else:
            body = backward.attention_dq_portable if shape.backward else forward.attention_forward_portable
            blocks = shared.blocks(shape.queries, tiling.block_m)
        section = shared.section(shape, plan.target, tiling.keeps_keys)
        sizes = steps.sizes(tiling.keeps_keys, 0, shape.batch * shape.kv_heads, blocks, section)
        steps.launch(body, tiling, sizes.head_count * blocks, tensors, sizes)
    steps.finish(tensors)
