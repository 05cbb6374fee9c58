"""`fusewright tour`: a first look at this machine, on one screen."""

from collections.abc import Sequence

from fusewright.cli import common, info
from fusewright.harness import checking, compiling, environment, tables
from fusewright.harness.benchmarking import Bench, Measurement
from fusewright.harness.families import FAMILIES
from fusewright.harness.inputs import BulkInputs
from fusewright.runtime import backends

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEXT = f"""Next, with the environment active (`source .venv/bin/activate` after `make run`):
  pip install -e ".[models]"
  fusewright generate {MODEL} --bits 4 -p "Why is the sky blue?"
  fusewright check       # every check, on each backend
  fusewright bench mla   # times a family, beside the peers that are installed"""


def _row(measurement: Measurement, errors: Sequence[float | None]) -> dict[str, str]:
    microseconds = measurement.ours.microseconds
    return {
        "family": measurement.family,
        "checks": str(len(errors)),
        "worst error": f"{max(error or 0 for error in errors):.1e}",
        "timed case": measurement.name,
        "backend": measurement.backend or "",
        "µs": tables.number(microseconds) if microseconds else "failed",
    }


def tour(workers: common.Workers = None) -> None:
    """Check each operator once, time one small case of each family, and suggest what to try next."""
    device, target = common.prepare(interpret=True, timed=True)
    forced = backends.forced()
    common.require_kernels(target, forced)
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions().items())
    common.say(f"{versions}\nGPU: {info.describe_gpu(device)}")
    common.announce(device, target, forced)

    checks = [
        (family.name, case, forced or checking.kernel_backends(case, target)[0])
        for family in FAMILIES.values()
        for case in {case.operator: case for case in reversed(family.checks)}.values()
        if not case.operator.startswith("compat.")
    ]
    timed = {family.name: family.small_benchmarks[0] for family in FAMILIES.values()}
    if target and device.type == "cuda":
        jobs = [compiling.Job(case, target) for case in timed.values()]
        common.compile_ahead([*jobs, *(compiling.Job(case, target, name) for _, case, name in checks)], workers)

    failures, errors = common.Failures(), {name: list[float | None]() for name in FAMILIES}
    for family, case, backend in common.progress(checks, "Checking"):
        verdict = checking.Task(case, (backend,), device, default=None if forced else backend).run()[0].verdict
        errors[family].append(verdict.error)
        if verdict.problem:
            failures.report(f"{family} {case.name} on {backend}", verdict.problem, "check", family, "--case", case.name)

    bench, rows = Bench(BulkInputs(device), with_peers=False, with_ceilings=False), []
    for family, small in common.progress(timed.items(), "Timing"):
        measurement = bench.measure(family, small)
        rows.append(_row(measurement, errors[family]))
        if problem := measurement.ours.problem:
            failures.report(f"{family} {small.name}", problem, "bench", family, "--case", small.name, "--small")

    common.say("")
    common.show(tables.Table("", rows))
    if device.type != "cuda":
        common.say("These times are plain PyTorch's on the CPU, and say nothing of the GPU kernels' speed.")
    failures.finish(len(checks) + len(timed), "checks")
    common.say(f"\n{NEXT}")
