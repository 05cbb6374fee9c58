"""Cases for the gated delta net."""

from fusewright.harness.cases import Family
from fusewright.harness.families.gdn import benchmarks, checks, drawn

FAMILY = Family(
    "gdn",
    checks=checks.CHECKS,
    benchmarks=benchmarks.BENCHMARKS,
    small_benchmarks=benchmarks.SMALL_BENCHMARKS,
    configs=checks.configs,
    drawn=drawn.cases,
)
