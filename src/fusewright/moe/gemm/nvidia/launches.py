"""The launch of each GEMM. Importing this needs Triton."""

from functools import partial
from typing import Any

from fusewright.moe import layout
from fusewright.moe.gemm.api import Call
from fusewright.moe.gemm.nvidia import entry
from fusewright.moe.gemm.nvidia.config import Config, early_steps
from fusewright.moe.gemm.nvidia.gemm_small_m import gemm_small_m
from fusewright.moe.gemm.nvidia.gemv import gemv, gemv_down
from fusewright.moe.gemm.nvidia.gemv_down_long import gemv_down_long
from fusewright.moe.gemm.problem import Gemm, Routing, max_m_tiles
from fusewright.moe.gemm.steps import add_steps
from fusewright.runtime.plan import Plan, parameters
from fusewright.runtime.sizes import ceil_div

GEMVS = {kernel.fn.__name__: kernel for kernel in (gemv_down_long, gemv, gemv_down)}


def build(plan: Plan, call: Call, config: Config, large_m: Any) -> None:
    """`large_m` is the backend's own kernel, for a block_m above 16."""
    launch = partial(_launch, plan, config, large_m)
    add_steps(plan, call, config.schedule, config.block_m, launch, config.tilings[-1].reduces)


def _launch(
    plan: Plan, config: Config, large_m: Any, number: int, routing: Routing, spec: Gemm, given: dict[str, Any]
) -> None:
    tiling, gated, pdl = config.tilings[number], spec.activation is not None, plan.target.has_pdl
    packings = spec.packings if gated else spec.packings * tiling.n_tiles
    block_rows = layout.TILE * tiling.tiles * (1 if gated else tiling.n_tiles)
    work_count = max_m_tiles(routing, config.schedule, config.block_m) * ceil_div(spec.rows, block_rows)
    given["SPEC"] = entry.Spec(
        bits=tuple(packing.bits for packing in packings),
        groups=tuple(layout.STEP // packing.group_size for packing in packings),
        activation=spec.activation,
        schedule=config.schedule,
        block_m=config.block_m,
        tiles=tiling.tiles,
        stages=tiling.stages,
        pdl=pdl,
        second=pdl and number == 1,
    )
    launch = partial(plan.launch, num_warps=tiling.warps, maxnreg=tiling.registers, pdl=pdl)
    early = early_steps(routing, spec) if pdl and number == 0 else None
    if tiling.kernel in GEMVS:  # a GEMV is compiled for its sizes, and takes only some of the arguments
        kernel, ids = GEMVS[tiling.kernel], given["m_tile_experts"]
        given.update(ids=ids, TOP_K=routing.top_k, ROWS=spec.rows, COLUMNS=spec.columns, REGISTERS=tiling.registers)
        given.update(early_steps=early)
        blocks = routing.tokens * ceil_div(spec.rows, block_rows) if tiling.reduces else work_count
        launch(kernel, (blocks,), **{name: given[name] for name in parameters(kernel.fn)})
    elif tiling.kernel == "gemm_small_m":
        launch(entry.gemm, (work_count,), **given, work_count=work_count, early_steps=early, BODY=gemm_small_m)
    else:
        blocks = min(work_count, plan.target.num_sms) if tiling.is_persistent else work_count
        launch(entry.gemm, (blocks,), **given, work_count=work_count, early_steps=None, BODY=large_m)
