"""All that lies between a gated delta net's projections in a decode step, in one launch."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fusewright.gdn.conv.api import MAX_TAPS
from fusewright.gdn.norm.api import check_options
from fusewright.gdn.recurrent.api import check_pool, check_slots, query_scale
from fusewright.gdn.step import reference
from fusewright.runtime import checks, overlap
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output


class Step(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_states: Tensor
    states: Tensor
    slots: Tensor | None
    conv_weight: Tensor
    conv_bias: Tensor | None
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    scale: float
    max_beta: float
    eps: float
    gate: str

    @property
    def key_heads(self) -> int:
        _, heads, value_dim, key_dim = self.states.shape
        return (self.qkv.shape[2] - heads * value_dim) // (2 * key_dim)


def outputs(call: Step) -> list[Output]:
    floats = checks.FLOAT_DTYPES
    checks.tensor("qkv", call.qkv, floats, "batch", "tokens", "channels")
    batch, tokens, channels = call.qkv.shape
    check_pool(call.states, call.slots, batch, tokens)
    (slots, heads, value_dim, key_dim), key_heads = call.states.shape, call.key_heads
    if key_heads < 1 or heads % key_heads or channels != 2 * key_heads * key_dim + heads * value_dim:
        raise ValueError(
            f"qkv has {channels} channels; accepted with these states: 2 × key heads × {key_dim} + {heads} × "
            f"{value_dim}, where the key heads divide {heads}"
        )
    checks.tensor("z", call.z, floats, batch, tokens, heads, value_dim)
    for name in "a", "b":
        checks.tensor(name, getattr(call, name), floats, batch, tokens, heads)
    checks.tensor("conv_weight", call.conv_weight, floats, channels, "taps")
    checks.integer("the number of taps", call.conv_weight.shape[1], 2, MAX_TAPS)
    checks.tensor("conv_states", call.conv_states, floats, slots, channels, call.conv_weight.shape[1] - 1)
    for name, size in ("conv_bias", channels), ("a_log", heads), ("dt_bias", heads), ("norm_weight", value_dim):
        checks.tensor(name, getattr(call, name), floats, size)
    check_options(call.eps, call.gate)
    if not 0 < call.max_beta <= 2:
        raise ValueError(f"max_beta is {call.max_beta}; accepted: a positive number up to 2")
    checks.same_device(**{name: getattr(call, name) for name in STEP.tensor_names})
    return [Output(call.z.shape, call.qkv.dtype)]


def _guard(call: Step) -> Callable[[Step], None]:
    views = {"conv_states": call.conv_states, "states": call.states}
    return overlap.guard(views, dict.fromkeys(views))


STEP: Operator[Step] = Operator(
    "gdn_step",
    Step,
    outputs,
    reference.step,
    package=__package__,
    label="gdn.step",
    mutates=("conv_states", "states"),
    check_indices=check_slots,
    guard=_guard,
)


def step(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_states: Tensor,
    states: Tensor,
    slots: Tensor | None,
    *,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_bias: Tensor | None = None,
    scale: float | None = None,
    max_beta: float = 1.0,
    eps: float = 1e-6,
    gate: str = "silu",
) -> Tensor:
    """`conv`, the gates, `recurrent` with l2norm, and `gated_norm`, for 1 to 8 tokens of each request.

    It updates `conv_states[slots]` and `states[slots]`, computes in fp32, rounds once, and has no backward.

    Args:
        qkv: [B, T, C] before the convolution: all heads of q, then of k, then of v. bf16, fp16 or fp32.
        z: [B, T, value heads, V], the norm's gate.
        a, b: [B, T, value heads]. g = −exp(a_log) × softplus(a + dt_bias), and beta = max_beta × sigmoid(b).
        conv_states: [slots, C, W − 1], as `conv` returns them.
        states: fp32 [slots, value heads, V, K], as `chunk` returns them.
        slots: [B], or None, as in `recurrent`.
        conv_weight, conv_bias: [C, W] and [C]. A SiLU follows the convolution.
        a_log, dt_bias: [value heads].
        norm_weight, eps, gate: as in `gated_norm`.
        scale: of q. The default is K^-0.5.

    Returns:
        [B, T, value heads, V], in qkv's dtype.
    """
    checks.tensors(states=states)
    if not (type(eps) is float and type(max_beta) is float):
        checks.number("eps", eps)
        checks.number("max_beta", max_beta)
    checks.instance("gate", gate, str, '"silu" or "sigmoid"')
    call = Step(
        qkv, z, a, b, conv_states, states, slots, conv_weight, conv_bias, a_log, dt_bias, norm_weight,
        query_scale(scale, states.shape[-1] if states.dim() else 1), float(max_beta), float(eps), gate,
    )  # fmt: skip
    return STEP(call)[0]
