"""The launches for a config of `training_config`. Importing this needs Triton."""

from functools import partial
from typing import Any

from torch import Tensor

from fusewright.moe import layout
from fusewright.moe.gemm.api import LinearCall
from fusewright.moe.gemm.nvidia import entry, unpacked
from fusewright.moe.gemm.nvidia.config import Config
from fusewright.moe.gemm.nvidia.gemm_transposed import gemm_transposed_mma, gemm_transposed_wgmma
from fusewright.moe.gemm.problem import Gemm, Routing, max_m_tiles
from fusewright.moe.gemm.steps import add_steps
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div


def build(plan: Plan, call: LinearCall, config: Config, has_wgmma: bool) -> None:
    if call.transposed and call.rows % layout.TILE:  # the kernels read whole tiles of a row of x
        x = plan.reshape(call.x, (-1, call.rows))
        padded = plan.zeros((len(x), call.rows + -call.rows % layout.TILE), x.dtype)[:, : call.rows]
        plan.torch(Tensor.copy_, padded, x)
        call = call._replace(x=padded)
    add_steps(plan, call, config.schedule, config.block_m, partial(_launch, plan, config, has_wgmma))


def _launch(
    plan: Plan, config: Config, has_wgmma: bool, number: int, routing: Routing, spec: Gemm, given: dict[str, Any]
) -> None:
    (tiling,), (packing,), pdl = config.tilings, spec.packings, plan.target.has_pdl
    if tiling.kernel == "unpack":
        return unpacked.add_product(plan, spec, given, tiling)
    given["SPEC"] = entry.Spec(
        bits=(packing.bits,), groups=(layout.STEP // packing.group_size,), activation=None, schedule=config.schedule,
        block_m=config.block_m, tiles=tiling.tiles, stages=tiling.stages, pdl=pdl, second=False,
    )  # fmt: skip
    blocks = max_m_tiles(routing, config.schedule, config.block_m) * ceil_div(spec.columns, layout.STEP)
    body = gemm_transposed_wgmma if has_wgmma else gemm_transposed_mma
    plan.launch(
        entry.gemm, (blocks,), num_warps=tiling.warps, pdl=pdl, **given, work_count=blocks, early_steps=None, BODY=body
    )
