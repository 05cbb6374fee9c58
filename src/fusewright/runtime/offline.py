"""Compiling kernels for a GPU that is not there. Importing this needs Triton."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton

from fusewright.runtime import dry_run, internals, kernels
from fusewright.runtime import target as targets
from fusewright.runtime.plan import Plan


@dataclass(frozen=True)
class Compiled:
    name: str
    shared_bytes: int
    registers: int | None  # None on AMD
    spilled_bytes: int | None
    is_direct: bool  # whether its parameters lie as `driver.Layout` expects, so that the CUDA driver can launch it
    kernel: Any  # Triton's CompiledKernel, whose `asm` holds every stage


def _report(kernel: Any, is_direct: bool) -> Compiled:
    registers = spilled = None
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return Compiled(kernel.name, kernel.metadata.shared, registers, spilled, is_direct, kernel)


@contextmanager
def compiling_for(target: targets.Target) -> Iterator[list[Compiled]]:
    """Inside the block, operators called on CPU tensors compile their kernels for `target` and run nothing.

    Yields the list that collects those kernels. No other thread may use Triton meanwhile.
    """
    if targets.interpreting():
        raise ValueError("kernels cannot be compiled while TRITON_INTERPRET is set")
    found: list[Compiled] = []

    def compile_plan(plan: Plan) -> None:
        for launch, kernel in zip(plan.launches, kernels.compile_plan(plan), strict=True):
            if all(each.kernel is not kernel.compiled for each in found):
                direct = target.vendor == "cuda" and kernels.layout_of(kernel, launch, kernels.flatten(launch, plan))
                found.append(_report(kernel.compiled, bool(direct)))

    absent = internals.absent_gpu(target.vendor, target.real_arch or target.arch)
    with absent, dry_run.reading(compile_plan, target, zeroed=False):
        yield found
