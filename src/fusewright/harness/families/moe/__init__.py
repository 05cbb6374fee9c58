"""Cases for expert layers on packed weights."""

from fusewright.harness.cases import Family
from fusewright.harness.families.moe import benchmarks, checks

FAMILY = Family(
    "moe",
    checks=checks.CHECKS,
    benchmarks=benchmarks.BENCHMARKS,
    small_benchmarks=benchmarks.SMALL_BENCHMARKS,
    configs=checks.configs,
    ratios=benchmarks.RATIOS,
)
