"""`fusewright check`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from fusewright.cli import common
from fusewright.harness import checking, compiling, digests, environment
from fusewright.harness.cases import CheckCase, Family
from fusewright.runtime import backends, checks
from fusewright.runtime import target as targets


def _cases(
    family: Family, target: targets.Target | None, every_config: bool, drawn_from: int | None
) -> list[CheckCase]:
    """`drawn_from` is the seed of a thorough check."""
    thorough = drawn_from is not None
    configs = family.configs(target) if target and (every_config or thorough) else ()
    drawn = () if drawn_from is None else family.drawn(target or targets.INTERPRETER, drawn_from)
    return [*family.checks, *(case for case in configs if every_config or not case.variant), *drawn]


def _backends(
    case: CheckCase, target: targets.Target | None, device: torch.device, asked: str | None, thorough: bool
) -> tuple[str, ...]:
    """A thorough check also offers a tuned kernel the cases that it is not expected to serve."""
    names = checking.offered_backends(case, target, device, thorough)
    return names if asked is None else (asked,) if asked in (*names, "reference") else ()


def check(
    family: common.FamilyName = None,
    patterns: common.Patterns = None,
    backend: Annotated[str | None, typer.Option(help="Only this one. Default: each that has a kernel.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the inputs and the random cases.")] = 0,
    every_config: Annotated[bool, typer.Option("--every-config", help="Add every config, in each variant.")] = False,
    thorough: Annotated[bool, typer.Option("--thorough", help="Add every config, and random cases.")] = False,
    record: Annotated[Path | None, typer.Option(dir_okay=False, help="Add the results' digests to this file.")] = None,
    against: Annotated[Path | None, typer.Option(dir_okay=False, help="Require the digests in this file.")] = None,
    run_as: common.RunAs = None,
    workers: common.Workers = None,
    list_only: common.ListOnly = False,
) -> None:
    """Compare every kernel with its reference."""
    device, target = common.prepare(interpret=True, run_as=run_as)
    if (backend or backends.forced()) == "cpu":
        device, target = torch.device("cpu"), None
    selection = common.chosen(family, patterns, lambda f: _cases(f, target, every_config, seed if thorough else None))
    if list_only:
        common.list_and_exit(selection)
    common.require_kernels(target, backend)
    with common.user_errors():
        if backend := backend or backends.forced():
            checks.option("--backend", backend, backends.BACKENDS)
            with backends.backend(backend):  # these raise if it cannot run here
                if found := backends.target_for("any case", device):
                    backends.candidates("any case", "fusewright", found)
        old = digests.load(against) if against else {}
        new = digests.load(record) if record and record.exists() else {}
        if record:
            common.require_writable(record)

    common.announce(device, target, backend)
    tasks, family_of = [], {}
    for owner, case in selection:
        if names := _backends(case, target, device, backend, thorough):
            default = names[0] if not backend and names == checking.kernel_backends(case, target) else None
            tasks.append(checking.Task(case, names, device, seed, default))
            family_of[id(case)] = owner.name
    if not tasks:
        with common.user_errors():
            raise ValueError(f"none of these cases has a {backend} kernel")
    if thorough and len(tasks) > 2 and workers != 1:
        done = checking.check_all(tasks, workers)
    else:
        if target and target is not targets.INTERPRETER:
            common.compile_ahead([compiling.Job(t.case, target, name) for t in tasks for name in t.backends], workers)
        done = ((task, task.run()) for task in tasks)

    platform = environment.platform_key(device)
    failures, declined = common.Failures(), 0
    for task, outcomes in common.progress(done, "Checking", len(tasks)):
        title = f"{family_of[id(task.case)]} {task.case.name}"
        for name, outcome in zip(task.backends, outcomes, strict=True):
            if outcome.declined:
                declined += 1
                common.say(f"{'n/a':<7}{title:<45} {name:<10}{outcome.declined}")
                continue
            key = f"{title} {name} seed {seed}"
            problem, error = outcome.verdict.problem, outcome.verdict.error
            repeat = ["check", family_of[id(task.case)], "--case", task.case.name, "--seed", str(seed)]
            repeat += ["--backend", name] * (name != task.default)
            repeat += ["--thorough"] * thorough + ["--every-config"] * every_config + common.as_option(target)
            if record and not problem:
                new.setdefault(platform, {})[key] = dict(outcome.digests)
            if against and not problem:
                problem = digests.difference(old.get(platform, {}).get(key), outcome.digests)
                repeat += ["--against", str(against)]
            if problem:
                detail = f"\n  in {task.case.build}" if task.case.name.startswith("drawn/") else ""
                failures.report(f"{title} on {name}", problem + detail, *repeat)
            else:
                shown = "" if error is None else f"error {error:.1e}" if error else "exact"
                common.say(f"{'ok':<7}{title:<45} {name:<10}{shown}")

    if against and platform not in old:
        common.say(f"{against} has no records for {platform}. It has: {'; '.join(old) or 'none'}.")
    if record:
        digests.save(record, new)
        common.say(f"Recorded digests for {platform} in {record}.")
    if declined:
        common.say(f"Not counted: {declined} that a backend has no kernel for, and declined.")
    failures.finish(sum(len(task.backends) for task in tasks) - declined, "checks")
