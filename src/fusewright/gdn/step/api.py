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
    q: Tensor
    k: Tensor
    v: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    conv_states: Tensor
    states: Tensor
    slots: Tensor | None
    positions: Tensor | None
    conv_weight: Tensor
    conv_bias: Tensor | None
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    scale: float
    max_beta: float
    eps: float
    gate: str


def outputs(call: Step) -> list[Output]:
    floats = checks.FLOAT_DTYPES
    checks.tensor("q", call.q, floats, "batch", "tokens", "key_heads", "key_dim")
    (batch, tokens, key_heads, key_dim), dtype = call.q.shape, call.q.dtype
    checks.tensor("k", call.k, (dtype,), *call.q.shape)
    checks.shape("states", call.states, "slots", "value_heads", "value_dim", key_dim)
    check_pool(call.states, call.slots, batch, tokens)
    slots, heads, value_dim, _ = call.states.shape
    if not key_heads or heads % key_heads:
        raise ValueError(f"states has {heads} heads; accepted: a multiple of q's {key_heads}")
    for name, width in ("v", [value_dim]), ("z", [value_dim]), ("a", []), ("b", []):
        given = getattr(call, name)
        by_head = (key_heads, heads // key_heads) if given.dim() == 4 + len(width) else (heads,)
        checks.tensor(name, given, (dtype,) if name == "v" else floats, batch, tokens, *by_head, *width)
    checks.tensor("positions", call.positions, checks.INDEX_DTYPES, batch, tokens)
    channels = 2 * key_heads * key_dim + heads * value_dim
    checks.tensor("conv_weight", call.conv_weight, floats, channels, "taps")
    checks.integer("the number of taps", call.conv_weight.shape[1], 2, MAX_TAPS)
    checks.tensor("conv_states", call.conv_states, floats, slots, channels, call.conv_weight.shape[1] - 1)
    for name, size in ("conv_bias", channels), ("a_log", heads), ("dt_bias", heads), ("norm_weight", value_dim):
        checks.tensor(name, getattr(call, name), floats, size)
    check_options(call.eps, call.gate)
    if not 0 < call.max_beta <= 2:
        raise ValueError(f"max_beta is {call.max_beta}; accepted: a positive number up to 2")
    checks.same_device(**{name: getattr(call, name) for name in STEP.tensor_names})
    return [Output((batch, tokens, heads, value_dim), dtype)]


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
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    positions: Tensor | None = None,
    scale: float | None = None,
    max_beta: float = 1.0,
    eps: float = 1e-6,
    gate: str = "silu",
) -> Tensor:
    """`conv`, the gates, `recurrent` with l2norm, and `gated_norm`, for 1 to 8 tokens of each request.

    It updates `conv_states[slots]` and `states[slots]`, computes in fp32, rounds once, and has no backward.

    Args:
        q, k: [B, T, key heads, K] before the convolution, in bf16, fp16 or fp32.
        v, z: [B, T, value heads, V]. z is the norm's gate.
        a, b: [B, T, value heads]. g = −exp(a_log) × softplus(a + dt_bias), and beta = max_beta × sigmoid(b).
            In these four, the value heads may be two dimensions, [key heads, value heads of each].
        conv_states: [slots, C, W − 1], as `conv` returns them. The channels are all of q's, then k's, then v's.
        states: fp32 [slots, value heads, V, K], as `chunk` returns them.
        slots: [B], or None, as in `recurrent`.
        conv_weight, conv_bias: [C, W] and [C]. A SiLU follows the convolution.
        a_log, dt_bias: [value heads].
        positions: [B, T]. A token at 0 starts from zeros, whatever its slot holds. One below 0 is padding, which
            changes no state and gives zeros.
        norm_weight, eps, gate: as in `gated_norm`.
        scale: of q. The default is K^-0.5.

    Returns:
        [B, T, value heads, V], in v's dtype.
    """
    checks.tensors(states=states)
    if not (type(eps) is float and type(max_beta) is float):
        checks.number("eps", eps)
        checks.number("max_beta", max_beta)
    checks.instance("gate", gate, str, '"silu" or "sigmoid"')
    call = Step(
        q, k, v, z, a, b, conv_states, states, slots, positions, conv_weight, conv_bias, a_log, dt_bias, norm_weight,
        query_scale(scale, states.shape[-1] if states.dim() else 1), float(max_beta), float(eps), gate,
    )  # fmt: skip
    return STEP(call)[0]
