"""Expert layers in plain PyTorch: the specification.

Each function computes in fp32 (fp64 for fp64 inputs), and returns that dtype. One expert is dense at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusewright.moe.weight import PackedWeight

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "clamped_swiglu")
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702  # gpt-oss's


def activate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "clamped_swiglu":
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_SLOPE * gate) * (up + 1)
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def activate_backward(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up, written out so that a backward pass can be traced."""
    if activation in ("gelu", "gelu_tanh"):
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        to_gate = torch.ops.aten.gelu_backward(gradient * up, gate, approximate=approximate)
        return to_gate, gradient * functional.gelu(gate, approximate=approximate)

    slope, to_gate, to_up = 1.0, gradient, gradient
    if activation == "clamped_swiglu":
        to_gate, to_up = gradient * (gate <= SWIGLU_LIMIT), gradient * (up.abs() <= SWIGLU_LIMIT)
        slope, gate, up = SWIGLU_SLOPE, gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
    share = torch.sigmoid(slope * gate)
    return to_gate * up * share * (1 + slope * gate * (1 - share)), to_up * gate * share


def slots_of(expert_ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """Each id's place in a table of `experts` matrices, or -1."""
    slots = expert_ids.long()
    if expert_map is not None:
        known = (slots >= 0) & (slots < expert_map.shape[0])
        slots = functional.pad(expert_map.long(), (0, 1), value=-1)[torch.where(known, slots, -1)]
    return torch.where((slots >= 0) & (slots < experts), slots, -1)


def _upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    x = _upcast(x)
    dense = weight.dequantize(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        out = x @ (dense if transposed else dense.T)
    return out if bias is None else out + bias.to(x.dtype)


def indexed_linear(
    x: Tensor, weight: PackedWeight, slots: Tensor, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """Row p of x times matrix `slots[p]`; zeros where that is -1."""
    x = _upcast(x)
    out = x.new_zeros(len(x), weight.shape[-1 if transposed else -2])
    for slot in slots[slots >= 0].unique().tolist():
        mine = slots == slot
        out[mine] = linear(x[mine], weight[slot], None if bias is None else bias[slot], transposed=transposed)
    return out


def indexed_mlp(
    x: Tensor, gate: PackedWeight, up: PackedWeight, down: PackedWeight, slots: Tensor,
    activation: str = "silu", biases: Sequence[Tensor | None] = (None, None, None),
) -> Tensor:  # fmt: skip
    inner = activate(indexed_linear(x, gate, slots, biases[0]), indexed_linear(x, up, slots, biases[1]), activation)
    return indexed_linear(inner, down, slots, biases[2])


def experts(
    x: Tensor, gate: PackedWeight, up: PackedWeight, down: PackedWeight, slots: Tensor, weights: Tensor,
    activation: str = "silu", biases: Sequence[Tensor | None] = (None, None, None),
) -> Tensor:  # fmt: skip
    """x [T, H], slots and weights [T, k]. A slot of -1 adds nothing, whatever its weight."""
    rows = _upcast(x).repeat_interleave(slots.shape[1], 0)
    parts = indexed_mlp(rows, gate, up, down, slots.flatten(), activation, biases).unflatten(0, slots.shape)
    return (parts * torch.where(slots >= 0, weights, 0).to(parts.dtype)[..., None]).sum(1)
