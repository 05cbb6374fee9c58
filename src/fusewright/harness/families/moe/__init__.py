"""Cases for expert layers on packed weights."""

from fusewright.harness.cases import Family
from fusewright.harness.families.moe import benchmarks, checks, drawn, tilings

FAMILY = Family(
    "moe",
    checks=checks.CHECKS,
    benchmarks=benchmarks.BENCHMARKS,
    small_benchmarks=benchmarks.SMALL_BENCHMARKS,
    configs=lambda target: [*checks.configs(target), *tilings.cases(target)],
    drawn=drawn.cases,
    ratios=benchmarks.RATIOS,
)
