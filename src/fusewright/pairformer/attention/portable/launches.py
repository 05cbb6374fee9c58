"""The portable kernels' launches. Importing this needs Triton."""

from collections import namedtuple
from functools import partial
from typing import Any

from torch import Tensor

from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import packing, tiles
from fusewright.pairformer.attention.call import Forward, Gradients
from fusewright.pairformer.attention.portable import backward, forward
from fusewright.pairformer.attention.portable.config import Backward, Tiling
from fusewright.pairformer.attention.steps import BackwardSteps, Steps, Widths
from fusewright.runtime.plan import Plan

PROGRAMS_PER_SM = 2
# What a kernel is compiled for. A loop's own number of stages also covers the loads that feed no product.
Spec = namedtuple("Spec", (*Widths._fields, "precision", "kept", "streamed", "rows", "loop_stages"))


def launch(steps: Steps, kernel: Any, tiling: Tiling, bias: Tensor, grid: tuple[int] | None = None, **own: Any) -> None:
    is_full = steps.call.full and steps.q.itemsize == 4
    precision = "tf32" if steps.plan.target.vendor == "cuda" and not is_full else "ieee"
    steps.plan.launch(
        kernel, grid or (steps.count(tiling.rows, bias.shape[1]),), num_warps=tiling.warps, num_stages=tiling.stages,
        q=tiles.strided(steps.q), k=tiles.strided(steps.k), v=tiles.strided(steps.v), bias=bias, mask=steps.mask,
        **steps.sizes._asdict(), blocks=bias.shape[1], **own,
        SPEC=Spec._make((*steps.widths, precision, *tiling[:3], tiling.stages)),
    )  # fmt: skip


def build_forward(plan: Plan, call: Forward, tiling: Tiling) -> None:
    steps, bias = Steps(plan, call), packing.pack_bias(plan, call, tiling.kept, tiling.streamed)
    own = dict(out=steps.result(0), lse=plan.outputs[1], scale_log2=call.scale * LOG2_E.value)
    launch(steps, forward.triangle_attention_forward, tiling, bias, None, **own)


def build_backward(plan: Plan, call: Gradients, config: Backward) -> None:
    steps = BackwardSteps(plan, call)
    run = partial(launch, steps, d_out=tiles.strided(steps.d_out), statistics=steps.statistics, scale=call.scale)
    bias = packing.pack_bias(plan, call, config.dq.kept, config.dq.streamed)
    run(backward.triangle_attention_dq, config.dq, bias, dq=steps.result(0))

    if config.d_bias[:2] != config.dq[:2]:
        bias = packing.pack_bias(plan, call, config.d_bias.kept, config.d_bias.streamed)
    sum_split = partial(run, backward.triangle_attention_d_bias, config.d_bias, bias)
    steps.sum_bias_gradient(sum_split, bias.shape[:3].numel(), PROGRAMS_PER_SM * plan.target.num_sms)

    bias = packing.pack_bias(plan, call, config.dkv.kept, config.dkv.streamed, by_key=True)
    run(backward.triangle_attention_dkv, config.dkv, bias, dk=steps.result(1), dv=steps.result(2))
    steps.finish_empty_rows()
