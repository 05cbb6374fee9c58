"""Device functions of the rule on a pool of states, for Triton and Gluon. Importing this needs Triton.

A *view* is a pointer followed by its tensor's strides.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusewright.gdn.chunk.common import inverse_norm


def view(tensor: Tensor | None) -> Any:
    """The stride of a dimension of size 1 becomes 0, so that it makes no new specialisation."""
    if tensor is None:
        return None
    return tensor, *(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@triton.jit
def slot_of(slots, row):
    """It reads past L1, so that a read ahead of `pdl_wait` leaves nothing stale there."""
    return row if slots is None else tl.load(slots[0] + row * slots[1], volatile=True).to(tl.int64)


@triton.jit
def result(values, slot, pool_size):
    """Zeros for padding, and NaN for any other slot outside the pool."""
    return tl.where((slot >= 0) & (slot < pool_size), values, tl.where(slot == -1, 0.0, float("nan")))


@triton.jit
def l2norm(x):
    return x * inverse_norm(tl.sum(x * x, 0))


@triton.jit
def advance(state, q, k, v, decay, beta):
    """One token, for some rows of a state [V, K]. Gives the new rows and their outputs."""
    state *= decay
    update = beta * (v - tl.sum(state * k[None, :], 1))
    state += update[:, None] * k[None, :]
    return state, tl.sum(state * q[None, :], 1)
