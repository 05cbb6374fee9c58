"""The gated delta rule for a few tokens, in place on a pool of states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.gdn.chunk.api import MAX_DIM
from fusewright.gdn.recurrent import reference
from fusewright.runtime import checks, overlap
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_TOKENS = 8


class Recurrent(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    states: Tensor
    slots: Tensor | None
    scale: float
    l2norm: bool


def check_pool(states: Tensor, slots: Tensor | None, batch: int, tokens: int) -> None:
    checks.tensor("states", states, (torch.float32,), "slots", "value_heads", "value_dim", "key_dim")
    checks.integer("the number of value heads", states.shape[1], 1)
    checks.integer("the value dim", states.shape[2], 1, MAX_DIM)
    checks.integer("the key dim", states.shape[3], 1, MAX_DIM)
    checks.integer("the number of tokens (gdn.chunk takes any)", tokens, 1, MAX_TOKENS)
    checks.tensor("slots", slots, checks.INDEX_DTYPES, batch)
    if slots is None and states.shape[0] < batch:
        raise ValueError(f"states has {states.shape[0]} slots; accepted without `slots`: {batch} or more")


def check_slots(call: Any) -> None:
    if call.slots is not None:
        checks.within("slots", call.slots, -1, len(call.states) - 1)
        if len(live := [slot for slot in call.slots.tolist() if slot >= 0]) != len(set(live)):
            raise ValueError(f"slots holds {max(live, key=live.count)} more than once; accepted: each slot once")


def query_scale(scale: float | None, key_dim: int) -> float:
    if scale is None:
        return max(key_dim, 1) ** -0.5
    checks.number("scale", scale)
    return float(scale)


def outputs(call: Recurrent) -> list[Output]:
    checks.tensor("q", call.q, checks.FLOAT_DTYPES, "batch", "tokens", "key_heads", "key_dim")
    (batch, tokens, key_heads, key_dim), dtype = call.q.shape, call.q.dtype
    checks.tensor("k", call.k, (dtype,), *call.q.shape)
    checks.tensor("v", call.v, (dtype,), batch, tokens, "value_heads", "value_dim")
    if not key_heads or call.v.shape[2] % key_heads:
        raise ValueError(f"v has {call.v.shape[2]} heads; accepted: a multiple of q's {key_heads}")
    checks.tensor("g", call.g, checks.FLOAT_DTYPES, *call.v.shape[:3])
    checks.tensor("beta", call.beta, checks.FLOAT_DTYPES, *call.v.shape[:3])
    checks.shape("states", call.states, "slots", *call.v.shape[2:], key_dim)
    check_pool(call.states, call.slots, batch, tokens)
    checks.same_device(**{name: getattr(call, name) for name in RECURRENT.tensor_names})
    return [Output(call.v.shape, dtype)]


def _guard(call: Recurrent) -> Callable[[Recurrent], None]:
    return overlap.guard({"states": call.states}, {"states": None})


RECURRENT: Operator[Recurrent] = Operator(
    "gdn_recurrent",
    Recurrent,
    outputs,
    reference.recurrent,
    package=__package__,
    label="gdn.recurrent",
    mutates=("states",),
    check_indices=check_slots,
    guard=_guard,
)


def recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor | None,
    *,
    scale: float | None = None,
    l2norm: bool = False,
) -> Tensor:
    """The gated delta rule for 1 to 8 tokens of each request. It updates `states[slots]`, and has no backward.

    Args:
        q, k: [B, T, key heads, K], in bf16, fp16 or fp32. K is at most 256.
        v: [B, T, value heads, V], with V at most 256. Value head h reads key head h // (value heads / key heads).
        g, beta: [B, T, value heads]: the logarithm of the decay, and the strength of the update.
        states: fp32 [slots, value heads, V, K], as `chunk` returns them.
        slots: [B], each at most once; or None, for row b in slot b. A row with slot −1 gives zeros and writes nothing.
            A slot outside the pool raises on the CPU. On a GPU it gives NaN and writes nothing.
        scale: of q. The default is K^-0.5.
        l2norm: divides each head of q and k by sqrt(its sum of squares + 1e-6) first.

    Returns:
        [B, T, value heads, V], in v's dtype.
    """
    checks.tensors(q=q)
    checks.option("l2norm", l2norm, (False, True))
    scale = query_scale(scale, q.shape[-1] if q.dim() else 1)
    return RECURRENT(Recurrent(q, k, v, g, beta, states, slots, scale, bool(l2norm)))[0]
