"""Which of the three backends serves a call, and how users force or observe that."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusewright.runtime import settings
from fusewright.runtime import target as targets

BACKENDS = ("hopper", "portable", "reference")


@dataclass(frozen=True)
class Dispatch:
    """How one call was served."""

    operator: str
    backend: str
    kernel: str
    config: object = None


class CannotServe(ValueError):
    """The forced backend has no kernel for a call."""


class Choice(NamedTuple):
    """Of a Hopper kernel, by `select` and not by the user."""

    operator: str
    target: targets.Target


class _ThreadState(threading.local):
    def __init__(self) -> None:  # torch.compile in torch 2.11 would read a default on the class, and not the thread's
        self.forced: str | None = None
        self.traces: tuple[list[Dispatch], ...] = ()
        self.choice: Choice | None = None


_state = _ThreadState()
_backend_variable = settings.variable("FUSEWRIGHT_BACKEND")
_withdrawn: set[Choice] = set()
_withdrawing = threading.Lock()


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} is {name!r}; accepted: {', '.join(BACKENDS)}")
    return name


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces "hopper", "portable" or "reference" on this thread. A call that it cannot serve raises."""
    previous, _state.forced = _state.forced, _known(name, "backend")
    try:
        yield
    finally:
        _state.forced = previous


@contextmanager
def trace() -> Iterator[list[Dispatch]]:
    """Collects the backend, kernel and config of each call that this thread makes inside the block."""
    calls: list[Dispatch] = []
    previous, _state.traces = _state.traces, (*_state.traces, calls)
    try:
        yield calls
    finally:
        _state.traces = previous


def record(dispatch: Dispatch) -> None:
    for calls in _state.traces:
        calls.append(dispatch)


def forced() -> str | None:
    name = _state.forced or _backend_variable()
    return _known(name, "FUSEWRIGHT_BACKEND") if name else None


def take_choice() -> Choice | None:
    """The latest that this thread has made since it last asked."""
    choice, _state.choice = _state.choice, None
    return choice


def withdraw(choice: Choice) -> bool:
    """Keeps `select` from making this choice again. Returns whether it could until now."""
    with _withdrawing:
        is_new = choice not in _withdrawn
        _withdrawn.add(choice)
    return is_new


def select(operator: str, device: torch.device, *, tuned: bool = False, obstacle: str | None = None) -> str:
    """The backend for a call on `device`.

    `tuned` says that the operator has a Hopper kernel, and `obstacle` why that kernel cannot take this
    call. An operator without one has a single GPU kernel, which on sm_90 answers to both names.
    """
    name, target = forced(), targets.target_of(device)
    if name == "reference":
        return name
    if name is None and (target is None or (device.type != "cuda" and targets.stand_in is None)):
        return "reference"
    if target is None:
        need = "Triton is not installed" if not targets.has_triton() else f"its tensors are on {device}"
        hint = " (TRITON_INTERPRET=1 runs it on the CPU)" if name == "portable" and targets.has_triton() else ""
        raise CannotServe(f"the {name} backend cannot serve {operator}: {need}{hint}")
    if not target.is_hopper:
        obstacle = f"it needs an sm_90 GPU, and the target is {target}"
    if name == "hopper" and obstacle:
        raise CannotServe(f"the hopper backend cannot serve {operator}: {obstacle}")
    if not tuned or obstacle or name == "portable":
        return "portable"
    if name is None:
        if Choice(operator, target) in _withdrawn:
            return "portable"
        _state.choice = Choice(operator, target)
    return "hopper"
