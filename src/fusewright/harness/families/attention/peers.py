"""cuDNN, SDPA's flash backend and FlexAttention, which come with PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusewright.attention import IntervalMask
from fusewright.attention.masks.reference import own_rows
from fusewright.harness.benchmarking import fastest
from fusewright.harness.cases import Contender, Peer
from fusewright.harness.families.attention.problems import Problem
from fusewright.harness.inputs import BulkInputs
from fusewright.runtime.target import target_of

MAX_FLEX_TOKENS = 32_768  # its block mask is made from a dense one
# By head dim: the forward tiles that max-autotune picks on an H100. For the backward it picks the defaults.
FLEX_KEYS = {128: 128, 256: 64}


def _swapped(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _cudnn(problem: Problem) -> Contender:
    """The operators themselves, since a backward through autograd cannot be captured without its forward."""
    q, k, v, d_out = _swapped(problem.q, problem.k, problem.v, problem.d_out)
    forward = partial(torch.ops.aten._scaled_dot_product_cudnn_attention, q, k, v, None, True, 0.0, problem.causal)
    if problem.direction == "forward":
        return problem.contender(lambda: _swapped(forward()[0]))
    out, lse, *lengths, seed, offset, _ = forward()
    arguments = d_out, q, k, v, out, lse, seed, offset, None, *lengths, 0.0, problem.causal
    return problem.contender(lambda: _swapped(*torch.ops.aten._scaled_dot_product_cudnn_attention_backward(*arguments)))


def _flash(problem: Problem) -> Contender:
    """FlashAttention-2, which uses Ampere's instructions on every GPU."""
    q, k, v, d_out = _swapped(problem.q, problem.k, problem.v, problem.d_out)
    forward = partial(torch.ops.aten._scaled_dot_product_flash_attention, q, k, v, 0.0, problem.causal)
    if problem.direction == "forward":
        return problem.contender(lambda: _swapped(forward()[0]))
    out, lse, *lengths, seed, offset, _ = forward()
    arguments = d_out, q, k, v, out, lse, *lengths, 0.0, problem.causal, seed, offset
    return problem.contender(lambda: _swapped(*torch.ops.aten._scaled_dot_product_flash_attention_backward(*arguments)))


def _compiled_flex(inputs: BulkInputs) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    torch._dynamo.config.recompile_limit = 64  # each shape and tiling is a compilation
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def block_mask(mask: IntervalMask) -> Any:
    """Its function reads the ranges from tensors, so that one compilation serves every mask of a length."""
    from torch.nn.attention.flex_attention import create_block_mask

    _, _, queries, keys = mask.shape
    start, end, second_start, second_end = (column.clone() for column in mask.bounds[0, 0].unbind(-1))
    if mask.causal:  # in each of FlashMask's masks, the second range is then empty, or lies before the key's own row
        second_start, second_end = torch.zeros_like(start), own_rows(queries, keys, mask.device).int()

    def visible(batch: Any, head: Any, row: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return ((row < start[key]) | (row >= end[key])) & ((row < second_start[key]) | (row >= second_end[key]))

    return create_block_mask(visible, None, None, queries, keys, device=mask.device)


def _flex(problem: Problem, mask: IntervalMask, inputs: BulkInputs) -> Contender:
    """On copies with each head contiguous, in the faster of two tilings. Neither its block mask nor ours is timed."""
    grouped = problem.q.shape[2] != problem.k.shape[2]
    flex = partial(inputs.shared(_compiled_flex), block_mask=block_mask(mask), enable_gqa=grouped)
    tensors = _swapped(problem.q, problem.k, problem.v, problem.d_out)
    q, k, v, d_out = _swapped(*(tensor.contiguous() for tensor in tensors))
    by_head = replace(problem, q=q, k=k, v=v, d_out=d_out)

    def build(options: dict[str, int]) -> Contender:
        def attend(*tensors: torch.Tensor) -> torch.Tensor:
            return flex(*_swapped(*tensors), kernel_options=options).transpose(1, 2)

        return by_head.contender(partial(by_head.train, attend))

    tuned = dict(fwd_BLOCK_M=64, fwd_BLOCK_N=FLEX_KEYS[q.shape[3]], fwd_num_stages=3, fwd_num_warps=4)
    return fastest([partial(build, {}), partial(build, tuned)], inputs.device)


def peers(problem: Problem, inputs: BulkInputs) -> list[Peer]:
    if problem.mask is None and problem.direction != "both":
        flash = [Peer("SDPA flash", "torch", partial(_flash, problem))] * (problem.q.shape[3] == problem.v.shape[3])
        target = target_of(inputs.device)
        if target and target.real_arch:  # cuDNN would use the newer GPU's instructions
            return flash
        return [Peer("cuDNN", "torch", partial(_cudnn, problem)), *flash]
    if problem.mask is not None and problem.direction == "both" and problem.mask.seqlen_q <= MAX_FLEX_TOKENS:
        return [Peer("FlexAttention", "torch", partial(_flex, problem, problem.mask, inputs))]
    return []
