"""Compiling kernels for a GPU that is not there. Importing this needs Triton."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from fusewright.runtime import target as targets


@dataclass(frozen=True)
class Compiled:
    name: str
    shared_bytes: int
    registers: int | None  # None on AMD
    spilled_bytes: int | None
    kernel: Any  # Triton's CompiledKernel, whose `asm` holds every stage


class _AbsentDriver:
    def __init__(self, target: targets.Target) -> None:
        self._target = target

    def get_current_device(self) -> targets.Target:
        return self._target  # Triton keys its compiled kernels by this

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self._target.vendor, self._target.arch, 64 if self._target.vendor == "hip" else 32)


_collected: list[Compiled] = []


def collect(kernel: Any) -> None:
    registers = spilled = None
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    _collected.append(Compiled(kernel.name, kernel.metadata.shared, registers, spilled, kernel))


@contextmanager
def compiling_for(target: targets.Target) -> Iterator[list[Compiled]]:
    """Inside the block, operators called on CPU tensors compile their kernels for `target` and run nothing.

    Yields the list that collects those kernels. It affects the whole process.
    """
    global _collected
    if targets.interpreting():
        raise ValueError("kernels cannot be compiled while TRITON_INTERPRET is set")
    driver = triton.runtime.driver._active
    triton.runtime.driver.set_active(_AbsentDriver(target))
    targets.stand_in, _collected = target, []
    try:
        yield _collected
    finally:
        targets.stand_in = None
        triton.runtime.driver.set_active(driver)
