"""Cases for the triangle multiplicative update."""

from fusewright.harness.cases import Family
from fusewright.harness.families.trimul import benchmarks, checks, drawn

FAMILY = Family(
    "trimul",
    checks=checks.CHECKS,
    benchmarks=benchmarks.BENCHMARKS,
    small_benchmarks=benchmarks.SMALL_BENCHMARKS,
    configs=checks.configs,
    drawn=drawn.cases,
    ratios=benchmarks.RATIOS,
)
