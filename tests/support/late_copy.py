"""A copy that lets the next kernel start at once, and only writes 30 microseconds later. It needs PDL."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from fusewright.device.pdl import pdl_launch_dependents


@triton.jit(do_not_specialize=["count"])
def _copy(target, source, count):
    pdl_launch_dependents(True)
    start = globaltimer()
    while globaltimer() < start + 30_000:
        pass
    each = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + each, tl.load(source + each, each < count), each < count)


def late_copy(target, source):
    _copy[(triton.cdiv(len(source), 1024),)](target, source, len(source))
