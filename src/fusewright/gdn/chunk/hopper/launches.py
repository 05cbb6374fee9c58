"""The Hopper forward's launches, and the kernel that links a split sequence's segments. Importing this needs Triton."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.gdn.chunk import common
from fusewright.gdn.chunk.api import Chunk, sequences_of
from fusewright.gdn.chunk.hopper.config import CHUNK, DIM, Config
from fusewright.gdn.chunk.hopper.forward import gdn_forward
from fusewright.gdn.chunk.hopper.scan import for_tf32
from fusewright.runtime.plan import Plan, Tma

LINKED_ROWS = 16
UNUSED_STRIDE = 8  # for a dimension of one element, whose own stride may be anything
# For the roles after the first, which gets the rest of 512; by the number of scanning warpgroups.
REGISTERS = {1: (136, 136, 32, 32, 32), 2: (176, 128, 32, 32, 32)}


class Spec(NamedTuple):
    """What the kernel is compiled for."""

    outputs: bool
    l2norm: bool
    scanners: int
    preparers: int
    stages: int
    registers: tuple[int, ...]


@triton.jit(do_not_specialize=["count"])
def gdn_link_segments(maps, count, DIM: tl.constexpr, ROWS: tl.constexpr):
    """Replaces each B of a head's `count` maps by the state after that segment."""
    pdl_wait(True)
    pdl_launch_dependents(True)
    own = tl.arange(0, DIM)
    maps += tl.program_id(0).to(tl.int64) * count * (2 * DIM * DIM)
    places = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None] * DIM + own[None, :]
    state = tl.load(maps + places)
    for _ in range(1, count):
        maps += 2 * DIM * DIM
        transition = tl.load(maps + (DIM + own[:, None]) * DIM + own[None, :])
        state = tl.dot(for_tf32(state), transition, tl.load(maps + places), input_precision="tf32")
        tl.store(maps + places, state)


def _descriptor(plan: Plan, tensor: Tensor, columns: int) -> Tma:
    """Of [batch, heads, tokens, dim]. TMA needs contiguous rows that are distinct and aligned to 16 bytes."""
    steps = [stride for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False) if size > 1]
    if tensor.stride(3) != 1 or tensor.data_ptr() % 16 or any(step % 8 or not step for step in steps):
        tensor = plan.copy(tensor)
    tensor = tensor.transpose(1, 2)
    strides = [
        stride if size > 1 else UNUSED_STRIDE for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return plan.tma(tensor, (1, 1, CHUNK, columns), strides=strides)


def build(plan: Plan, call: Chunk, config: Config) -> None:
    (out, final_state), (_, tokens, heads, _), segments = plan.outputs, call.v.shape, config.segments
    count, cu_seqlens = sequences_of(call) * heads, common.boundaries_of(plan, call)
    maps = plan.empty((count, segments - 1, 2 * DIM, DIM), torch.float32) if segments > 1 else final_state
    arguments: dict[str, Any] = dict(
        q_desc=_descriptor(plan, call.q, DIM),
        k_desc=_descriptor(plan, call.k, DIM),
        v_desc=_descriptor(plan, call.v, 64),
        out_desc=_descriptor(plan, out, 64),
        out=out,
        gates=common.gates_of(plan, call),
        cu_seqlens=cu_seqlens,
        initial_state=final_state if call.initial_state is None else plan.contiguous(call.initial_state),
        maps=maps,
        final_state=final_state,
        has_initial=int(call.initial_state is not None),
        scale=call.scale,
        tokens=tokens,
        heads=heads,
        group=heads // call.q.shape[2],
        segments=segments,
    )

    def launch(outputs: bool, scanners: int, parts: int) -> None:
        spec = Spec(outputs, call.l2norm, scanners, 3 - scanners, 5 - scanners, REGISTERS[scanners])
        plan.launch(gdn_forward, (count * parts // scanners,), SPEC=spec, pdl=True, **arguments)

    common.zero_padding(plan, cu_seqlens, out)
    if segments > 1:
        launch(False, config.map_scanners, 4 * segments - 6)
    if segments > 2:
        grid = count, DIM // LINKED_ROWS
        plan.launch(gdn_link_segments, grid, maps=maps, count=segments - 1, DIM=DIM, ROWS=LINKED_ROWS, pdl=True)
    launch(True, config.scanners, 2 * segments)
