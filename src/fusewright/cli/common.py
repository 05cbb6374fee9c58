"""Options and output that the commands share."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TypeVar

import rich.box
import rich.console
import rich.progress
import rich.table
import torch
import typer

from fusewright.harness import cases, compiling, environment
from fusewright.harness.cases import Case, Family
from fusewright.harness.families import FAMILIES
from fusewright.harness.tables import Table
from fusewright.runtime import backends, checks
from fusewright.runtime import target as targets

MAX_NAMED_FAILURES = 10
Item = TypeVar("Item")
FamilyName = Annotated[str | None, typer.Argument(metavar="[FAMILY]", help=f"One of: {', '.join(FAMILIES)}.")]
Patterns = Annotated[
    list[str] | None, typer.Option("--case", "-k", help="Only cases with this name or shell pattern. May be repeated.")
]
ListOnly = Annotated[bool, typer.Option("--list", help="Print the names of the cases, and run nothing.")]
RunAs = Annotated[
    str | None, typer.Option("--as", help=f"Run an older GPU's instructions on this one: {', '.join(targets.RUN_AS)}.")
]
Workers = Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="Worker processes. Default: one a core.")]


def console() -> rich.console.Console:
    """Leaves brackets and numbers as they are, and does not squeeze tables that go to a file."""
    return rich.console.Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)


def say(text: str, style: str | None = None) -> None:
    console().print(text, style=style, soft_wrap=True)


def show(table: Table) -> None:
    drawn = rich.table.Table(title=table.title, title_justify="left", box=rich.box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for index, column in enumerate(table.columns):
        drawn.add_column(column, justify="right" if index else "left", overflow="fold")
    for cells in table.cells():
        drawn.add_row(*cells)
    console().print(drawn)


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """A bar on a terminal, and one line elsewhere. No thread redraws it, since that would disturb the host timer."""
    terminal = rich.console.Console(stderr=True)
    if not terminal.is_terminal:
        terminal.print(f"{description}...", highlight=False)
    return rich.progress.track(
        items,
        description,
        total,
        auto_refresh=False,
        console=terminal,
        transient=True,
        disable=not terminal.is_terminal,
    )


@contextmanager
def user_errors() -> Iterator[None]:
    """Turns a bad option or file into a message and exit status 2."""
    try:
        yield
    except (OSError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from error


def families(name: str | None) -> list[Family]:
    if name is None:
        return list(FAMILIES.values())
    checks.option("the family", name, FAMILIES)
    return [FAMILIES[name]]


def chosen(
    name: str | None, patterns: list[str] | None, cases_of: Callable[[Family], Sequence[Case]]
) -> list[tuple[Family, Case]]:
    with user_errors():
        every_case = [(family, case) for family in families(name) for case in cases_of(family)]
        return cases.matching(every_case, patterns or [], lambda pair: pair[1].name)


def list_and_exit(selection: Iterable[tuple[Family, cases.CheckCase | cases.BenchCase]]) -> None:
    say("\n".join(dict.fromkeys(f"{family.name} {case.name}" for family, case in selection)))
    raise typer.Exit


def require_writable(path: Path) -> None:
    """Fails before a long run, not after it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written")


def compile_ahead(jobs: Sequence[compiling.Job], workers: int | None, run_length: int = 1) -> None:
    """Fills Triton's cache on all cores. A kernel that fails here fails again, and is reported, when it runs."""
    if len(jobs) > 2 and workers != 1:
        for _ in progress(compiling.compile_all(jobs, workers, run_length=run_length), "Compiling", len(jobs)):
            pass


def prepare(
    *, interpret: bool, timed: bool = False, run_as: str | None = None
) -> tuple[torch.device, targets.Target | None]:
    """The device and its target. With `interpret`, kernels run in Triton's interpreter where there is no GPU."""
    device = environment.default_device()
    with user_errors():
        backends.forced()  # raises if FUSEWRIGHT_BACKEND names none
        if timed and device.type == "cuda" and targets.interpreting():
            raise ValueError("kernels cannot be timed while TRITON_INTERPRET is set")
        if run_as is not None:
            if device.type != "cuda" or torch.version.hip or targets.interpreting() or not targets.has_triton():
                raise ValueError("--as needs an NVIDIA GPU and Triton; `fusewright compile --target` needs no GPU")
            checks.option("--as", run_as, targets.RUN_AS)
            os.environ["FUSEWRIGHT_RUN_AS"] = run_as  # worker processes read it too
        if interpret and device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported
        return device, targets.target_of(device)


def require_kernels(target: targets.Target | None, backend: str | None) -> None:
    """Says once that the GPU is too old, and not for every case."""
    with user_errors():
        if target and (backend or backends.forced()) != "reference" and (reason := targets.too_old(target)):
            raise ValueError(reason)


def as_option(target: targets.Target | None) -> list[str]:
    """For a command that repeats a case."""
    return ["--as", str(target)] if target and target.real_arch else []


def announce(device: torch.device, target: targets.Target | None, backend: str | None) -> None:
    """Says what the checks will run on."""
    if backend == "reference":
        say("Checking the reference backend only.")
    elif backend == "cpu":
        say("Checking the cpu backend only.")
    elif target is None:
        say("Triton is not installed: checking plain PyTorch only.")
    elif target is targets.INTERPRETER:
        reason = "TRITON_INTERPRET is set" if device.type == "cuda" else "No GPU found"
        say(f"{reason}: the portable kernels run in Triton's interpreter, and the tuned GPU kernels do not run.")
    else:
        say(f"Checking on {environment.device_name(device)}{'' if target.real_arch else f' ({target})'}.")


class Failures:
    """Prints each error once, and for every failed case the command that repeats it."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._first_with: dict[str, str] = {}  # by problem

    def report(self, name: str, problem: str, *repeat: str) -> None:
        self._names.append(name)
        first = self._first_with.setdefault(problem, name)
        say(f"FAILED {name}: {problem if first == name else f'the same error as {first}'}", "red")
        say(f"  repeat with: {shlex.join(['fusewright', *repeat])}")

    def finish(self, total: int, noun: str) -> None:
        """Exits with status 1 if anything failed."""
        if self._names:
            more = ["..."] * (len(self._names) > MAX_NAMED_FAILURES)
            named = "; ".join(self._names[:MAX_NAMED_FAILURES] + more)
            say(f"{len(self._names)} of {total} {noun} failed: {named}", "bold red")
            raise typer.Exit(1)
        say(f"{total} of {total} {noun} passed.", "green")
