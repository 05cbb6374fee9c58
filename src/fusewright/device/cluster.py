"""Thread-block clusters, from sm_90 on. Importing this needs Triton.

Triton's own launcher ignores `plan.launch`'s `cluster`, so a kernel must be right for a `cluster_size` of 1 too.
"""

import triton
import triton.language as tl


@triton.jit
def _once(ASM: tl.constexpr):
    return tl.inline_asm_elementwise(ASM, "=r,r", [tl.program_id(0)], tl.int32, is_pure=False, pack=1)


@triton.jit
def cluster_size():
    return _once("mov.u32 $0, %cluster_nctarank;")


@triton.jit
def cluster_arrive():
    """It orders no memory: it tells only that the loads whose values have been used are over."""
    _once("barrier.cluster.arrive.relaxed.aligned; mov.u32 $0, 0;")


@triton.jit
def cluster_wait():
    """Until every thread of the cluster has arrived."""
    _once("barrier.cluster.wait.aligned; mov.u32 $0, 0;")
