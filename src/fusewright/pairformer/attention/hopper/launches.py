"""The Hopper kernels' launches and TMA descriptors. Importing this needs Triton."""

from collections import namedtuple
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.device.softmax import LOG2_E
from fusewright.pairformer.attention import packing
from fusewright.pairformer.attention.call import Forward, Gradients
from fusewright.pairformer.attention.hopper import backward_bias, backward_dkv, backward_dq, forward, pipeline
from fusewright.pairformer.attention.hopper.config import Backward, Tiling
from fusewright.pairformer.attention.portable import config as portable_config
from fusewright.pairformer.attention.portable import launches as portable
from fusewright.pairformer.attention.portable.forward import triangle_attention_redo
from fusewright.pairformer.attention.steps import BackwardSteps, Steps, Widths
from fusewright.runtime.plan import Plan, Tma
from fusewright.runtime.sizes import ceil_div

TILE, CONSUMERS = pipeline.TILE.value, pipeline.CONSUMERS.value
REGISTERS = (CONSUMERS * pipeline.CONSUMER_REGISTERS.value + pipeline.PRODUCER_REGISTERS.value) // (CONSUMERS + 1)
LINE_BYTES = 128  # TMA takes the packed bias as a matrix with lines of this size
UNUSED_STRIDE = 8  # for a dimension of one element, whose own stride may be anything
REDO = portable_config.Tiling(TILE, TILE, 1, 4, 2)
Spec = namedtuple("Spec", (*Widths._fields, *Tiling._fields))  # what a kernel is compiled for


def _matrix(steps: Steps, tensor: Tensor) -> Tma:
    """It keeps all five dimensions, so that tokens and columns past the end arrive as zeros."""
    if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        tensor = steps.plan.copy(tensor)
    strides = [tensor.stride(at) if size > 1 else UNUSED_STRIDE for at, size in enumerate(tensor.shape)]
    return steps.plan.tma(tensor, (1, 1, 1, TILE, steps.widths.width), strides=strides, swizzle=2 * steps.widths.width)


def _launch(steps: Steps, kernel: Any, tiling: Tiling, grid: tuple[int], **own: Any) -> None:
    shared = dict(mask=steps.mask, **steps.sizes._asdict(), scale=steps.call.scale)
    steps.plan.launch(kernel, grid, maxnreg=REGISTERS, **shared, **own, SPEC=Spec._make((*steps.widths, *tiling)))


def _launch_persistent(steps: Steps, kernel: Any, tiling: Tiling, bias: Tensor, **own: Any) -> None:
    blocks, line = bias.shape[1] // CONSUMERS, LINE_BYTES // bias.itemsize
    count, lines = steps.count(tiling.rows, blocks), steps.plan.tma(bias.view(-1, line), (TILE * TILE // line, line))
    grid = (min(count, steps.plan.target.num_sms),)
    _launch(steps, kernel, tiling, grid, bias=lines, blocks=blocks, count=count, **own)


def build_forward(plan: Plan, call: Forward, tiling: Tiling) -> None:
    flag = plan.zeros((1,), torch.int32)
    steps, bias = Steps(plan, call), packing.pack_bias(plan, call, TILE, TILE, multiple=CONSUMERS, wide=tiling.wide)
    results: dict[str, Any] = dict(out=steps.result(0), lse=plan.outputs[1], flag=flag)
    sources = {name: _matrix(steps, getattr(steps, name)) for name in "qkv"}
    _launch_persistent(steps, forward.triangle_attention_unshifted, tiling, bias, **sources, **results)
    count = steps.count(1, bias.shape[1])
    grid, scale_log2 = (min(count, portable.PROGRAMS_PER_SM * plan.target.num_sms),), call.scale * LOG2_E.value
    portable.launch(steps, triangle_attention_redo, REDO, bias, grid, **results, count=count, scale_log2=scale_log2)


def build_backward(plan: Plan, call: Gradients, config: Backward) -> None:
    steps = BackwardSteps(plan, call)
    sources: dict[str, Any] = {name: _matrix(steps, getattr(steps, name)) for name in ("q", "k", "v", "d_out")}
    sources |= {name: plan.tma(vector, (TILE,), swizzle=0) for name, vector in steps.statistics._asdict().items()}
    bias = packing.pack_bias(plan, call, TILE, TILE, multiple=CONSUMERS, wide=config.dq.wide)
    _launch_persistent(steps, backward_dq.triangle_attention_hopper_dq, config.dq, bias, **sources, dq=steps.result(0))

    if config.d_bias.wide != config.dq.wide:
        bias = packing.pack_bias(plan, call, TILE, TILE, multiple=CONSUMERS, wide=config.d_bias.wide)
    kernel, blocks = backward_bias.triangle_attention_hopper_d_bias, bias.shape[1] // CONSUMERS
    sum_split = partial(_launch, steps, kernel, config.d_bias, **sources, bias=bias, blocks=blocks)
    programs = len(bias) * blocks * ceil_div(bias.shape[2], backward_bias.HALVES.value)
    steps.sum_bias_gradient(sum_split, programs, plan.target.num_sms)

    bias = packing.pack_bias(plan, call, TILE, TILE, by_key=True, multiple=CONSUMERS, wide=config.dkv.wide)
    kernel = backward_dkv.triangle_attention_hopper_dkv
    _launch_persistent(steps, kernel, config.dkv, bias, **sources, dk=steps.result(1), dv=steps.result(2))
    steps.finish_empty_rows()
