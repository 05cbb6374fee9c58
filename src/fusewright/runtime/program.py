"""Running a plan: each step bound to what runs it, and each buffer alive for just the steps that use it.

Importing this needs Triton.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime import driver, internals, interpreter, kernels
from fusewright.runtime import target as targets
from fusewright.runtime.driver import Step
from fusewright.runtime.plan import Launch, Memset, Plan, Torch
from fusewright.runtime.sizes import ceil_div

MAX_SHARED_SCRATCH_BYTES = 2**20  # smaller scratch shares one allocation; larger has its own, and is freed early
ALIGNMENT = 256


def _descriptions(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, tuple):
            yield from _descriptions(value)
        elif isinstance(value, Tensor) and value.numel():
            yield value


def _real(description: Tensor, plan: Plan, shared_at: dict[int, int], buffers: list[Any]) -> Tensor:
    """The view of a call's buffers that the description stands for."""
    if not description.numel():
        return torch.empty(description.shape, dtype=description.dtype, device=plan.device)
    number, offset = plan.locate(description)
    if number in shared_at:
        base, offset = buffers[len(plan.buffers)], offset + shared_at[number]
    elif description is plan.buffers[number]:
        return buffers[number]
    else:
        base = buffers[number]
    start = (base.storage_offset() * base.itemsize + offset) // description.itemsize
    if base.dtype == description.dtype:
        return base.as_strided(description.shape, description.stride(), start)
    view = base.new_empty(0, dtype=description.dtype)
    return view.set_(base.untyped_storage(), start, description.shape, description.stride())


def interpret(launch: Launch, arguments: list[Any]) -> None:
    with interpreter.exact_floats():
        launch.kernel[launch.grid](*arguments)


class Program:
    """Making one compiles and loads the plan's kernels."""

    def __init__(self, plan: Plan) -> None:
        self._device, self._calls = plan.device, internals.quick_device(plan.device)
        self._shared_at: dict[int, int] = {}  # for small scratch, its offset in the allocation that it shares
        launches = plan.launches
        flats = [kernels.flatten(launch, plan) for launch in launches]
        self.kernels = [] if targets.interpreting() else kernels.compile_plan(plan, flats)
        for kernel, launch, flat in zip(self.kernels, launches, flats, strict=False):
            if not kernel.is_loaded:
                kernels.load(kernel, launch, flat, plan)

        steps: list[tuple[Step, Iterable[int]]] = []  # each with the buffers that it uses
        in_torch: set[int] = set()
        is_direct, number = bool(self.kernels) and not internals.is_triton_hooked(), 0
        for step in plan.steps:
            if isinstance(step, Launch):
                flat, function = flats[number], self.kernels[number].function if is_direct else None
                direct = function and driver.Launcher(function, step.grid, flat.leaves, plan, step.cluster).run
                steps.append((direct or self._through_triton(step, plan), flat.buffers))
                number += 1
            elif isinstance(step, Memset) and is_direct and self.kernels[0].function:
                buffer, offset = plan.locate(step.tensor)
                steps.append((driver.memset(buffer, offset, step.tensor.nbytes, plan.device.index), [buffer]))
            else:
                step = step if isinstance(step, Torch) else Torch(Tensor.zero_, (step.tensor,))
                used = {plan.locate(each)[0] for each in _descriptions(step.arguments)}
                steps.append((self._through_torch(step, plan), used))
                in_torch |= used
        self._arrange(plan, steps or [(lambda *_: None, [])], in_torch)

    def _arrange(self, plan: Plan, steps: list[tuple[Step, Iterable[int]]], in_torch: set[int]) -> None:
        """Decides when each buffer is allocated and freed. After the plan's come the shared scratch, and a null."""
        shared, shared_bytes = len(plan.buffers), 0
        self._results = slice(plan.first_output, plan.first_output + plan.returned)
        self._zeros = (0,) * (shared + 2 - plan.first_output)
        stages: list[list[Any]] = [[(), step, ()] for step, _ in steps]  # allocations, a step, and what it frees
        uses = [(number, place) for place, (_, used) in enumerate(steps) for number in used]
        first, last = dict(reversed(uses)), dict(uses)
        for number in range(plan.first_output, shared):
            buffer, is_scratch = plan.buffers[number], number >= self._results.stop
            if is_scratch and number not in first:
                continue
            if is_scratch and (nbytes := buffer.nbytes) < MAX_SHARED_SCRATCH_BYTES and number not in in_torch:
                self._shared_at[number] = shared_bytes
                shared_bytes += ceil_div(nbytes, ALIGNMENT) * ALIGNMENT
                continue
            stages[first.get(number, -1)][0] += ((number, tuple(buffer.shape), buffer.stride(), buffer.dtype, ()),)
            if is_scratch:
                stages[last[number]][2] += (number,)
        if shared_bytes:
            stages[0][0] += ((shared, (shared_bytes,), (1,), torch.uint8, tuple(self._shared_at.items())),)
        self._stages = tuple(map(tuple, stages))

    def _through_torch(self, step: Torch, plan: Plan) -> Step:
        shared_at = self._shared_at

        def run(buffers: list[Any], addresses: list[int], stream: int) -> None:
            step.function(*kernels.replace_tensors(step.arguments, lambda each: _real(each, plan, shared_at, buffers)))

        return run

    def _through_triton(self, launch: Launch, plan: Plan) -> Step:
        """By Triton's public call: for the interpreter, for AMD, and for any kernel that the driver's way refuses."""
        shared_at, is_interpreted = self._shared_at, not self.kernels

        def run(buffers: list[Any], addresses: list[int], stream: int) -> None:
            arguments = kernels.triton_arguments(launch, lambda each: _real(each, plan, shared_at, buffers))
            if is_interpreted:
                return interpret(launch, arguments)
            if plan.target.vendor == "cuda":  # Triton encodes TMA descriptors before it binds a context
                driver.bind_context(plan.device.index)
            launch.kernel[launch.grid](*arguments, **launch.options)

        return run

    def run(self, buffers: list[Any], addresses: list[int]) -> list[Tensor]:
        """Takes the tensors that the call has and their addresses, and extends both lists."""
        is_current, stream_of, empty = self._calls
        if not is_current():
            with torch.cuda.device(self._device):
                return self.run(buffers, addresses)
        if torch.are_deterministic_algorithms_enabled():  # PyTorch then fills new memory with NaN
            empty = internals.public_device(self._device).empty
        buffers += self._zeros
        addresses += self._zeros
        stream = stream_of()
        for allocations, step, freed in self._stages:
            for number, shape, strides, dtype, parts in allocations:
                buffers[number] = empty(shape, strides, dtype)
                address = addresses[number] = buffers[number].data_ptr()
                for part, offset in parts:
                    addresses[part] = address + offset
            step(buffers, addresses, stream)
            for number in freed:
                buffers[number] = None
        return buffers[self._results]
