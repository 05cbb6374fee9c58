"""Which kernels calls launch, against all that the package has. Importing this needs Triton."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from triton.runtime.jit import JITFunction

import fusewright
from fusewright.runtime import target as targets
from fusewright.runtime.launch import Launch, callees

# For each launch, its entry point and then any body that it is handed. A set would fix their cache keys too early.
Launched = list[tuple[Any, ...]]


@contextmanager
def launches(stand_in: targets.Target | None = None) -> Iterator[Launched]:
    """Collects the kernels of plans that are new. Given a target, CPU tensors stand for its own and nothing is run."""
    found: Launched = []
    dispatch = Launch._dispatch

    def note(launch: Launch, arguments: tuple[Any, ...]) -> None:
        found.append((launch._kernel, *(each for each in arguments if isinstance(each, JITFunction))))
        if stand_in is None:
            dispatch(launch, arguments)

    with mock.patch.object(Launch, "_dispatch", note), mock.patch.object(targets, "stand_in", stand_in):
        yield found


def _full_name(function: Any) -> str:
    return f"{function.fn.__module__}.{function.fn.__name__}"


def names(launched: Launched) -> list[str]:
    """As profilers show them."""
    return sorted({functions[-1].fn.__name__ for functions in launched})


def full_names(launched: Launched) -> list[str]:
    """With their modules, since the two backends may use one name."""
    return sorted({_full_name(functions[-1]) for functions in launched})


def reached(launched: Launched) -> set[str]:
    """The full names of these kernels, and of every device function that they name."""
    seen, waiting = dict[int, Any](), [function for functions in launched for function in functions]
    while waiting:
        if id(function := waiting.pop()) not in seen:
            seen[id(function)] = function
            waiting += callees(function)
    return set(map(_full_name, seen.values()))


def every_function(packages: Iterable[str]) -> set[str]:
    """The full names of all kernels and device functions in these subpackages."""
    found = set()
    for package in (importlib.import_module(f"{fusewright.__name__}.{name}") for name in packages):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            values = vars(importlib.import_module(module.name)).values()
            found |= {_full_name(value) for value in values if isinstance(value, JITFunction)}
    return {name for name in found if name.startswith(f"{fusewright.__name__}.")}
