"""MLA decode in Gluon with mma.sync and cp.async, for NVIDIA GPUs from sm_80 on. docs/design/mla.md describes it."""

import torch

from fusewright.formats import fp8
from fusewright.mla.decode.ampere.config import Config, choose
from fusewright.mla.decode.api import Decode
from fusewright.mla.decode.nvidia import is_aligned, unsupported
from fusewright.runtime import backends
from fusewright.runtime.plan import Plan

__all__ = ["build", "choose", "unsupported"]


def build(plan: Plan, call: Decode, config: Config) -> None:
    from fusewright.mla.decode.entry import launch, specialize

    tiling, kernel = config.tiling, backends.load(__name__, "kernel")
    combiner = backends.load("fusewright.mla.decode.nvidia", "combine")
    spec = specialize(call, plan.target, block_m=tiling.block_m, block_n=tiling.block_n, stages=tiling.stages)
    spec = spec._replace(column_groups=tiling.column_groups)
    if not is_aligned(call.q, 16):
        call = call._replace(q=plan.copy(call.q))
    # A kernel that names e4m3 does not compile for a GPU without it.
    as_bytes = {name: t.view(torch.uint8) for name, t in call._asdict().items() if getattr(t, "dtype", 0) in fp8.DTYPES}
    # No config puts over 8 warps on an SM.
    decode = dict(BODY=kernel.mla_decode_ampere, num_warps=tiling.warps, maxnreg=255)
    combine = dict(BODY=combiner.mla_combine, num_warps=tiling.block_m // 4, maxnreg=128)
    launch(plan, call._replace(**as_bytes), config.schedule, spec, combiner.entry, decode, combine)
