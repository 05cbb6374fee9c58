"""Running a case on a backend, and judging it."""

import functools
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from fusewright.harness import accuracy, digests, errors, pool
from fusewright.harness.cases import CheckCase, Trial, backends_on, has_backend
from fusewright.harness.inputs import Inputs
from fusewright.runtime import backends
from fusewright.runtime.target import Target

MAX_SECONDS = {"cuda": 150.0, "cpu": 3600.0}  # for one case in a worker process, with its compiles


@dataclass(frozen=True)
class Outcome:
    verdict: accuracy.Verdict
    digests: Mapping[str, str] = field(default_factory=dict)
    declined: str | None = None  # why the backend cannot serve the case, which is then neither passed nor failed


@contextmanager
def deterministic_mode(enabled: bool) -> Iterator[None]:
    was_enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(enabled, warn_only=enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled, warn_only=warn_only)


def poisoned_allocations() -> AbstractContextManager[None]:
    """Inside, `torch.empty` gives NaN (or the largest integer), also within operators.

    That is a side effect of PyTorch's deterministic mode.
    """
    return deterministic_mode(True)


def kernel_backends(case: CheckCase, target: Target | None) -> tuple[str, ...]:
    """The backends that must serve the case on the target, best first. Without Triton there is only the reference."""
    if target is None:
        return ("reference",)
    *tuned, last = backends_on(target)
    return *(name for name in tuned if case.requires(name) and has_backend(case.operator, name)), last


def offered_backends(case: CheckCase, target: Target | None, device: torch.device, every: bool) -> tuple[str, ...]:
    """Those, and others of its operator's, which may decline it: `cpu` on a CPU, and with `every` those for the GPU."""
    names = kernel_backends(replace(case, tuned=True) if every else case, target)
    return (*names, "cpu") if device.type == "cpu" and has_backend(case.operator, "cpu") else names


def attempt(trial: Trial) -> tuple[Mapping[str, torch.Tensor], accuracy.Verdict]:
    with backends.backend("reference"):
        expected = trial.expect()
    # A forced backend holds for one thread, so the backward pass must stay on this one.
    with poisoned_allocations(), torch.autograd.set_multithreading_enabled(False):
        actual = trial.call()
    return actual, accuracy.compare(actual, expected)


def _failed(problem: str) -> Outcome:
    return Outcome(accuracy.Verdict(problem=problem))


@dataclass(frozen=True)
class Task:
    """The backends share the inputs and what is expected, so a case that overwrites its inputs takes only one."""

    case: CheckCase
    backends: tuple[str, ...]
    device: torch.device
    seed: int = 0
    default: str | None = None  # the backend that a user's call should take. It is left unforced, and must serve

    def _outcome(self, trial: Trial, backend: str) -> Outcome:
        on_gpu = self.device.type == "cuda"  # elsewhere, a call that forces nothing takes no Triton kernel
        unforced = backend == self.default and (on_gpu or backend not in ("portable", "reference"))
        try:
            with nullcontext() if unforced else backends.backend(backend), backends.trace() as dispatches:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", ".* cannot be built")  # a fallback would hide the broken kernel
                    actual, verdict = attempt(trial)
        except Exception as error:
            if isinstance(error, backends.CannotServe) and not self.case.requires(backend):
                return Outcome(accuracy.Verdict(), declined=str(error))
            return _failed(errors.describe(error))
        if all(dispatch.backend != backend for dispatch in dispatches):
            if backend == "cpu" and not self.case.requires(backend):
                return Outcome(accuracy.Verdict(), declined="the cpu backend leaves it to the reference")
            if unforced or backend == "cpu":
                return _failed(f"a call that forces {'no backend' if unforced else backend} did not take {backend}")
        return Outcome(verdict, {name: digests.digest(actual[name]) for name in actual if name not in trial.varying})

    def run(self) -> list[Outcome]:
        """An exception fails the case, and leaves the others to run."""
        try:
            with backends.backend("reference"):
                trial = self.case.build(Inputs(self.device, self.seed))
        except Exception as error:
            return [_failed(errors.describe(error))] * len(self.backends)
        trial = replace(trial, expect=functools.cache(trial.expect))
        return [self._outcome(trial, name) for name in self.backends]


def check(case: CheckCase, backend: str, device: torch.device, seed: int = 0) -> Outcome:
    return Task(case, (backend,), device, seed).run()[0]


def check_all(tasks: Sequence[Task], workers: int | None) -> Iterator[tuple[Task, list[Outcome]]]:
    """In worker processes. A task that ran out of GPU memory beside the others runs again at the end, alone.

    Neighbours share kernels, which two processes would both compile, so the order is shuffled.
    """
    shuffled, crowded_out = random.Random(0).sample(tasks, len(tasks)), []
    answers = pool.spread(Task.run, shuffled, workers, MAX_SECONDS[tasks[0].device.type])
    for task, answer in zip(shuffled, answers, strict=True):
        outcomes = [_failed(answer)] * len(task.backends) if isinstance(answer, str) else answer
        problems = " ".join(outcome.verdict.problem or "" for outcome in outcomes)
        if len(tasks) > 1 and ("out of memory" in problems or "ALLOC_FAILED" in problems):
            crowded_out.append(task)
        else:
            yield task, outcomes
    for task in crowded_out:
        yield from check_all([task], 1)
