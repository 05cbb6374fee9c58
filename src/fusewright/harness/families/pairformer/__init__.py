"""Cases for the Pairformer's operators."""

from fusewright.harness.cases import Family
from fusewright.harness.families.pairformer import attention_benchmarks, attention_checks, layers

FAMILY = Family(
    "pairformer",
    checks=[*attention_checks.CHECKS, *layers.CHECKS],
    benchmarks=attention_benchmarks.BENCHMARKS,
    small_benchmarks=attention_benchmarks.SMALL_BENCHMARKS,
    configs=lambda target: [*attention_checks.configs(target), *layers.CONFIGS],
    drawn=lambda target, seed: [*attention_checks.drawn(target, seed), *layers.drawn(target, seed)],
)
