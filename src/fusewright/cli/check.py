"""`fusewright check`."""

import os
from pathlib import Path
from typing import Annotated

import torch
import typer

from fusewright.cli import common
from fusewright.harness import checking, compiling, digests, environment
from fusewright.runtime import backends, checks
from fusewright.runtime import target as targets


def _announce(device: torch.device, target: targets.Target | None, backend: str | None) -> None:
    if backend == "reference":
        common.say("Checking the reference backend only.")
    elif target is None:
        common.say("Triton is not installed: checking the reference backend only.")
    elif target is targets.INTERPRETER:
        reason = "TRITON_INTERPRET is set" if device.type == "cuda" else "No GPU found"
        common.say(f"{reason}: the portable kernels run in Triton's interpreter, and the Hopper kernels do not run.")
    else:
        common.say(f"Checking on {environment.device_name(device)} ({target}).")


def check(
    family: common.FamilyName = None,
    patterns: common.Patterns = None,
    backend: Annotated[str | None, typer.Option(help="Only this one. Default: each that has a kernel.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the inputs.")] = 0,
    every_config: Annotated[bool, typer.Option("--every-config", help="Add a case for every config.")] = False,
    record: Annotated[Path | None, typer.Option(dir_okay=False, help="Add the results' digests to this file.")] = None,
    against: Annotated[Path | None, typer.Option(dir_okay=False, help="Require the digests in this file.")] = None,
    workers: common.Workers = None,
    list_only: common.ListOnly = False,
) -> None:
    """Compare every kernel with its reference."""
    device = environment.default_device()
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported
    target = targets.target_of(device)
    selection = common.chosen(
        family, patterns, lambda f: [*f.checks, *(f.configs(target) if every_config and target else ())]
    )
    if list_only:
        common.list_and_exit(selection)
    with common.user_errors():
        if backend := backend or backends.forced():
            checks.option("--backend", backend, backends.BACKENDS)
        if backend == "hopper":
            with backends.backend(backend):
                backends.select("any case", device)
        old = digests.load(against) if against else {}
        new = digests.load(record) if record and record.exists() else {}
        if record:
            common.require_writable(record)

    _announce(device, target, backend)
    runs = [
        (owner.name, case, name)
        for owner, case in selection
        for name in ([backend] if backend else checking.kernel_backends(case, target))
        if name != "hopper" or case.tuned
    ]
    if not runs:
        with common.user_errors():
            raise ValueError("none of these cases has a Hopper kernel")
    if target and target is not targets.INTERPRETER:
        common.compile_ahead([compiling.Job(case, target, name) for _, case, name in runs], workers)

    platform = environment.platform_key(device)
    failures = []
    for owner, case, name in common.progress(runs, "Checking"):
        outcome = checking.check(case, name, device, seed)
        key = f"{owner} {case.name} {name} seed {seed}"
        problem, error = outcome.verdict.problem, outcome.verdict.error
        repeat = ["check", owner, "--case", case.name, "--backend", name, "--seed", str(seed)]
        repeat += ["--every-config"] * every_config
        if record and not problem:
            new.setdefault(platform, {})[key] = dict(outcome.digests)
        if against and not problem:
            problem = digests.difference(old.get(platform, {}).get(key), outcome.digests)
            repeat += ["--against", str(against)]
        if problem:
            failures.append((f"{owner} {case.name} on {name}", problem, *repeat))
        shown = "" if error is None else f"error {error:.1e}" if error else "exact"
        common.say(f"{'FAILED' if problem else 'ok':<7}{f'{owner} {case.name}':<46}{name:<10}{shown}")

    for found in failures:
        common.failure(*found)
    if against and platform not in old:
        common.say(f"{against} has no records for {platform}. It has: {'; '.join(old) or 'none'}.")
    if record:
        digests.save(record, new)
        common.say(f"Recorded digests for {platform} in {record}.")
    common.finish(len(failures), len(runs), "checks")
