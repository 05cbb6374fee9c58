"""A small case for each tiling of `hopper` or `ampere` that the listed configs leave out, found by asking `choose`."""

import functools
import itertools
from collections.abc import Iterable

from fusewright.harness.cases import CheckCase, backends_on
from fusewright.harness.families.moe import checks
from fusewright.harness.families.moe.trials import Format, Layer, Product
from fusewright.moe.gemm.ampere import config as ampere
from fusewright.moe.gemm.api import inner_dtype
from fusewright.moe.gemm.hopper import config as hopper
from fusewright.moe.gemm.nvidia.config import Tiling
from fusewright.moe.gemm.problem import Gemm, Packing, Routing
from fusewright.runtime.target import Target

Use = tuple[int, bool, Tiling]  # block_m, whether the GEMM is gate and up, and its tiling
# By falling size, which decides how many stages fit.
_FORMATS = Format(8, 32, checks.FP32), Format(8), Format(6), Format(5), Format(4), Format(3), Format(2), Format(1, 128)
# Users' digest files hold the names of the cases, so these stay as they were released.
_CASE_NAMES = dict(
    gemm_small_m="few", gemm_warp_specialized="many", gemv_down_long="summed",
    gemv="spread", gemv_down="spread_summed", gemm_multistage="multistage",
)  # fmt: skip


def uses(build: Layer | Product, target: Target) -> set[Use]:
    """What the forward call gets on the target's best backend."""

    def gemm(rows: int, columns: int, formats: Iterable[Format], activation: str | None = None) -> Gemm:
        packings, dtype = tuple(Packing(*format) for format in formats), inner_dtype(build.dtype)
        return Gemm(rows, columns, packings, activation, 1, dtype, dtype)

    experts = max(build.experts, 1)
    known = experts + experts // 3 + 1 if build.mapped else experts
    specs: tuple[Gemm, ...]
    if isinstance(build, Product):
        routing = Routing(build.tokens, 1, experts, build.experts > 0, known)
        specs = (gemm(build.rows, build.columns, [build.format]),)
    else:
        routing = Routing(build.tokens, build.top_k or 1, experts, True, known, build.top_k is not None)
        gated = gemm(build.inner, build.hidden, build.formats[:2], build.activation)
        specs = gated, gemm(build.hidden, build.inner, build.formats[2:])
    chosen = (hopper if "hopper" in backends_on(target) else ampere).choose_for(routing, specs, target)
    return {(chosen.block_m, len(each.packings) == 2, chosen.tilings[place]) for place, each in enumerate(specs)}


def _candidates() -> list[Layer]:
    """The fewest weights first."""
    sides = 256, 640, 768, 1152, 2176, 3200, 4224, 8320
    one_token = [(1, top_k) for top_k in (*range(1, 17), 32, 128)]
    layers = [
        Layer((format,) * 3, tokens, top_k, experts, hidden, inner)
        for experts, hidden, inner in itertools.product((1, 4, 16, 64, 80, 128), sides, sides)
        if experts * hidden * inner <= 2**25
        for tokens, top_k in one_token + [(n * experts, 2) for n in (1, 5, 10, 20, 50)]
        for format in _FORMATS[:: 1 if tokens >= 5 * experts else 2]
    ]
    return sorted(layers, key=lambda layer: layer.experts * layer.hidden * layer.inner)


def _label(use: Use) -> str:
    block_m, gated, tiling = use
    sizes = "x".join(map(str, (tiling.tiles, tiling.warps, tiling.stages, tiling.n_tiles)))
    is_streamed = tiling.kernel in ("gemv", "gemv_down") and tiling.registers is None
    name = _CASE_NAMES[tiling.kernel].replace("spread", "streamed" if is_streamed else "spread")
    return f"{block_m}-seats/{'gated' if gated else 'plain'}/{name}-{sizes}"


@functools.cache
def cases(target: Target) -> list[CheckCase]:
    if "ampere" not in backends_on(target):
        return []
    listed = [case.build for case in checks.configs(target) if case.tuned and not case.variant]
    reached = {use for build in listed if isinstance(build, Layer | Product) for use in uses(build, target)}
    found = []
    for layer in _candidates():
        if new := uses(layer, target) - reached:
            reached |= new
            found.append(checks.named(f"config/experts/{min(map(_label, new))}", layer))
    return found
