"""Attention in Triton, for any GPU. The backward takes two passes, so it needs no atomics and always repeats."""

import triton

from fusewright.attention.entry import entry_point

entry = entry_point(triton.jit)
