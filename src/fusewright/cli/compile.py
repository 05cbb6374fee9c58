"""`fusewright compile`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from fusewright.cli import common
from fusewright.harness import cases, checking, compiling
from fusewright.harness.families import FAMILIES
from fusewright.harness.tables import Table
from fusewright.runtime import target as targets

TargetNames = Annotated[
    list[str] | None, typer.Option("--target", help=f"Any GPU's name. Default: {', '.join(targets.KNOWN)}.")
]


def _sizes(sizes: Iterable[int | None]) -> str:
    return " + ".join(str(size) for size in sizes if size is not None)


def _row(name: str, job: compiling.Job, build: compiling.Build) -> dict[str, str]:
    return {
        "case": name,
        "target": str(job.target),
        "backend": str(job.backend),
        "registers": _sizes(kernel.registers for kernel in build.kernels),
        "spilled bytes": _sizes(kernel.spilled_bytes for kernel in build.kernels),
        "shared bytes": _sizes(kernel.shared_bytes for kernel in build.kernels),
        "": "FAILED" if build.problem else "ok",
    }


def compile_kernels(
    family: common.FamilyName = None,
    patterns: common.Patterns = None,
    target_names: TargetNames = None,
    workers: common.Workers = None,
    list_only: common.ListOnly = False,
) -> None:
    """Compile every config, with no GPU, and check its spills and shared memory."""
    with common.user_errors():
        if not targets.has_triton():
            raise ValueError("compiling needs Triton, which runs on Linux only")
        every_job = [
            (owner, compiling.Job(case, target, checking.kernel_backends(case, target)[0]))
            for target in map(targets.named, target_names or targets.KNOWN)
            for owner in common.families(family)
            for case in (*owner.checks, *owner.configs(target))
        ]
        selection = cases.matching(every_job, patterns or [], lambda pair: pair[1].case.name)
    if list_only:
        common.list_and_exit((owner, job.case) for owner, job in selection)

    with common.user_errors():
        for name in set(target_names or ()) - set(targets.KNOWN):
            compiling.require_target(compiling.Job(FAMILIES["rope"].checks[0], targets.named(name)))

    jobs = [job for _, job in selection]
    builds = list(common.progress(compiling.compile_all(jobs, workers), "Compiling", len(jobs)))
    done = [(owner.name, job, build) for (owner, job), build in zip(selection, builds, strict=True)]
    common.show(Table("Kernels", [_row(f"{owner} {job.case.name}", job, build) for owner, job, build in done]))
    failures = common.Failures()
    for owner, job, build in done:
        if build.problem:
            repeat = ["compile", owner, "--case", job.case.name, "--target", str(job.target)]
            failures.report(f"{owner} {job.case.name} for {job.target}", build.problem, *repeat)
    failures.finish(len(builds), "builds")
