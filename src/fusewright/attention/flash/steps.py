"""The steps that both backends take before and after their main kernels. Importing this needs Triton."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from fusewright.attention.flash import reference
from fusewright.attention.flash.api import Attention, Call, shape_of
from fusewright.attention.flash.config import TILE, blocks
from fusewright.attention.flash.entry import DESCRIPTOR_NAMES, Sizes, Spec, Strides, Tensors, entry_point
from fusewright.attention.flash.portable import backward
from fusewright.attention.flash.portable.config import Tiling, redo_tiling
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import ceil_div, padded

DELTA_ROWS = 64
LARGE_CAP = 256  # up to this soft cap, a short form of tanh keeps scores within 2e-4
LOG2_E = math.log2(math.e)
NO_DESCRIPTORS: dict[str, Any] = dict.fromkeys(DESCRIPTOR_NAMES)
entry = entry_point(triton.jit)


def _readable(plan: Plan, tensor: Tensor) -> Tensor:
    """The tensor, if its rows are contiguous, distinct and start at multiples of 16 bytes. Otherwise a copy."""
    shape, strides = tensor.shape, tensor.stride()
    for dim in 0, 1, 2:
        if (strides[dim] % 8 or not strides[dim]) and shape[dim] > 1:
            return plan.copy(tensor)
    return tensor if strides[3] == 1 and tensor.data_ptr() % 16 == 0 else plan.copy(tensor)


def _byte_strides(tensor: Tensor | None) -> tuple[int, ...] | None:
    if tensor is None:
        return None
    (batch, tokens, heads, _), strides = tensor.shape, tensor.stride()
    return 2 * strides[0] * (batch > 1), 2 * strides[1] * (tokens > 1), 2 * strides[2] * (heads > 1)


def strides_of(tensors: Tensors) -> Strides:
    return Strides._make(map(_byte_strides, tensors[:4]))


def _repeat_heads(plan: Plan, tensor: Tensor, copies: int) -> Tensor:
    """PyTorch's strided copy takes its time by the element, so this one moves wide ones."""
    batch, keys, heads, dim = tensor.shape
    repeated = plan.empty((batch, keys, heads * copies, dim), tensor.dtype)
    wide = plan.contiguous(tensor).view(-1).view(torch.int64).view(batch * keys * heads, 1, -1)
    plan.torch(Tensor.copy_, repeated.view(torch.int64).view(len(wide), copies, -1), wide)
    return repeated


def _sum_copies(total: Tensor, parts: Tensor) -> None:
    torch.sum(parts.unflatten(2, (total.shape[2], -1)), 3, dtype=total.dtype, out=total)


def _sink_gradient(d_sinks: Tensor, sinks: Tensor, lse: Tensor, delta: Tensor) -> None:
    d_sinks.copy_(reference.sink_gradient(sinks, lse, delta))


class Steps:
    """A backend calls `start`, launches its main kernels, and calls `finish`. `shape` counts copies as KV heads."""

    def __init__(self, plan: Plan, call: Call, width: int, value_width: int, kv_copies: int) -> None:
        shape = shape_of(call)
        if kv_copies > 1:
            shape = shape._replace(kv_heads=shape.kv_heads * kv_copies)
        self.plan, self.call, self.shape, self.kv_copies = plan, call, shape, kv_copies
        self.spec = shape.dim, shape.value_dim, width, value_width, shape.capped, call.soft_cap > LARGE_CAP

    def _dense(self, tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Something empty stands for an absent tensor, so that one compiled kernel serves both cases."""
        return self.plan.empty((0,), dtype) if tensor is None else self.plan.contiguous(tensor, dtype)

    def sizes(self, keeps_keys: bool, first_head: int, head_count: int, blocks: int, section: int) -> Sizes:
        """The arguments count KV heads, over all sequences. A kernel that keeps queries is told of query heads."""
        call, shape = self.call, self.shape
        mask_batch, mask_heads = (1, 1) if call.bounds is None else call.bounds.shape[:2]
        group = shape.heads // shape.kv_heads
        unit = 1 if keeps_keys else group
        diagonal = shape.keys - shape.queries if call.causal else shape.keys
        masks = int(shape.masked), mask_heads if mask_batch > 1 else 0, shape.heads // mask_heads
        cap_scale = 2 * LOG2_E * call.sm_scale / (call.soft_cap or 1)
        scales = call.sm_scale, cap_scale, (call.soft_cap or call.sm_scale) * LOG2_E
        work = first_head * unit, head_count * unit, blocks, section * unit
        with_sinks = int(call.sinks is not None)
        return Sizes(shape.heads, group, shape.queries, shape.keys, diagonal, *masks, with_sinks, *scales, *work)

    def launch(
        self,
        body: Any,
        tiling: Tiling,
        programs: int,
        tensors: Tensors,
        sizes: Sizes,
        spec: tuple[Any, ...] = (),
        pdl: bool = False,
    ) -> None:
        """A kernel in plain Triton. `spec` replaces `self.spec`. With `pdl`, its body must call `pdl_wait`."""
        pdl = pdl and self.plan.target.has_pdl
        self.plan.launch(
            entry,
            (programs,),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            pdl=pdl,
            tensors=tensors,
            strides=strides_of(tensors),
            **NO_DESCRIPTORS,
            **sizes._asdict(),
            SPEC=Spec._make((*(spec or self.spec), tiling.keeps_keys, tiling.block_m, tiling.block_n, pdl)),
            BODY=body,
        )

    def over_rows(self, body: Any, rows: int, tensors: Tensors, pdl: bool = False, blocks: int = 0) -> None:
        """A program for every `rows` queries of each head, rounded up to whole tiles."""
        programs = self.shape.batch * self.shape.heads * ceil_div(self.shape.queries, TILE) * TILE // rows
        tiling = Tiling(False, rows, TILE, stages=0, warps=8)  # it has no loop to pipeline
        self.launch(body, tiling, programs, tensors, self.sizes(False, 0, 0, blocks, 0), pdl=pdl)

    def start(self, sums_dq: bool = False, counter_words: int = 0) -> Tensors:
        """The main kernels' tensors.

        In the backward it computes delta, gives a `counter` of that many zeros, and with `sums_dq` clears fp32 sums.
        """
        plan, call, shape = self.plan, self.call, self.shape
        q, k, v = _readable(plan, call.q), _readable(plan, call.k), _readable(plan, call.v)
        if self.kv_copies > 1:
            k, v = _repeat_heads(plan, k, self.kv_copies), _repeat_heads(plan, v, self.kv_copies)
        bounds, by_query = self._dense(call.bounds, torch.int32), self._dense(call.by_query, torch.int16)
        if isinstance(call, Attention):
            (out, lse), sinks = plan.outputs, self._dense(call.sinks, torch.float32)
            return Tensors(q=q, k=k, v=v, out=out, lse=lse, sinks=sinks, bounds=bounds, by_query=by_query)

        dq, dk, dv = plan.outputs[:3]
        if self.kv_copies > 1:
            dk, dv = plan.empty(k.shape, k.dtype), plan.empty(v.shape, v.dtype)
        padded_rows = shape.batch, shape.heads, blocks(shape.queries) * TILE
        lse_log2, delta = plan.empty((2, *padded_rows), torch.float32).unbind()
        dq_sums = plan.empty((*padded_rows, self.spec[2]), torch.float32) if sums_dq else None
        common = Tensors(d_out=_readable(plan, call.d_out), lse_log2=lse_log2, delta=delta, dq_sums=dq_sums)
        out, lse = plan.contiguous(call.out), plan.contiguous(call.lse)
        d_lse = None if call.d_lse is None else plan.contiguous(call.d_lse)
        tiles = max(shape.heads * blocks(shape.queries), shape.kv_heads * blocks(shape.keys))
        marks = 4 * ceil_div(shape.batch * tiles, 4)  # whole multiples of 16 bytes
        cleared = plan.empty((2 * marks + counter_words,), torch.int32)
        own = common._replace(out=out, lse=lse, d_lse=d_lse, counter=cleared)
        self.over_rows(backward.attention_delta, DELTA_ROWS, own, blocks=len(cleared))
        query_marks, key_marks, counter = cleared.split((marks, marks, counter_words))
        common = common._replace(query_marks=query_marks, key_marks=key_marks, counter=counter)
        common = common._replace(bounds=bounds, by_query=by_query, by_key=self._dense(call.by_key, torch.int16))
        return common._replace(q=q, k=k, v=v, dq=dq, dk=dk, dv=dv)

    def finish(self, tensors: Tensors) -> None:
        """In the backward: redoes the marked blocks, sums the copies' gradients, and gives the sinks theirs."""
        plan, call, shape = self.plan, self.call, self.shape
        if isinstance(call, Attention):
            return
        spec = shape.dim, shape.value_dim, padded(shape.dim, 16), padded(shape.value_dim, 16), *self.spec[4:]
        tiling, sizes = (
            redo_tiling(max(self.spec[2:4]), plan.target),
            self.sizes(True, 0, shape.batch * shape.kv_heads, 0, 0),
        )
        own = tensors._replace(dq_sums=None, counter=None)
        self.launch(backward.attention_redo, tiling, plan.target.num_sms, own, sizes, spec, pdl=True)
        if self.kv_copies > 1:
            plan.torch(_sum_copies, plan.outputs[1], tensors.dk)
            plan.torch(_sum_copies, plan.outputs[2], tensors.dv)
        if call.sinks is not None:
            plan.torch(_sink_gradient, plan.outputs[3], call.sinks, call.lse, tensors.delta[..., : shape.queries])
