"""Compiling kernels for every number of tokens. vLLM's own warm-up meets a few, and leaves the rest to requests."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fusewright import moe
from fusewright.runtime import dry_run
from fusewright.runtime.backends import BuildError
from fusewright.runtime.plan import Plan

Step = Callable[[int], object]
Work = list[tuple[Step, Sequence[int]]]  # each step with the sizes that it will meet
EVERY_SIZE_UP_TO, GROWTH = 128, 1.04


def sizes_up_to(most: int) -> list[int]:
    """Small sizes one by one, then a multiple of 16 and its neighbour every few percent. Buckets are far wider."""
    sizes, size = {*range(1, EVERY_SIZE_UP_TO + 1), most - 1, most}, float(EVERY_SIZE_UP_TO)
    while size < most:
        sizes |= {int(size) // 16 * 16, int(size) // 16 * 16 + 1}
        size *= GROWTH
    return sorted((each for each in sizes if 1 <= each <= most), reverse=True)


def longest_query(vllm_config: Any) -> int:
    """Of a request that is decoding."""
    speculation = vllm_config.speculative_config
    return 1 + (speculation.num_speculative_tokens if speculation is not None else 0)


class OnFirstStep:
    """Warms what needs the KV cache and the page table. They first appear in one of vLLM's trial steps."""

    def __init__(self, vllm_config: Any) -> None:
        self.vllm_config, self._layers, self._kinds = vllm_config, set[Hashable](), set[Hashable]()

    def __call__(self, name: Hashable, like: Tensor, kind: Callable[[], list[Any]], work: Callable[[], Work]) -> None:
        """Does the `work` once for each `name`, unless that was done for one of the same `kind`."""
        if name in self._layers or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        self._layers.add(name)
        if (found := format_of(kind())) not in self._kinds:
            self._kinds.add(found)
            warm(work())


def warm(work: Work) -> None:
    """`fusewright.warmup` for several steps, but compiling the kernels of all side by side."""
    from fusewright.runtime import kernels

    seen: set[Hashable] = set()
    new: list[tuple[Step, int]] = []

    def compile_plan(plan: Plan) -> None:
        with contextlib.suppress(BuildError):  # loading it, below, reports this or takes the next backend
            kernels.compile_plan(plan)

    def read(step: Step, size: int, plan: Plan) -> None:
        if keys := {kernels.flatten(launch, plan).key for launch in plan.launches} - seen:
            seen.update(keys)
            new.append((step, size))
            pool.submit(compile_plan, plan)

    with torch.no_grad():
        with ThreadPoolExecutor() as pool:
            for step, sizes in work:
                for size in sizes:
                    with dry_run.reading(functools.partial(read, step, size), zeroed=False):
                        step(size)
        for step, size in dict.fromkeys(new):
            dry_run.warmup(step, [size])


def format_of(value: Any) -> Hashable:
    """Equal for arguments that take the same kernels, so that one layer of each kind is enough."""
    if isinstance(value, moe.PackedWeight):
        return value.shape, value.bits, value.group_size, value.factors.dtype
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return format_of(list(value.items()))
    return tuple(map(format_of, value)) if isinstance(value, list | tuple) else value
