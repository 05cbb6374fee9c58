"""What a family gives the harness. A case's `build` is sent to other processes, so it must pickle."""

import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

import torch

import fusewright
from fusewright.harness.accuracy import Expected, exactly
from fusewright.harness.inputs import BulkInputs, Inputs
from fusewright.runtime import backends
from fusewright.runtime.target import Target

Ceiling = Literal["read", "copy", "matmul"]
Timer = Literal["graph", "host"]


@dataclass(frozen=True)
class Trial:
    """A call, and what it should give. Both are keyed by the name of an output or a gradient."""

    call: Callable[[], Mapping[str, torch.Tensor]]
    expect: Callable[[], Mapping[str, Expected]]  # runs first, so `call` may overwrite its inputs
    varying: tuple[str, ...] = ()  # results whose bits may differ from run to run, and so get no digest


@dataclass(frozen=True)
class CheckCase:
    name: str
    operator: str  # the public function that it calls, such as "mla.decode"
    build: Callable[[Inputs], Trial]
    # The backends that must serve it besides `portable`. True stands for all that its operator has for GPUs.
    tuned: bool | tuple[str, ...] = False
    variant: bool = False  # another case reaches its config, with other addressing or another format

    def requires(self, backend: str) -> bool:
        """Whether it fails if that backend declines it."""
        if backend in ("portable", "reference"):
            return True
        return backend in self.tuned if isinstance(self.tuned, tuple) else self.tuned and backend != "cpu"


@dataclass(frozen=True)
class Contender:
    """One implementation of a workload."""

    calls: Sequence[Callable[[], Any]]  # one for each copy of the inputs
    trial: Trial


@dataclass(frozen=True)
class Peer:
    name: str
    package: str  # the peer is left out where this cannot be found
    build: Callable[[], Contender]


@dataclass(frozen=True)
class Workload:
    ours: Contender
    nbytes: int  # the traffic that no implementation can avoid
    flops: int = 0
    ceilings: tuple[Ceiling, ...] = ()
    peers: Sequence[Peer] = ()


@dataclass(frozen=True)
class BenchCase:
    name: str  # cases whose names agree up to the last "/" share a geometric mean
    build: Callable[[BulkInputs], Workload]
    timer: Timer = "graph"


@dataclass(frozen=True)
class Family:
    name: str
    checks: Sequence[CheckCase]
    benchmarks: Sequence[BenchCase]
    small_benchmarks: Sequence[BenchCase]
    # Cases that, together, reach every config that can be chosen on a target.
    configs: Callable[[Target], Sequence[CheckCase]] = lambda target: ()
    # Random cases for a target, from a seed. Their names do not depend on either.
    drawn: Callable[[Target, int], Sequence[CheckCase]] = lambda target, seed: ()
    # Pairs of benchmark names, by a label for the first one's time over the second's.
    ratios: Mapping[str, tuple[str, str]] = field(default_factory=dict)


Case = TypeVar("Case", CheckCase, BenchCase)
Item = TypeVar("Item")


def backends_on(target: Target) -> tuple[str, ...]:
    """The backends with kernels that run on a target, best first."""
    return tuple(row.name for row in backends.TABLE if row.runs_on(target))


@functools.cache
def has_backend(operator: str, backend: str) -> bool:
    """Whether the folder of a public function, such as "mla.decode", holds that backend."""
    folder = functools.reduce(getattr, operator.split("."), fusewright).__module__.rpartition(".")[0]
    return importlib.util.find_spec(f"{folder}.{backend}") is not None


def sampled(
    calls: Sequence[Callable[[], torch.Tensor]],
    count: int,
    exact: Callable[[list[int]], torch.Tensor],
    limit: float,
    view: Callable[[torch.Tensor], torch.Tensor] = lambda out: out,
) -> Contender:
    """`view` of a call's result is bf16 [count, ...], all finite. Its first, middle and last items meet `exact`."""
    sample = sorted({0, count // 2, count - 1})

    def call() -> dict[str, torch.Tensor]:
        out = view(calls[-1]())
        return {"out": out[sample], "finite": out.isfinite().flatten(1).all(1)}

    def expect() -> dict[str, Expected]:
        values = exact(sample)
        finite = values.new_ones(count, dtype=torch.bool)
        return {"out": Expected(values, torch.bfloat16, limit), "finite": exactly(finite)}

    return Contender(calls, Trial(call, expect))


def matching(items: Sequence[Item], patterns: Sequence[str], name_of: Callable[[Item], str]) -> list[Item]:
    """The items whose names match any of the shell patterns; all of them if there is none."""
    for pattern in patterns:
        if not any(fnmatchcase(name_of(item), pattern) for item in items):
            hint = f"their names are like {name_of(items[0])!r}" if items else "there is none"
            raise ValueError(f"no case matches {pattern!r}; {hint}")
    return [item for item in items if any(fnmatchcase(name_of(item), pattern) for pattern in patterns or ["*"])]
