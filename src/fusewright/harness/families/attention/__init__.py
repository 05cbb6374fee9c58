"""Cases for attention under interval masks."""

from fusewright.harness.cases import Family
from fusewright.harness.families.attention import benchmarks, checks

FAMILY = Family(
    "attention",
    checks=checks.CHECKS,
    benchmarks=benchmarks.BENCHMARKS,
    small_benchmarks=benchmarks.SMALL_BENCHMARKS,
    configs=checks.configs,
    ratios=benchmarks.RATIOS,
)
