"""Programmatic dependent launch: a kernel starts up while the one ahead of it is still finishing."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(ENABLED: tl.constexpr):
    """Must come before any load or store in a kernel launched with `launch_pdl`."""
    if ENABLED:
        gdc_wait()


@triton.jit
def admit_next_kernel(ENABLED: tl.constexpr):
    """Lets the next kernel start up. It still waits for this one to end before it touches memory."""
    if ENABLED:
        gdc_launch_dependents()
