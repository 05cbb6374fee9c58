"""Launching a kernel with little host time. Importing this needs Triton."""

import math
from typing import Any

import numpy
import torch

from fusewright.runtime import interpreter, offline
from fusewright.runtime import target as targets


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
        if self._direct is not None and torch._C._cuda_getDevice() == self._device:
            self._direct(*tensors, *self._fixed, stream=torch._C._cuda_getCurrentRawStream(self._device))
        elif math.prod(self._grid) > 0:
            self._dispatch((*tensors, *self._fixed))

    def _dispatch(self, arguments: tuple[Any, ...]) -> None:
        if targets.stand_in is not None:
            offline.collect(self._kernel.warmup(*arguments, grid=self._grid, **self._options))
        elif targets.interpreting():
            with interpreter.exact_floats(), numpy.errstate(all="ignore"):
                self._kernel[self._grid](*arguments)
        else:
            with torch.cuda.device(self._device):
                self._direct = self._kernel[self._grid](*arguments, **self._options)[self._grid]
