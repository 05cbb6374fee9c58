"""Cases for attention under interval masks, and for decoding from a KV cache."""

from fusewright.harness.cases import Family
from fusewright.harness.families.attention import (
    append_checks,
    benchmarks,
    checks,
    decode_benchmarks,
    decode_checks,
    drawn,
)

FAMILY = Family(
    "attention",
    checks=[*checks.CHECKS, *decode_checks.CHECKS, *append_checks.CHECKS],
    benchmarks=[*benchmarks.BENCHMARKS, *decode_benchmarks.BENCHMARKS],
    small_benchmarks=[*benchmarks.SMALL_BENCHMARKS, *decode_benchmarks.SMALL_BENCHMARKS],
    configs=lambda target: [*checks.configs(target), *decode_checks.configs(target), *append_checks.configs(target)],
    drawn=lambda target, seed: [
        case for each in (drawn.cases, decode_checks.drawn, append_checks.drawn) for case in each(target, seed)
    ],
    ratios=benchmarks.RATIOS,
)
