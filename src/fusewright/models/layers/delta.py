"""The gated delta net of Qwen3-Next and Qwen3.5, and its recurrent state."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewright import gdn
from fusewright.gdn.chunk.api import MAX_DIM
from fusewright.gdn.conv.api import MAX_TAPS
from fusewright.models import structure
from fusewright.models.layers import linear
from fusewright.models.layers.batch import Room, Rows, Spans, Unsupported

KINDS = "Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"  # transformers' classes
SILU = "silu", "swish"


class Inputs(NamedTuple):
    """Views of what the projections give. Each starts with [B, T], and the last three end in their value heads.

    Attributes:
        mixed: what the convolution takes: q, k and v as one [B, T, channels], or as three [B, T, key heads, width].
        z: [..., V].
    """

    mixed: Sequence[Tensor]
    z: Tensor
    a: Tensor
    b: Tensor


def why_unsupported(module: Any) -> str | None:
    """For any code that computes the layer from its weights. It completes "since ..."."""
    if structure.stock_name(module) not in KINDS:
        return f"{type(module).__name__} is none of the delta nets whose forward is known: {', '.join(KINDS)}"
    norm, conv = module.norm, module.conv1d
    if type(conv) is not nn.Conv1d or not (structure.stock_name(norm) or "").endswith("RMSNormGated"):
        return f"its delta net has a {type(conv).__name__} and a {type(norm).__name__}"
    if module.activation not in SILU or norm.activation not in SILU:
        return f"its delta net has the activations {module.activation} and {norm.activation}"
    if max(module.head_k_dim, module.head_v_dim) > MAX_DIM or not 2 <= module.conv_kernel_size <= MAX_TAPS:
        return f"its delta net has heads wider than {MAX_DIM}, or a convolution without 2 to {MAX_TAPS} taps"
    return None


def projections(module: Any) -> list[nn.Module]:
    names = ("qkvz", "ba") if hasattr(module, "in_proj_qkvz") else ("qkv", "z", "b", "a")
    return [getattr(module, f"in_proj_{name}") for name in names]


def inputs_of(module: Any, parts: Sequence[Tensor]) -> Inputs:
    """From the outputs [B, T, columns] of `projections`. Qwen3-Next has all that belongs to a key head together."""
    if len(parts) == 4:
        qkv, z, b, a = parts
        return Inputs([qkv], z.unflatten(2, (module.num_v_heads, -1)), a, b)
    qkvz, ba = (each.unflatten(2, (module.num_k_heads, -1)) for each in parts)
    *mixed, z = qkvz.split([module.head_k_dim] * 2 + [module.value_dim // module.num_k_heads] * 2, 3)
    b, a = ba.chunk(2, 3)
    return Inputs(mixed, z.unflatten(3, (-1, module.head_v_dim)), a, b)


def _heads(module: Any, mixed: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """q and k [B, T, key heads, K], and v [B, T, key heads, value heads of each, V]."""
    if len(mixed) == 1:
        parts = mixed[0].split([module.key_dim, module.key_dim, module.value_dim], 2)
        mixed = [each.unflatten(2, (module.num_k_heads, -1)) for each in parts]
    return mixed[0], mixed[1], mixed[2].unflatten(3, (-1, module.head_v_dim))


def _convolved(
    conv: Any, mixed: Sequence[Tensor], state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[list[Tensor], Tensor]:
    outs, finals, first = [], [], 0
    for x in mixed:
        own = slice(first, first + math.prod(x.shape[2:]))
        bias, initial = None if conv.bias is None else conv.bias[own], None if state is None else state[:, own]
        out, final = gdn.conv(x, conv.weight[own, 0], bias, initial_state=initial, cu_seqlens=cu_seqlens)
        outs.append(out)
        finals.append(final)
        first = own.stop
    return outs, finals[0] if len(finals) == 1 else torch.cat(finals, 1)


def mix(
    module: Any, inputs: Inputs, conv_state: Tensor | None, state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For whole sequences: what `out_proj` takes, and the final states of the convolution and of the rule."""
    mixed, conv_state = _convolved(module.conv1d, inputs.mixed, conv_state, cu_seqlens)
    q, k, v = _heads(module, mixed)
    out, state = gdn.chunk(
        q, k, v.flatten(2, 3), inputs.a.flatten(2), inputs.b.flatten(2), initial_state=state, cu_seqlens=cu_seqlens,
        l2norm=True, a_log=module.A_log, dt_bias=module.dt_bias, max_beta=1.0,
    )  # fmt: skip
    out = gdn.gated_norm(out.view(inputs.z.shape), inputs.z, module.norm.weight, eps=module.norm.variance_epsilon)
    return out.flatten(2), conv_state, state


def advance(module: Any, inputs: Inputs, conv_states: Tensor, states: Tensor) -> Tensor:
    """`mix` for a decode step, in one launch that updates the states in place."""
    conv, norm = module.conv1d, module.norm
    return gdn.step(
        *_heads(module, inputs.mixed), inputs.z, inputs.a, inputs.b, conv_states, states, None,
        conv_weight=conv.weight[:, 0], conv_bias=conv.bias, a_log=module.A_log, dt_bias=module.dt_bias,
        norm_weight=norm.weight, eps=norm.variance_epsilon,
    ).flatten(2)  # fmt: skip


def _span_bounds(batch: Spans) -> Tensor | None:
    """`cu_seqlens` over every request from the first span's to the last's. Those between may have no token."""
    if len(batch.spans) == 1:
        return None
    counts = {span.request: span.end - span.start for span in batch.spans}
    ends = accumulate(counts.get(request, 0) for request in range(min(counts), max(counts) + 1))
    return torch.tensor([0, *ends], dtype=torch.int32, device="cpu").to(batch.slots.device, non_blocking=True)


def _unpadded(batch: Rows, requests: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that puts all padding last, its inverse, and `cu_seqlens` in that order over every request."""
    owners, order = batch.requests.where(batch.requests >= 0, requests).sort(stable=True)
    bounds = torch.searchsorted(owners, torch.arange(requests + 1, dtype=owners.dtype, device=owners.device))
    return order, order.argsort(), bounds


class DeltaNet:
    """A `Mixer`. Its state is the convolution's last inputs and a matrix for each value head, whatever the length."""

    window: int | None = None
    token_bytes = 0

    def __init__(self, module: Any) -> None:
        if reason := why_unsupported(module):
            raise Unsupported(reason)
        self.module = module
        self._shapes = (
            (module.conv_kernel_size - 1, module.conv_dim),
            (module.num_v_heads, module.head_v_dim, module.head_k_dim),
        )
        self.recurrent_size = sum(map(math.prod, self._shapes))

    def bypassed(self) -> list[nn.Module]:
        return [self.module, self.module.norm]

    def state_bytes(self, room: Room, capacity: int) -> int:
        return 0

    def can_resume(self, position: int, written: int) -> bool:
        return True

    def allocate(self, room: Room, input_norm: Any) -> None:
        taps, self._states = (room.recurrent_state(*shape) for shape in self._shapes)
        self._conv_states, self._project = taps.mT, linear.joined(room, *projections(self.module))

    def _inputs(self, x: Tensor) -> Inputs:
        """From [B, T, hidden]."""
        return inputs_of(self.module, self._project(x))

    def _run(self, x: Tensor, requests: slice, cu_seqlens: Tensor | None) -> Tensor:
        conv_states, states = self._conv_states[requests], self._states[requests]
        out, *finals = mix(self.module, self._inputs(x[None]), conv_states, states, cu_seqlens)
        for held, final in zip((conv_states, states), finals, strict=True):
            held.copy_(final)
        return self.module.out_proj(out[0])

    def prefill(self, x: Tensor, batch: Spans) -> Tensor:
        requests = slice(batch.spans[0].request, batch.spans[-1].request + 1)
        return self._run(x, requests, batch.once("bounds", lambda: _span_bounds(batch)))

    def step(self, x: Tensor, batch: Rows) -> Tensor:
        if batch.page_table is None:
            inputs = self._inputs(x[:, None])
            return self.module.out_proj(advance(self.module, inputs, self._conv_states, self._states)[:, 0])
        order, places, bounds = batch.once("unpadded", lambda: _unpadded(batch, len(self._states)))
        return self._run(x.index_select(0, order), slice(None), bounds).index_select(0, places)
