"""Cases for the Pairformer's operators."""

from fusewright.harness.cases import Family
from fusewright.harness.families.pairformer import attention_benchmarks, attention_checks

FAMILY = Family(
    "pairformer",
    checks=attention_checks.CHECKS,
    benchmarks=attention_benchmarks.BENCHMARKS,
    small_benchmarks=attention_benchmarks.SMALL_BENCHMARKS,
    configs=attention_checks.configs,
    drawn=attention_checks.drawn,
)
