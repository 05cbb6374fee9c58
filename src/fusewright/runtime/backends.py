"""The table of backends, which of them serves a call, and how users force or observe that.

A backend of an operator is a module of its name in the operator's folder, with three functions:

    unsupported(call, target) -> str | None    why it cannot serve the call
    choose(call, target) -> config             a formula or a small table, with nothing timed
    build(plan, call, config) -> None          the steps, on descriptions of the tensors

To support a new GPU, add a row to `TABLE`, and such a module to each operator that has a kernel for it.

The `cpu` backend has no target and no plan. Its module has two functions, which run once for each shape:

    unsupported(call) -> str | None            why the reference serves the call instead
    build(call) -> function                    gives a call's results, as the reference does; it keeps no tensor
"""

import functools
import importlib
import importlib.util
import signal
import subprocess
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from fusewright.runtime import internals
from fusewright.runtime import target as targets
from fusewright.runtime.target import Target

Result = TypeVar("Result")


class Backend(NamedTuple):
    name: str
    needs: str
    runs_on: Callable[[Target], bool]


TABLE: tuple[Backend, ...] = (  # the best first
    Backend("hopper", "an sm_90 GPU", lambda target: (target.vendor, target.arch) == ("cuda", 90)),
    Backend("ampere", "an NVIDIA GPU from sm_80 on", lambda target: target.vendor == "cuda" and int(target.arch) >= 80),
    Backend("portable", "Triton", lambda target: True),
)
BACKENDS = (*(each.name for each in TABLE), "cpu", "reference")
# From `unsupported`: the backend has no kernel of its own for such calls, so the next serves them even if it is forced.
DEFER = "it shares the next backend's kernel"


@dataclass(frozen=True)
class Dispatch:
    """How one call was served. `kernel` joins the names of those that it launched with "+"."""

    operator: str
    backend: str
    kernel: str
    config: object = None


class CannotServe(ValueError):
    """The forced backend has no kernel for a call."""


class BuildError(RuntimeError):
    """A kernel did not import, compile or load. Triton's own exception is the cause."""


class _ThreadState(threading.local):
    def __init__(self) -> None:  # torch.compile in torch 2.11 would read a default on the class, and not the thread's
        self.forced: str | None = None
        self.traces: tuple[list[Dispatch], ...] = ()


state = _ThreadState()
_backend_variable = internals.variable("FUSEWRIGHT_BACKEND")
_withdrawn: dict[tuple[str, str, Target], object] = {}  # an operator's folder, a backend and a target


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; accepted: {', '.join(BACKENDS)}")
    return name


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces "hopper", "ampere", "portable", "cpu" or "reference" on this thread. A call that it cannot serve raises.

    "cpu" is the default for CPU tensors, and leaves the calls that it has no quicker way for to the reference.
    """
    previous, state.forced = state.forced, _known(name, "backend")
    try:
        yield
    finally:
        state.forced = previous


@contextmanager
def trace() -> Iterator[list[Dispatch]]:
    """Collects the backend, kernels and config of each call that this thread makes inside the block."""
    calls: list[Dispatch] = []
    previous, state.traces = state.traces, (*state.traces, calls)
    try:
        yield calls
    finally:
        state.traces = previous


def forced() -> str | None:
    name = state.forced or _backend_variable()
    return _known(name, "FUSEWRIGHT_BACKEND") if name else None


def target_for(operator: str, device: torch.device, stand_in: Target | None = None) -> Target | None:
    """What to build a call's kernels for, or None if `cpu` or the reference serves it."""
    name = forced()
    if name == "cpu" and device.type != "cpu":
        raise CannotServe(f"the cpu backend cannot serve {operator}: its tensors are on {device}")
    if name in ("cpu", "reference") or (name is None and stand_in is None and device.type != "cuda"):
        return None
    target = stand_in or targets.target_of(device)
    if target is None and name is not None:
        need = "Triton is not installed" if not targets.has_triton() else f"its tensors are on {device}"
        hint = " (TRITON_INTERPRET=1 runs it on the CPU)" if name == "portable" and targets.has_triton() else ""
        raise CannotServe(f"the {name} backend cannot serve {operator}: {need}{hint}")
    if target and (reason := targets.too_old(target)):
        raise CannotServe(f"no backend can serve {operator}: {reason}")
    return target


@functools.cache
def _has_module(package: str, name: str) -> bool:
    return importlib.util.find_spec(f"{package}.{name}") is not None


def on_cpu(package: str) -> list[str]:
    """The backends that an operator tries for CPU tensors, in order, unless one with kernels is forced."""
    return ["cpu", "reference"] if forced() != "reference" and _has_module(package, "cpu") else ["reference"]


def candidates(operator: str, package: str, target: Target) -> list[str]:
    """The backends to try, in order. An operator that lacks the forced one has a single kernel for it and the next."""
    name, rows = forced(), TABLE
    if name is not None:
        rows = TABLE[BACKENDS.index(name) :]
        if not rows[0].runs_on(target):
            reason = f"it needs {rows[0].needs}, and the target is {target}"
            raise CannotServe(f"the {name} backend cannot serve {operator}: {reason}")
    usable = [row.name for row in rows if row.runs_on(target) and _has_module(package, row.name)]
    return [each for each in usable if each == name or (package, each, target) not in _withdrawn]


@functools.cache
def load(package: str, name: str) -> Any:
    """Imports a module of kernels. If that fails, in a `build` too, the next backend serves the call."""
    try:
        return importlib.import_module(f"{package}.{name}")
    except Exception as error:
        raise BuildError(f"{package}.{name} cannot be imported") from error


def first_to_serve(
    operator: str, package: str, call: Any, target: Target, attempt: Callable[[str, Any], Result]
) -> Result:
    """Calls `attempt` with the name and module of the best backend that supports the call and whose kernels build.

    A later Triton may fail to build a tuned kernel. Only a failure that repeats counts, and one of the machine's, such
    as a full disk, is raised, so that the next call tries again. Nothing has been launched by then.
    """
    names, reason = candidates(operator, package, target), None
    for name in names:
        for is_retry in False, True:
            try:
                module = load(package, name)
                if (reason := module.unsupported(call, target)) is None:
                    return attempt(name, module)
                if name == forced() and reason is not DEFER:
                    raise CannotServe(f"the {name} backend cannot serve {operator}: {reason}")
                break
            except BuildError as error:
                if name in (forced(), names[-1]) or (is_retry and _is_passing(error)):
                    raise error.__cause__ or error from getattr(error.__cause__, "__cause__", None)
                if is_retry:
                    _withdraw(operator, (package, name, target), error)
    raise CannotServe(f"no backend can serve {operator} on {target}: {reason}")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Triton gives one exception for each function that it was inside."""
    while error is not None:
        yield error
        error = error.__cause__


def _is_passing(error: BaseException) -> bool:
    """Whether the machine was at fault and not the kernel: a full disk, no memory left, a killed assembler."""
    stops = -signal.SIGINT, -signal.SIGKILL, -signal.SIGTERM
    return any(
        isinstance(each, OSError | MemoryError)
        or "out of memory" in str(each)
        or (isinstance(each.__context__, subprocess.CalledProcessError) and each.__context__.returncode in stops)
        for each in _chain(error)
    )


def _withdraw(operator: str, key: tuple[str, str, Target], error: BuildError) -> None:
    """For the whole operator: a compile that fails is not cached, so each new shape would wait for it again."""
    import triton

    *_, cause = _chain(error)
    if _withdrawn.setdefault(key, mine := object()) is mine:
        warnings.warn(
            f"A {key[1].capitalize()} kernel of {operator} cannot be built with Triton {triton.__version__}, so slower "
            f"kernels take its place. The cause is {type(cause).__name__}: {str(cause).strip()}",
            RuntimeWarning,
            stacklevel=2,
        )
