import triton
import triton.language as tl

@triton.jit
def stamp(call, ID: tl.constexpr, SPEC: tl.constexpr):
    if SPEC.x.trace:
        t = tl.inline_asm_elementwise("mov.u32 $0, %globaltimer_lo;", "=r", [], tl.int32, False, 1)
        tl.store(call.tensors.debug + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 16 + ID, t)
