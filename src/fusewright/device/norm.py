"""Device functions of RMSNorm. Importing this needs Triton."""

import triton
import triton.language as tl

from fusewright.device.prefetch import prefetch_l2


@triton.jit
def rounded(x, like):
    """x in fp32, after rounding to the dtype that `like` points to."""
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def normalized(x, gains, eps, like, WIDTH: tl.constexpr, OFFSET: tl.constexpr):
    """One row's RMSNorm in fp32. Without an offset it rounds before the gains, as transformers does."""
    unit = x * tl.rsqrt(tl.sum(x * x) * (1.0 / WIDTH) + eps)
    if gains is not None:
        unit = rounded(unit, like) * gains if OFFSET == 0 else unit * (gains + OFFSET)
    return unit


@triton.jit
def prefetch_rows(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Brings rows of weights, from pointers [n, 1] or one pointer, into L2. This may come before `pdl_wait`."""
    sectors = tl.arange(0, (BLOCK + 15) // 16)[None, :] * 16
    pointers = rows + tl.minimum(sectors, WIDTH - 1)
    prefetch_l2(pointers, tl.full(pointers.shape, 1, tl.int1))
