"""Launching a kernel with little host time. Importing this needs Triton."""

import inspect
import math
from typing import Any

import numpy
import torch
from triton.runtime.jit import JITCallable

from fusewright.runtime import interpreter, offline, warming
from fusewright.runtime import target as targets


def _hash_callees_first(function: Any, seen: set[int]) -> None:
    """Triton's cache key for a function depends on which of its callees already have theirs.

    Left alone, a kernel would miss the disk cache in a process that had compiled other kernels first.
    """
    if not isinstance(function, JITCallable) or function.hash is not None or id(function) in seen:
        return
    seen.add(id(function))
    names = function.fn.__code__.co_names
    named = [function.fn.__globals__.get(name) for name in names]
    for callee in [*named, *(vars(module).get(name) for module in filter(inspect.ismodule, named) for name in names)]:
        _hash_callees_first(callee, seen)
    _ = function.cache_key


class Launch:
    """A kernel with its grid, trailing arguments and compiler options. Call it with the leading ones.

    The first call goes through Triton's dispatcher and later ones straight to the compiled kernel, so every
    call must bring the same dtypes and 16-byte alignments. A plan guarantees that.
    """

    def __init__(self, kernel: Any, device: torch.device, grid: tuple[int, ...], *fixed: Any, **options: Any) -> None:
        self._kernel, self._device, self._fixed = kernel, device.index, fixed
        self._grid = (*grid, 1, 1)[:3]
        self._options = {"enable_fp_fusion": True, **options}
        if not self._options.get("launch_pdl", True):
            del self._options["launch_pdl"]  # AMD's compiler does not know the option
        self._direct: Any = None

    def __call__(self, *tensors: Any) -> None:
        if self._direct is not None and warming.state.kernels is None and torch._C._cuda_getDevice() == self._device:
            run, handles = self._direct
            run(*self._grid, torch._C._cuda_getCurrentRawStream(self._device), *handles, *tensors, *self._fixed)
        elif math.prod(self._grid) > 0:
            self._dispatch((*tensors, *self._fixed))

    def _dispatch(self, arguments: tuple[Any, ...]) -> None:
        for function in (self._kernel, *self._fixed):
            _hash_callees_first(function, set())
        if warming.state.kernels is not None:
            warming.prepare(lambda: self._kernel.warmup(*arguments, grid=self._grid, **self._options), self._device)
        elif targets.stand_in is not None:
            offline.collect(self._kernel.warmup(*arguments, grid=self._grid, **self._options))
        elif targets.interpreting():
            with interpreter.exact_floats(), numpy.errstate(all="ignore"):
                self._kernel[self._grid](*arguments)
        else:
            with torch.cuda.device(self._device):
                compiled = self._kernel[self._grid](*arguments, **self._options)
            no_hooks = None, None, None
            self._direct = compiled.run, (compiled.function, compiled.packed_metadata, *no_hooks)
