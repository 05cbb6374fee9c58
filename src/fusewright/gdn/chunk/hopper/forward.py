"""The forward for head dims of 128, in one kernel. docs/design/gdn.md has the formulas.

Tile: a program has one segment of a sequence, one value head, and 64 or 128 rows of its state S [V, K]. Chunks of 64
    tokens stream past. The state stays in registers, so every product that needs it gives a transposed result.
Warp roles: `load` is a warp that fetches Q, K and V by TMA, and `activate` is two that take turns with the gates.
    `prepare` makes what does not need the state: the two [64, 64] matrices that turn a chunk's errors E = V − K Sᵀ into
    its updates and into its outputs. `scan` is a warpgroup for each 64 rows of the state. With two of those there is
    one `prepare` warpgroup, and with one there are two, which take turns.
Shared memory: 204 KiB with two `scan` and three stages of Q, K and V; 222 KiB with one and four. The rest is two slots
    of the two matrices, a tile of eliminators for each `prepare`, and one of the output for each `scan`.
Barriers: three rings, with one for each stage. `loaded` goes from the producers to `prepare`, `prepared` on to `scan`,
    and `done` back to all the others.

Without `SPEC.outputs` it only finds each segment's affine map S → S M + B, as a state of 256 rows: B starts from
zero, and M starts from the identity and sees values of zero. The first segment has no M, and its B starts from the
initial state.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
)

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk import common
from fusewright.gdn.chunk.hopper.prepare import prepare
from fusewright.gdn.chunk.hopper.scan import scan
from fusewright.gdn.chunk.hopper.stages import CHUNK, DIM, Work, activate, allocate, load


@gluon.jit
def _as_tensors(strides):
    """A stride of 1 is a constexpr, which Triton 3.6 loses from a nested tuple on its way to a warp role."""
    return gl.to_tensor(strides[0]), gl.to_tensor(strides[1]), gl.to_tensor(strides[2])


@gluon.jit(do_not_specialize=["has_initial", "tokens", "heads", "group", "segments"])
def gdn_forward(
    q_desc, k_desc, v_desc, out_desc, out, gates, cu_seqlens, initial_state, maps, final_state, has_initial,
    scale, tokens, heads, group, segments, SPEC: gl.constexpr,
):  # fmt: skip
    """`maps` is [sequences × heads, segments − 1, 256, 128]. With outputs, each B is the state after its segment."""
    buffers = allocate(k_desc, v_desc, SPEC)
    fence_async_shared()
    pdl_wait(True)
    pdl_launch_dependents(True)

    # A head's state is cut into parts of 64 rows: two for each segment, or four for each map.
    parts = 2 * segments if SPEC.outputs else 4 * segments - 6
    number, part = gl.program_id(0) * SPEC.scanners // parts, gl.program_id(0) * SPEC.scanners % parts
    if SPEC.outputs:
        segment, column = part // 2, part % 2 * 64
    else:
        part += 2 * (part >= 2).to(gl.int32)
        segment, column = part // 4, part % 4 * 64
    span = common.span_of(cu_seqlens, number // heads, tokens)
    length = ((span.end - span.start + CHUNK - 1) // CHUNK + segments - 1) // segments * CHUNK
    start = gl.minimum(span.start + segment * length, span.end)
    end, starts_sequence = gl.minimum(start + length, span.end), segment == 0
    work = Work(span.batch, number % heads, column, start, end, (end - start + CHUNK - 1) // CHUNK)

    own = number.to(gl.int64) * (DIM * DIM)
    own_map = maps + (number.to(gl.int64) * (segments - 1) + segment) * (2 * DIM * DIM)
    has_source = starts_sequence & (has_initial != 0)
    if SPEC.outputs:
        source = gl.where(starts_sequence, initial_state + own, own_map - 2 * DIM * DIM)
        states = source, has_source | ~starts_sequence, span.is_valid, final_state + own, segment == segments - 1
    else:
        states = initial_state + own, has_source, span.is_valid, own_map, segment >= 0

    out, key_head = (out, tokens, heads), work.head // group
    strides = _as_tensors(gates.g_strides), _as_tensors(gates.beta_strides)
    gates = common.Gates(gates.g, gates.beta, strides[0], strides[1], gates.a_log, gates.dt_bias, gates.max_beta)
    if SPEC.scanners == 2:
        gl.warp_specialize(
            [
                (scan, (out_desc, out, states, buffers, work, 0, SPEC)),
                (scan, (out_desc, out, states, buffers, work, 1, SPEC)),
                (prepare, (buffers, work, scale, 0, SPEC)),
                (activate, (gates, buffers, work, 0, SPEC)),
                (activate, (gates, buffers, work, 1, SPEC)),
                (load, (q_desc, k_desc, v_desc, buffers, work, key_head, SPEC)),
            ],
            worker_num_warps=[4, 4, 1, 1, 1],
            worker_num_regs=SPEC.registers,
        )
    else:
        gl.warp_specialize(
            [
                (scan, (out_desc, out, states, buffers, work, 0, SPEC)),
                (prepare, (buffers, work, scale, 0, SPEC)),
                (prepare, (buffers, work, scale, 1, SPEC)),
                (activate, (gates, buffers, work, 0, SPEC)),
                (activate, (gates, buffers, work, 1, SPEC)),
                (load, (q_desc, k_desc, v_desc, buffers, work, key_head, SPEC)),
            ],
            worker_num_warps=[4, 4, 1, 1, 1],
            worker_num_regs=SPEC.registers,
        )
