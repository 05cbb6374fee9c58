"""The Ampere kernels' launches. Importing this needs Triton."""

from collections import namedtuple

from triton.experimental import gluon

from fusewright.attention.flash import config as shared
from fusewright.attention.flash.ampere import backward_d128, backward_d256, backward_dq, forward, keys
from fusewright.attention.flash.ampere.config import Config, Tiling
from fusewright.attention.flash.api import Call
from fusewright.attention.flash.entry import SHARED_FIELDS, Tensors, entry_point
from fusewright.attention.flash.steps import NO_DESCRIPTORS, Steps, strides_of
from fusewright.runtime.plan import Plan

MAX_REGISTERS = 255  # unless it is told so, ptxas may aim at 32 and spill the rest
BODIES = {
    "forward": forward.attention_forward_mma,
    "d128": backward_d128.attention_backward_d128_mma,
    "d256": backward_d256.attention_backward_d256_mma,
    "dq": backward_dq.attention_dq_mma,
}
entry = entry_point(gluon.jit)
# What a kernel is compiled for.
Spec = namedtuple("Spec", (*SHARED_FIELDS, "keeps_keys", *Tiling._fields))


def build(plan: Plan, call: Call, config: Config) -> None:
    steps = Steps(plan, call, config.width, config.value_width, config.kv_copies)
    is_fused = config.tilings[0].fused
    shape, tensors = steps.shape, steps.start(is_fused)
    for tiling in config.tilings:
        keeps_keys = tiling.keeps_keys
        blocks = shared.blocks(*((shape.keys, tiling.block_n) if keeps_keys else (shape.queries, tiling.block_m)))
        section = shared.section(shape, plan.target, keeps_keys, is_fused)
        sizes = steps.sizes(keeps_keys, 0, shape.batch * shape.kv_heads, blocks, section)
        plan.launch(
            entry,
            (sizes.head_count * blocks,),
            num_warps=tiling.warps,
            maxnreg=MAX_REGISTERS,
            tensors=tensors,
            strides=strides_of(tensors),
            **NO_DESCRIPTORS,
            **sizes._asdict(),
            SPEC=Spec._make((*steps.spec, keeps_keys, *tiling)),
            BODY=BODIES[tiling.kernel],
        )
    if is_fused:
        converted = Tensors(dq=tensors.dq, dq_sums=tensors.dq_sums, query_marks=tensors.query_marks)
        steps.over_rows(keys.attention_convert_dq_mma, keys.CONVERTED_ROWS.value, converted, pdl=True)
    steps.finish(tensors)
