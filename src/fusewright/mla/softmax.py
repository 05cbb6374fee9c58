"""Device functions of the online softmax, which works in base 2. Triton and Gluon kernels share them."""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.0e38)  # where a row's maximum starts: from -inf, a masked score would give NaN


@triton.jit
def value_scale(call, SPEC: tl.constexpr):
    scale = 1.0
    if SPEC.format == "fp8":
        scale = tl.load(call.tensors.scale)
    return scale


@triton.jit
def score_scale(call, SPEC: tl.constexpr):
    """Turns a product of stored numbers into a score in base 2."""
    scale = call.sizes.sm_scale * LOG2_E * value_scale(call, SPEC)
    if call.tensors.q_scale is not None:
        scale *= tl.load(call.tensors.q_scale)
    return scale


@triton.jit
def capped(call, scores, SPEC: tl.constexpr):
    """Applies the soft cap, if there is one, to scores in base 2."""
    if SPEC.capped:
        cap = call.sizes.soft_cap * LOG2_E
        x = scores * (1.0 / cap)
        # Near 0 the closed form cancels, by an amount that a large cap would magnify.
        series = x + x * x * x * (x * x * (2 / 15) - 1 / 3)
        scores = cap * tl.where(tl.abs(x) < 0.1, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))
    return scores


@triton.jit
def step(scores, row_max):
    """One step of the online softmax over axis 1: the new maximum, what it leaves of the past, and the weights."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    return new_max, tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])


@triton.jit
def inverse(row_sum):
    return tl.where(row_sum == 0.0, 0.0, 1.0 / row_sum)
