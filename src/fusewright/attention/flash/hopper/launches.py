"""The Hopper kernels' launches and TMA descriptors. Importing this needs Triton."""

from collections import namedtuple
from typing import Any

import torch
from triton.experimental import gluon

from fusewright.attention.flash import config as shared
from fusewright.attention.flash.api import Call
from fusewright.attention.flash.entry import SHARED_FIELDS, Sizes, Strides, Tensors, entry_point
from fusewright.attention.flash.hopper import backward_d128, backward_d256, backward_dq, forward
from fusewright.attention.flash.hopper.config import Config, Tiling
from fusewright.attention.flash.steps import NO_DESCRIPTORS, Steps, strides_of
from fusewright.runtime.plan import Plan, Tma
from fusewright.runtime.sizes import ceil_div

REGISTERS = 240, 24  # for a thread of the two consumer warpgroups, and for one of the producer
COUNTER_WORDS = 4  # so that each launch's counter is aligned alike
UNUSED_STRIDE = 8  # for a dimension of one element, whose own stride may be anything
BODIES = {
    "forward": forward.attention_forward,
    "dq": backward_dq.attention_dq,
    "dq_gemm": backward_dq.attention_dq_gemm,
    "fused": backward_d128.attention_backward_d128,
    "d128": backward_d128.attention_backward_d128,
    "d256": backward_d256.attention_backward_d256,
}
entry = entry_point(gluon.jit)
# What a kernel is compiled for.
Spec = namedtuple("Spec", (*SHARED_FIELDS, "keeps_keys", "registers", *Tiling._fields))


def _matrix(plan: Plan, tensor: torch.Tensor, rows: int, columns: int) -> Tma:
    """It keeps all four dimensions, so that rows and columns past the end arrive as zeros, not as a neighbour's."""
    (batch, tokens, heads, dim), (batch_stride, token_stride, head_stride, _) = tensor.shape, tensor.stride()
    strides = (
        batch_stride if batch > 1 else UNUSED_STRIDE,
        head_stride if heads > 1 else UNUSED_STRIDE,
        token_stride if tokens > 1 else UNUSED_STRIDE,
        1,
    )
    return plan.tma(tensor, (1, 1, rows, columns), shape=(batch, heads, tokens, dim), strides=strides)


def _descriptors(plan: Plan, tensors: Tensors, config: Config, tiling: Tiling) -> dict[str, Any]:
    """A width of 192 goes in two parts, since a tile's sides are powers of two."""
    main = 1 << (config.width.bit_length() - 1)
    tail, descs = config.width - main, NO_DESCRIPTORS.copy()
    descs["k_desc"] = _matrix(plan, tensors.k, tiling.block_n, main)
    descs["k_tail_desc"] = _matrix(plan, tensors.k, tiling.block_n, tail) if tail else None
    if tensors.d_scores is not None:
        descs["scores_desc"] = _matrix(plan, tensors.d_scores, tiling.block_m, 64)
    if tiling.kernel == "dq_gemm":
        return descs
    descs["q_desc"] = _matrix(plan, tensors.q, tiling.block_m, main)
    descs["q_tail_desc"] = _matrix(plan, tensors.q, tiling.block_m, tail) if tail else None
    descs["v_desc"] = _matrix(plan, tensors.v, tiling.block_n, config.value_width)
    if tensors.d_out is not None:
        descs["d_out_desc"] = _matrix(plan, tensors.d_out, tiling.block_m, config.value_width)
    if tiling.keeps_keys:
        for name, vector in ("lse_desc", tensors.lse_log2), ("delta_desc", tensors.delta):
            descs[name] = plan.tma(vector, (tiling.block_m,), shape=(vector.numel(),), strides=(1,), swizzle=0)
    return descs


def _launch(
    steps: Steps, config: Config, tiling: Tiling, tensors: Tensors, first_head: int, head_count: int
) -> tuple[Sizes, Spec]:
    """A persistent kernel, for that many KV heads."""
    plan, shape, keeps_keys = steps.plan, steps.shape, tiling.keeps_keys
    if not keeps_keys:
        blocks = ceil_div(shape.queries, tiling.block_m)
    elif tiling.stores:  # stored tiles are read whole, so they must be written whole
        blocks = shared.blocks(shape.keys) * shared.TILE // tiling.block_n
    else:
        blocks = ceil_div(shape.keys, tiling.block_n)
    section = config.stored_heads or shared.section(shape, plan.target, keeps_keys, tiling.kernel == "fused")
    sizes = steps.sizes(keeps_keys, first_head, head_count, blocks, section)
    spec = Spec._make((*steps.spec, keeps_keys, REGISTERS, *tiling))
    plan.launch(
        entry,
        (min(sizes.head_count * blocks, plan.target.num_sms),),
        maxnreg=(2 * REGISTERS[0] + REGISTERS[1]) // 3,
        tensors=tensors,
        strides=Strides(),
        **_descriptors(plan, tensors, config, tiling),
        **sizes._asdict(),
        SPEC=spec,
        BODY=BODIES[tiling.kernel],
    )
    return sizes, spec


def _forward(steps: Steps, config: Config) -> None:
    plan, shape = steps.plan, steps.shape
    count = shape.batch * shape.heads * shared.blocks(shape.queries)
    counter = plan.empty((int(count > plan.target.num_sms),), torch.int32)
    if count > plan.target.num_sms:
        plan.launch(forward.attention_clear, (1,), num_warps=1, counter=counter)
    tensors = steps.start()._replace(counter=counter, query_marks=plan.empty((count,), torch.int32))
    sizes, spec = _launch(steps, config, config.tilings[0], tensors, 0, shape.batch * shape.kv_heads)
    plan.launch(
        entry,
        (min(count, plan.target.num_sms),),
        pdl=True,
        tensors=tensors,
        strides=strides_of(tensors),
        **NO_DESCRIPTORS,
        **sizes._asdict(),
        SPEC=spec,
        BODY=forward.attention_forward_redo,
    )


def _backward(steps: Steps, config: Config) -> None:
    plan, shape, is_fused = steps.plan, steps.shape, config.tilings[0].kernel == "fused"
    # Heads go through the kernels in rounds, if their dS does not fit the workspace at once.
    kv_heads = shape.batch * shape.kv_heads
    round_heads = config.stored_heads or kv_heads
    tensors = given = steps.start(is_fused, ceil_div(kv_heads, round_heads) * len(config.tilings) * COUNTER_WORDS)
    counters = iter(tensors.counter.split(COUNTER_WORDS))
    if config.workspace_bytes:
        tensors = tensors._replace(d_scores=plan.empty((1, config.workspace_bytes // 128, 1, 64), tensors.q.dtype))
    for first_head in range(0, kv_heads, round_heads):
        for tiling in config.tilings:
            own = tensors._replace(counter=next(counters))
            _launch(steps, config, tiling, own, first_head, min(round_heads, kv_heads - first_head))
    if is_fused:
        marks = dict(query_marks=tensors.query_marks, key_marks=tensors.key_marks)
        own, tiles = Tensors(dq=tensors.dq, dk=tensors.dk, dq_sums=tensors.dq_sums, **marks), shared.blocks(shape.keys)
        steps.over_rows(backward_d128.attention_convert_dq, backward_d128.PIECE.value, own, True, kv_heads * tiles)
    steps.finish(given)


def build(plan: Plan, call: Call, config: Config) -> None:
    steps = Steps(plan, call, config.width, config.value_width, config.kv_copies)
    (_backward if steps.shape.backward else _forward)(steps, config)
