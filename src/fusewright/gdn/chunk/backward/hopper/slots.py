"""Shared memory for TMA boxes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

DIM = gl.constexpr(128)  # of keys and values


@gluon.jit
def allocate(descriptor, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, [SLOTS] + descriptor.block_shape, descriptor.layout)


@gluon.jit
def matrix(slots, slot):
    """One TMA box [1, rows, columns], as the tensor cores take it."""
    return slots.index(slot).reshape([slots.shape[2], slots.shape[3]])
