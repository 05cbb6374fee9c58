"""Compiling a plan's kernels, side by side and once for each specialisation. Importing this needs Triton."""

import contextvars
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.runtime import driver, internals
from fusewright.runtime.backends import BuildError
from fusewright.runtime.plan import SPAN, Launch, Plan, Tma, parameters


@dataclass(eq=False)
class Kernel:
    compiled: Any  # Triton's CompiledKernel
    function: driver.Function | None = None  # once it is loaded, unless Triton's own launcher must run it
    is_loaded: bool = False


class Flat(NamedTuple):
    key: Hashable  # holds all that Triton may specialise on
    leaves: list[Any]  # the arguments that are no constexprs, with tuples opened and an address for each description
    buffers: set[int]  # the numbers of those that they lie in


_by_key: dict[Hashable, Kernel] = {}
_by_hash: dict[Hashable, Kernel] = {}  # several keys may mean one kernel, since ours are finer than Triton's


def _flatten(values: Iterable[Any], key: list[Any], leaves: list[Any], buffers: set[int], plan: Plan) -> None:
    for value in values:
        if value is None:
            key.append(None)
        elif (kind := type(value)) is int:  # Triton tells apart 1, multiples of 16, and each width
            key.append(0 if value == 1 else (1 if value & 15 else 2) if -(2**31) <= value < 2**31 else _wide(value))
        elif kind is Tensor:
            address = value.data_ptr()
            key += value.dtype, address & 15 == 0
            if address >= SPAN or value.numel():  # an empty tensor's is 0
                buffers.add(address // SPAN - 1 if address >= SPAN else plan.locate(value)[0])
            value = address
        elif kind is float or kind is bool:
            key.append(kind)
        elif kind is Tma:
            key += value.tensor.dtype, value.box, value.swizzle
            buffers.add(value.buffer)
        elif isinstance(value, tuple):
            key += kind, len(value)
            _flatten(value, key, leaves, buffers, plan)
            continue
        else:
            raise TypeError(f"a kernel's argument is a {kind.__name__}; accepted for a constexpr parameter only")
        leaves.append(value)


def _wide(value: int) -> Hashable:
    return value & 15 == 0, value >= 2**63


@functools.cache
def _selectors(function: Callable[..., Any]) -> tuple[list[bool], list[bool]]:
    """For each parameter, whether it is a constexpr, and whether it is not."""
    constant = list(parameters(function).values())
    return constant, [not each for each in constant]


def flatten(launch: Launch, plan: Plan) -> Flat:
    values, (constant, variable) = launch.arguments.values(), _selectors(launch.kernel.fn)
    # Hashing a Triton function would fix its cache key too early.
    key: list[Any] = [id(launch.kernel), plan.target, plan.device, *launch.options.items()]
    key += [id(value) if callable(value) else value for value in compress(values, constant)]
    leaves: list[Any] = []
    buffers: set[int] = set()
    _flatten(compress(values, variable), key, leaves, buffers, plan)
    return Flat(tuple(key), leaves, buffers)


def replace_tensors(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    """An argument as Triton takes it, with something else for each description."""
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, Tma):
        return descriptor(replace(value.tensor), value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([replace_tensors(each, replace) for each in value])
    return value


def descriptor(base: Any, tma: Tma) -> Any:
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(tma.swizzle, 8 * tma.tensor.itemsize, rank=len(tma.box))
    return TensorDescriptor(base, list(tma.shape), list(tma.strides), list(tma.box), layout)


def triton_arguments(launch: Launch, replace: Callable[[Tensor], Any]) -> list[Any]:
    """Triton passes a constexpr tuple's fields on to device functions only if they are constexprs themselves."""
    return [
        value._make(map(tl.constexpr, value))
        if constant and hasattr(value, "_make")
        else replace_tensors(value, replace)
        for value, constant in zip(launch.arguments.values(), parameters(launch.kernel.fn).values(), strict=True)
    ]


class _Pointer:
    """As much of a tensor as Triton needs to compile for it."""

    def __init__(self, description: Tensor) -> None:
        self.dtype, self.data_ptr, self._description = description.dtype, description.data_ptr, description

    def ptr_range(self) -> int:
        """AMD's compiler specialises on whether this is under 2 GiB."""
        t = self._description
        return t.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)))


def _on_device(plan: Plan) -> torch.cuda.device:
    return torch.cuda.device(plan.device if plan.device.type == "cuda" else -1)


def _start(launch: Launch) -> Any:
    internals.allow_compile_hooks(launch.kernel)
    for function in launch.functions:
        internals.settle_cache_key(function)
    return launch.kernel.warmup(*triton_arguments(launch, _Pointer), grid=launch.grid, **launch.options)


def _compile_side_by_side(launches: Sequence[Launch]) -> list[Any]:
    with ExitStack() as stack:
        # Once the main thread has ended, a pool takes no work.
        if len(launches) > 1 and threading.main_thread().is_alive() and hasattr(triton, "AsyncCompileMode"):
            stack.enter_context(triton.AsyncCompileMode(stack.enter_context(ThreadPoolExecutor()), ignore_errors=True))
        started = [_start(launch) for launch in launches]
        return [each.result() if hasattr(each, "result") else each for each in started]


def compile_plan(plan: Plan, flats: Sequence[Flat] | None = None) -> list[Kernel]:
    """A kernel for each launch of the plan. It launches and loads nothing."""
    keys = [flat.key for flat in flats or (flatten(launch, plan) for launch in plan.launches)]
    if None not in (found := list(map(_by_key.get, keys))):
        return cast(list[Kernel], found)
    missing = {key: launch for key, launch in zip(keys, plan.launches, strict=True) if key not in _by_key}
    try:
        with _on_device(plan):
            # Triton keeps its AsyncCompileMode in a context variable, refuses to nest it, and leaves it set on Ctrl-C.
            built = contextvars.Context().run(_compile_side_by_side, list(missing.values()))
        for key, compiled in zip(missing, built, strict=True):
            _by_key[key] = _by_hash.setdefault((compiled.hash, plan.device), Kernel(compiled))
    except Exception as error:
        raise BuildError(f"{', '.join(launch.name for launch in missing.values())} cannot be built") from error
    return [_by_key[key] for key in keys]


def layout_of(kernel: Kernel, launch: Launch, flat: Flat) -> driver.Layout | None:
    """For an NVIDIA GPU. None if Triton's own launcher must run the kernel."""
    names = [name for name, constant in parameters(launch.kernel.fn).items() if not constant]
    return internals.binary(kernel.compiled, lambda binary: driver.Layout(binary, names, len(flat.leaves)))


def load(kernel: Kernel, launch: Launch, flat: Flat, plan: Plan) -> None:
    """Puts its code on the GPU."""
    try:
        with _on_device(plan):
            if plan.target.vendor == "cuda" and (layout := layout_of(kernel, launch, flat)):
                kernel.function = driver.Function(layout, plan.device.index, "launch_pdl" in launch.options)
            else:
                _ = kernel.compiled[1, 1, 1]
    except Exception as error:
        raise BuildError(f"{launch.name} cannot be loaded") from error
    kernel.is_loaded = True
