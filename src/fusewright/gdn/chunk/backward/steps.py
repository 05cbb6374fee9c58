"""The backward's scratch, and the steps before and after its two large kernels. Importing this needs Triton."""

from typing import Any

import torch
from torch import Tensor

from fusewright.gdn.chunk.api import ChunkBackward, differentiable, sequences_of
from fusewright.gdn.chunk.backward import common
from fusewright.gdn.chunk.backward.gates import HEADS_AT_ONCE, gdn_backward_gates
from fusewright.gdn.chunk.common import boundaries_of, chunk_slots, gates_of, zero_padding
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded

CHUNK, TILE = common.CHUNK.value, common.TILE.value


def _rows(plan: Plan, tensor: Tensor) -> Tensor:
    """As [B × T, heads, dim], with each vector contiguous, and aligned if a copy would be."""
    rows = plan.reshape(tensor, (tensor.shape[0] * tensor.shape[1], *tensor.shape[2:]))
    steps = [rows.data_ptr(), *(stride * rows.itemsize for stride in rows.stride()[:2])]
    is_aligned = all(step > 0 and step % 16 == 0 for step in steps) or rows.shape[2] % 8 != 0
    return rows if rows.stride(2) == 1 and is_aligned else plan.copy(rows)


def strided(rows: Tensor) -> tuple[Tensor, int, int]:
    return rows, rows.stride(0), rows.stride(1)


def _sum_parameters(sums: Tensor, *gradients: Tensor) -> None:
    for gradient, total in zip(gradients, sums.sum(0).unbind(1), strict=False):
        gradient.copy_(total)


class Steps:
    """`prepare` comes first, then a backend's scans and its kernel for dq and dk, and then `finish`."""

    def __init__(self, plan: Plan, call: ChunkBackward) -> None:
        self.plan, self.call = plan, call
        (_, self.tokens, key_heads, key_dim), (heads, value_dim) = call.q.shape, call.v.shape[2:]
        sign, self.pdl = -1.0 if call.scale < 0 else 1.0, plan.target.has_pdl
        sizes = key_heads, heads, key_dim, value_dim, padded(key_dim, 16)
        self.spec = common.Spec(*sizes, sign, call.l2norm, self.pdl)
        self.sequences, self.gradients = sequences_of(call), dict(zip(differentiable(call), plan.outputs, strict=True))
        self.slots = slots = chunk_slots(call, TILE) if self.sequences and self.tokens else 0
        self.cu_seqlens, self.gates = boundaries_of(plan, call), gates_of(plan, call)
        self.q, self.k, self.v, self.d_out = (_rows(plan, t) for t in (call.q, call.k, call.v, call.d_out))
        self.dq, self.dk, self.dv = (self.gradients[name].flatten(0, 1) for name in "qkv")

        dtype = call.q.dtype
        self.table = None if call.cu_seqlens is None else plan.empty((slots, 2), torch.int32)
        self.inverses, self.scores = (plan.empty((2 * slots * heads, CHUNK, CHUNK), dtype) for _ in range(2))
        self.factors = plan.empty((2 * slots * heads, 4, CHUNK), torch.float32)
        self.levels = plan.empty((slots * heads, 4, TILE), torch.float32)
        self.last_levels = plan.empty((slots * heads,), torch.float32)
        self.errors = plan.empty(self.v.shape, dtype)  # v − S k, just before each token's write
        self.states, self.d_states = (plan.empty((slots * heads, value_dim, key_dim), dtype) for _ in range(2))
        self.dots = plan.empty((slots * heads, common.DOTS.value, TILE), torch.float32)

    def launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self.plan.launch(kernel, grid, **arguments, tokens=self.tokens, SPEC=self.spec, pdl=self.pdl)

    def scan_ends(self) -> dict[str, Tensor | None]:
        """The scans' arguments that say where they begin and end."""
        given = {"initial_state": self.call.initial_state, "d_state": self.call.d_state}
        states = {name: state if state is None else self.plan.contiguous(state) for name, state in given.items()}
        return {**states, "d_initial_state": self.gradients.get("initial_state"), "cu_seqlens": self.cu_seqlens}

    def prepare(self, kernel: Any, heads: int, **arguments: Any) -> None:
        """The kernel has so many programs for each chunk."""
        zero_padding(self.plan, self.cu_seqlens, *self.plan.outputs[:5])
        self.launch(
            kernel,
            (2 * self.slots * heads,),
            **arguments,
            gates=self.gates,
            cu_seqlens=self.cu_seqlens,
            table=self.table,
            vectors=(self.factors, self.levels, self.last_levels),
            scale=self.call.scale,
            sequences=self.sequences,
        )

    def finish(self) -> None:
        parameters = [self.gradients[name] for name in ("a_log", "dt_bias") if name in self.gradients]
        sums = self.plan.empty((self.slots, self.spec.heads, 2), torch.float32) if parameters else None
        self.launch(
            gdn_backward_gates,
            (self.slots, ceil_div(self.spec.heads, HEADS_AT_ONCE.value)),
            gates=self.gates,
            table=self.table,
            dots=self.dots,
            last_levels=self.last_levels,
            dg=self.gradients["g"],
            d_beta=self.gradients["beta"],
            parameter_sums=sums,
        )
        if parameters:
            self.plan.torch(_sum_parameters, sums, *parameters)
