"""What the step's kernels share: their arguments, and all but the rule itself. Importing this needs Triton.

The value heads of one key head share the convolution's state for q and k, which the step overwrites. So one program
has them all, and programs need not wait for each other.
"""

from typing import Any

import triton
import triton.language as tl

from fusewright.gdn.activations import activated, sigmoid
from fusewright.gdn.chunk.common import softplus
from fusewright.gdn.recurrent.device import view
from fusewright.gdn.step.api import Step
from fusewright.runtime.plan import Plan

_VIEWS = "q", "k", "conv_states", "states", "slots", "positions"
_WEIGHTS = "conv_weight", "conv_bias", "a_log", "dt_bias", "norm_weight"


def arguments(plan: Plan, call: Step) -> dict[str, Any]:
    """v, z, a and b are views by key head."""
    (pool_size, heads, value_dim, key_dim), key_heads = call.states.shape, call.q.shape[2]
    groups = *call.q.shape[:3], heads // key_heads
    weights = {name: getattr(call, name) for name in _WEIGHTS}
    return dict(
        **{name: view(getattr(call, name)) for name in _VIEWS},
        **{name: view(getattr(call, name).view(*groups, value_dim)) for name in "vz"},
        **{name: view(getattr(call, name).view(groups)) for name in "ab"},
        **{name: None if each is None else plan.contiguous(each) for name, each in weights.items()},
        out=plan.outputs[0], pool_size=pool_size, scale=call.scale, max_beta=call.max_beta, eps=call.eps,
        KEY_HEADS=key_heads, GROUP=heads // key_heads, K=key_dim, V=value_dim,
        TAPS=call.conv_weight.shape[1], GATE=call.gate, PDL=plan.target.has_pdl, pdl=plan.target.has_pdl,
    )  # fmt: skip


@triton.jit
def of_head(source, row, token, key_head):
    """A pointer into a view [B, T, key heads, ...]."""
    return source[0] + row * source[1] + tl.cast(token, tl.int64) * source[2] + key_head * source[3]


@triton.jit
def of_values(source, row, token, key_head, member, columns):
    """From v or z, for a key head's value head of that number."""
    offsets = tl.cast(member, tl.int64) * source[4] + columns.to(tl.int64) * source[5]
    return of_head(source, row, token, key_head) + offsets


@triton.jit
def position_of(positions, row, token):
    return (
        1 if positions is None else tl.load(positions[0] + row * positions[1] + tl.cast(token, tl.int64) * positions[2])
    )


@triton.jit
def in_window(conv_states, slot, channels, column):
    return (
        conv_states[0] + slot * conv_states[1] + channels * conv_states[2] + tl.cast(column, tl.int64) * conv_states[3]
    )


@triton.jit
def load_window(conv_states, slot, channels, live, TAPS: tl.constexpr):
    """The convolution's earlier inputs, oldest first."""
    window = ()
    for column in tl.static_range(TAPS - 1):
        window += (tl.load(in_window(conv_states, slot, channels, column), live, other=0.0).to(tl.float32),)
    return window


@triton.jit
def store_window(conv_states, slot, channels, window, live, TAPS: tl.constexpr):
    """Several warps may hold one channel, so a barrier must lie between `load_window` and this."""
    for column in tl.static_range(TAPS - 1):
        tl.store(
            in_window(conv_states, slot, channels, column), window[column].to(conv_states[0].dtype.element_ty), live
        )


@triton.jit
def load_taps(conv_weight, conv_bias, channels, live, TAPS: tl.constexpr):
    """The bias comes last."""
    taps = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(conv_weight + channels * TAPS + tap, live, other=0.0).to(tl.float32),)
    taps += (0.0 if conv_bias is None else tl.load(conv_bias + channels, live, other=0.0).to(tl.float32),)
    return taps


@triton.jit
def convolved(window, new, taps, position, TAPS: tl.constexpr):
    """The output for one more input, and the next window."""
    total, inputs, moved = taps[TAPS], (), ()
    for column in tl.static_range(TAPS - 1):
        inputs += (tl.where(position == 0, 0.0, window[column]),)
    inputs += (new.to(tl.float32),)
    for tap in tl.static_range(TAPS):
        total += inputs[tap] * taps[tap]
    for kept in tl.static_range(TAPS - 1):
        moved += (tl.where(position < 0, window[kept], inputs[kept + 1]),)
    return activated(total, "silu"), moved


@triton.jit
def load_gates(a, b, a_log, dt_bias, row, token, key_head, member, GROUP: tl.constexpr):
    raw = tl.load(of_head(a, row, token, key_head) + tl.cast(member, tl.int64) * a[4])
    strength = tl.load(of_head(b, row, token, key_head) + tl.cast(member, tl.int64) * b[4])
    return raw, strength, tl.load(a_log + key_head * GROUP + member), tl.load(dt_bias + key_head * GROUP + member)


@triton.jit
def gates(loaded, max_beta):
    """The decay and beta."""
    raw = loaded[0].to(tl.float32) + loaded[3].to(tl.float32)
    return tl.exp(-tl.exp(loaded[2].to(tl.float32)) * softplus(raw)), max_beta * sigmoid(loaded[1].to(tl.float32))
