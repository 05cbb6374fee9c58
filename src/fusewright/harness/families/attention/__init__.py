"""Cases for attention under interval masks."""

from fusewright.harness.cases import Family
from fusewright.harness.families.attention import benchmarks, checks, drawn

FAMILY = Family(
    "attention",
    checks=checks.CHECKS,
    benchmarks=benchmarks.BENCHMARKS,
    small_benchmarks=benchmarks.SMALL_BENCHMARKS,
    configs=checks.configs,
    drawn=drawn.cases,
    ratios=benchmarks.RATIOS,
)
