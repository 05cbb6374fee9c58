"""Device functions for the activations around the gated delta rule. Importing this needs Triton."""

import triton
import triton.language as tl

from fusewright.gdn.chunk.common import LOG2_E


@triton.jit
def sigmoid(x):
    """Squaring rsqrt takes fewer instructions than a division, and is good to 1e-6."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    return x


@triton.jit
def slope(x, ACTIVATION: tl.constexpr):
    """The derivative of a SiLU or a sigmoid."""
    s = sigmoid(x)
    return s * (1 + x * (1 - s)) if ACTIVATION == "silu" else s * (1 - s)
