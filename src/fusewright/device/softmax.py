"""The online softmax, in base 2, for Triton and Gluon kernels. Importing this needs Triton."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.0e38)  # where a row's maximum starts: from -inf, a masked score would give NaN


@triton.jit
def step(scores, row_max):
    """One step over axis 1: the new maximum, what it leaves of the past, and the weights."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    return new_max, tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])


@triton.jit
def tanh(x):
    """For a soft cap. Near 0 the closed form cancels, by an amount that a large cap would magnify."""
    root = tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1.0)  # a division costs more
    return tl.where(tl.abs(x) < 0.1, x + x * x * x * (x * x * (2 / 15) - 1 / 3), 1.0 - 2.0 * root * root)
