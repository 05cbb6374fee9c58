"""Compiling ahead of serving: calls take their usual path, up to the launch of each kernel."""

import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

from fusewright.runtime import backends, checks
from fusewright.runtime import target as targets


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.kernels: dict[str, str] | None = None  # during a warm-up, the name of each kernel by its hash


state = _ThreadState()


def prepare(build: Callable[[], Any], device: int | None) -> None:
    """Takes the place of a launch during a warm-up. `build` gives Triton's compiled kernel."""
    if targets.interpreting():
        return
    with torch.cuda.device(-1 if device is None else device):
        compiled = build()
        if targets.stand_in is None:
            _ = compiled.run  # builds its launcher, and loads its code
    assert state.kernels is not None
    state.kernels[compiled.hash] = compiled.name


def _compiles_on(device: torch.device) -> bool:
    return backends.forced() != "reference" and targets.target_of(device) not in (None, targets.INTERPRETER)


def rehearse(implementation: Callable[..., Any], fake: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """An operator's call during a warm-up. Its results are zeros, since stray indices could crash the caller."""
    device = next(leaf.device for leaf in _pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph that is captured inside warmup would lack its kernels; capture it afterwards")
    results = (implementation if _compiles_on(device) else fake)(*arguments)
    return _pytree.tree_map_only(torch.Tensor, torch.Tensor.zero_, results)


def _largest_first(name: str, sizes: Iterable[int]) -> list[int]:
    """In this order, PyTorch's allocator serves every later call from the first one's blocks."""
    if not isinstance(sizes, Iterable):
        raise TypeError(f"{name} is a {type(sizes).__name__}; accepted: ints, such as range(1, 257)")
    sizes = list(sizes)
    checks.integer(f"the number of {name}", len(sizes), 1)
    for size in sizes:
        checks.integer(f"one of {name}", size, 0)
    return sorted(set(sizes), reverse=True)


def warmup(step: Callable[..., object], *sizes: Iterable[int]) -> list[str]:
    """Compiles and loads every kernel that `step` needs at these sizes, and runs none of them.

    Inside `step`, operators check their arguments, write to no tensor and return zeros. So it may use the real cache
    and weights, and its other tensors may hold anything. PyTorch's own operators run as usual, and so do other threads.

    Args:
        step: calls operators as serving will: with the same dtypes, widths, strides and options. It may run a backward.
        sizes: for each argument of `step`, the values that it will take, such as `range(1, 257)` for a batch size.
            `step` is called with every combination, or once if there are none.

    Returns:
        A name for each kernel that is now ready. Without a GPU there are none.
    """
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; accepted: a function of {len(sizes)} sizes")
    ordered = [_largest_first(f"sizes[{place}]", each) for place, each in enumerate(sizes)]
    kernels: dict[str, str] = {}
    previous, state.kernels = state.kernels, kernels
    try:
        with torch.autograd.set_multithreading_enabled(False):  # a backward must run on this thread too
            for combination in itertools.product(*ordered):
                step(*combination)
    finally:
        state.kernels = previous
    return sorted(kernels.values())
