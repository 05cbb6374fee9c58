"""A plan: all that a call of one shape does, as a list of steps. Building one runs nothing and touches no memory.

A backend's `build` gets descriptions in place of tensors. They are meta tensors at made-up addresses, so every view
works on them and `data_ptr() % 16` is the real tensor's. Anything else, such as a copy or a cast, must be a step.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.runtime.target import Target

SPAN = 1 << 44  # buffer n begins at the address (n + 1) × SPAN, plus its distance from a multiple of 16


class Output(NamedTuple):
    """A new contiguous result."""

    shape: Sequence[int]
    dtype: torch.dtype


@dataclass(slots=True)
class Tma:
    """A kernel's argument: a TMA descriptor of a described tensor, for copies of `box`."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    buffer: int  # this and the next are as `Plan.locate` gives them
    offset: int


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # in the kernel's order
    options: dict[str, Any]  # the compiler's
    cluster: int = 1

    @property
    def functions(self) -> list[Any]:
        """The kernel, then any body that it is handed."""
        return [self.kernel, *filter(callable, self.arguments.values())]

    @property
    def name(self) -> str:
        """As profilers show it."""
        last = next(reversed(self.arguments.values()))  # a body usually comes last, which saves the search
        return (last if callable(last) else self.functions[-1]).fn.__name__


class Memset(NamedTuple):
    tensor: Tensor


class Torch(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Any, ...]


@functools.cache
def parameters(kernel: Callable[..., Any]) -> dict[str, bool]:
    """For each parameter of a kernel's Python function, whether it is a constexpr."""
    return {name: "constexpr" in str(each.annotation) for name, each in inspect.signature(kernel).parameters.items()}


@functools.cache
def _address_space(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty((1 << 62) // dtype.itemsize, dtype=dtype, device="meta")


@functools.cache
def _nothing(dtype: torch.dtype) -> Tensor:
    return _address_space(dtype)[:0]


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides: tuple[int, ...] = ()
    step = 1
    for size in shape[::-1]:
        strides = (step,) + strides
        step *= size or 1
    return strides


class Plan:
    """`buffers` describes the tensors that the call has, its results, and scratch. Steps run in order on one stream.

    Scratch lives from the first step that names it to the last, so a step must not reach it through another tensor.
    """

    def __init__(
        self, tensors: Sequence[Tensor | None], outputs: Sequence[Output], target: Target, device: torch.device
    ) -> None:
        self.target, self.device = target, device
        self.steps: list[Launch | Memset | Torch] = []
        self.launches: list[Launch] = []  # those of the steps
        self.buffers: list[Tensor] = []
        self.starts: list[int] = []  # the address of each buffer
        self.inputs = [
            t if t is None else self._describe(t.shape, t.stride(), t.dtype, t.data_ptr() & 15) for t in tensors
        ]
        self.first_output = len(self.buffers)
        self.outputs = [self._describe(shape, dense_strides(shape), dtype, 0) for shape, dtype in outputs]
        self.returned = len(outputs)  # the outputs after so many are scratch

    def _describe(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, misaligned: int) -> Tensor:
        start = (len(self.buffers) + 1) * SPAN + misaligned
        description = _address_space(dtype).as_strided(shape, strides, start // dtype.itemsize)
        self.buffers.append(description)
        self.starts.append(start)
        return description

    def locate(self, description: Tensor) -> tuple[int, int]:
        """The number of its buffer, and how many bytes into that buffer it begins."""
        address = int(description.storage_offset()) * description.itemsize
        if address < SPAN:
            raise ValueError("a step names a tensor that is no view of the plan's; copies and casts must be steps")
        number = address // SPAN - 1
        return number, address - self.starts[number]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Contiguous scratch, aligned to 256 bytes."""
        if shape == (0,):
            return _nothing(dtype)
        return self._describe(shape, dense_strides(shape), dtype, 0)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self.empty(shape, dtype)
        if math.prod(shape):
            self.steps.append(Memset(tensor))
        return tensor

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Contiguous scratch with the tensor's values."""
        copied = self.empty(tensor.shape, dtype or tensor.dtype)
        self.torch(Tensor.copy_, copied, tensor)
        return copied

    def contiguous(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor itself if it is contiguous and of this dtype, and otherwise a copy."""
        return tensor if tensor.is_contiguous() and dtype in (None, tensor.dtype) else self.copy(tensor, dtype)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view if the strides allow one, and otherwise a copy."""
        try:
            return tensor.view(shape)
        except (RuntimeError, ValueError):
            return self.copy(tensor).view(shape)

    def tma(
        self,
        tensor: Tensor,
        box: Sequence[int],
        *,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        swizzle: int = 128,
    ) -> Tma:
        """`shape` and `strides` (in elements) replace the tensor's own. `swizzle` is in bytes, or 0 for none."""
        shape, strides = tuple(shape or tensor.shape), tuple(strides or tensor.stride())
        return Tma(tensor, shape, strides, tuple(box), swizzle, *self.locate(tensor))

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        /,
        *,
        num_warps: int = 4,
        num_stages: int | None = None,
        maxnreg: int | None = None,
        pdl: bool = False,
        cluster: int = 1,
        **arguments: Any,
    ) -> None:
        """Arguments go by name. The fields of a named tuple that is given for a constexpr become constexprs too.

        An empty grid launches nothing. `cluster` is a number of consecutive blocks; see `device/cluster.py`.
        """
        names = parameters(kernel.fn)
        if not len(ordered := names | arguments) == len(names) == len(arguments):
            raise TypeError(f"{kernel.fn.__name__} lacks or does not take {sorted(arguments.keys() ^ names.keys())}")
        options: dict[str, Any] = {"num_warps": num_warps, "enable_fp_fusion": True}
        if self.target.vendor == "cuda":  # an older GPU's instructions are still assembled for the GPU at hand
            options["arch"] = f"sm{self.target.arch}"
        for name, value in ("num_stages", num_stages), ("maxnreg", maxnreg), ("launch_pdl", pdl):
            if value:  # AMD's compiler knows neither of the last two
                options[name] = value
        if math.prod(grid) > 0:
            self.steps.append(launch := Launch(kernel, grid, ordered, options, cluster))
            self.launches.append(launch)

    def torch(self, function: Callable[..., object], *arguments: Any) -> None:
        """A step in PyTorch, such as a copy or cuBLAS. It gets real tensors for descriptions, and writes to them."""
        self.steps.append(Torch(function, arguments))
