"""Compiling the kernels that cases reach, in several processes and without a GPU."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from fusewright.harness import errors, pool
from fusewright.harness.cases import BenchCase, CheckCase
from fusewright.harness.inputs import BulkInputs, Inputs
from fusewright.runtime import backends
from fusewright.runtime.target import Target

# On sm_90, with the Triton that the kernels are tuned on and with a later one, whose assembler spills more scalars.
MAX_SPILLED_BYTES, MAX_SPILLED_BYTES_LATER = 64, 256
MAX_SECONDS = 900  # for one job


class Job(NamedTuple):
    case: CheckCase | BenchCase
    target: Target
    backend: str | None = None  # None leaves the choice to the operator


class Kernel(NamedTuple):
    """An `offline.Compiled` without its code."""

    name: str
    shared_bytes: int
    registers: int | None
    spilled_bytes: int | None
    is_direct: bool


class Build(NamedTuple):
    kernels: Sequence[Kernel] = ()
    problem: str | None = None


def judge(kernels: Sequence[Kernel], target: Target, triton_version: str) -> str | None:
    """What keeps these kernels from running well on the target, or None."""
    problems = [] if kernels else ["no kernel was compiled"]
    max_spilled = MAX_SPILLED_BYTES if triton_version.startswith("3.6.") else MAX_SPILLED_BYTES_LATER
    for name, shared_bytes, _, spilled_bytes, _ in kernels:
        if shared_bytes > target.shared_bytes:
            problems.append(f"{name} needs {shared_bytes} bytes of shared memory of {target.shared_bytes}")
        if target.arch == 90 and (spilled_bytes or 0) > max_spilled:
            problems.append(f"{name} spills {spilled_bytes} bytes, over {max_spilled}")
    return "; ".join(problems) or None


def _compile(job: Job) -> Build:
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it when it is first imported
    import triton

    from fusewright.runtime.offline import compiling_for

    cpu = torch.device("cpu")
    try:
        with backends.backend("reference"):
            if isinstance(job.case, CheckCase):
                call = job.case.build(Inputs(cpu)).call
            else:
                call = job.case.build(BulkInputs(cpu, hollow=True)).ours.calls[0]
        with compiling_for(job.target) as compiled:
            (backends.backend(job.backend)(call) if job.backend else call)()
    except Exception as error:
        return Build(problem=errors.describe(error))
    kernels = [Kernel._make(getattr(each, field) for field in Kernel._fields) for each in compiled]
    return Build(kernels, judge(kernels, job.target, triton.__version__))


def _compile_silently(job: Job) -> Build:
    """For a target that it lacks, the compiler prints whole kernels, partly from C++."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    return _compile(job)


def require_target(simple: Job) -> None:
    """Raises if Triton cannot compile even this job's plain kernel, and so does not know its target."""
    (build,) = pool.spread(_compile_silently, [simple], 1, MAX_SECONDS)
    if problem := build if isinstance(build, str) else build.problem:
        raise ValueError(f"the installed Triton cannot compile for {simple.target}: {problem.splitlines()[0]}")


def _compile_each(jobs: Sequence[Job]) -> list[Build]:
    return [_compile(job) for job in jobs]


def compile_all(jobs: Sequence[Job], workers: int | None = None, *, run_length: int = 1) -> Iterator[Build]:
    """Yields a build for each job, in order, and leaves the kernels in Triton's cache on disk.

    A process takes `run_length` neighbouring jobs at a time, which saves work where they share kernels.
    """
    runs = [jobs[start : start + run_length] for start in range(0, len(jobs), run_length)]
    for run, builds in zip(runs, pool.spread(_compile_each, runs, workers, MAX_SECONDS * run_length), strict=True):
        yield from [Build(problem=builds)] * len(run) if isinstance(builds, str) else builds
