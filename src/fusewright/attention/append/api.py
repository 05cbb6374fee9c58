"""All that lies between a GQA layer's projections and its attention, in one launch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.attention import kv_cache
from fusewright.attention.append import reference
from fusewright.runtime import checks, overlap
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

_FLAGS = False, True


class Append(NamedTuple):
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    k_cache: Tensor | None
    v_cache: Tensor | None
    slots: Tensor | None
    positions: Tensor | None
    cos_sin: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_scales: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    style: str
    weight_offset: float
    eps: float
    norm_v: bool
    ring: bool
    return_kv: bool


def _check_together(call: Append) -> None:
    needs = dict(
        k="v", v="k", k_cache="k v_cache slots", v_cache="k_cache", slots="k_cache", k_scale="k_cache",
        v_scale="k_cache", cos_sin="positions", q_scales="positions", ring="positions", return_kv="k",
    )  # fmt: skip
    for name, others in needs.items():
        if (value := getattr(call, name)) is not None and value is not False:
            for other in others.split():
                if getattr(call, other) is None:
                    raise ValueError(f"{other} is None; accepted with {name}: a tensor")


def outputs(call: Append) -> list[Output]:
    """The new q, k and v. Those that are not wanted, and a v that does not change, are empty."""
    checks.tensor("q", call.q, checks.FLOAT_DTYPES, "tokens", "heads", "head_dim")
    (tokens, _, dim), dtype = call.q.shape, call.q.dtype
    checks.integer("q's head dim", dim, 1, kv_cache.MAX_DIM)
    _check_together(call)
    checks.tensor("k", call.k, (dtype,), tokens, "kv_heads", dim)
    if call.k is not None:
        checks.tensor("v", call.v, (dtype,), *call.k.shape)
        if call.k_cache is not None and call.v_cache is not None:
            kv_cache.check(call.k_cache, call.v_cache, call.k_scale, call.v_scale, call.q)
            checks.shape("k_cache", call.k_cache, "pages", "page_size", *call.k.shape[1:])
    for name in "slots", "positions":
        checks.tensor(name, getattr(call, name), checks.INDEX_DTYPES, tokens)
    for name in "q_weight", "k_weight":
        checks.tensor(name, getattr(call, name), checks.FLOAT_DTYPES, dim)
    checks.tensor("q_scales", call.q_scales, checks.FLOAT_DTYPES, "positions")
    checks.tensor("cos_sin", call.cos_sin, checks.FLOAT_DTYPES, "positions", "width")
    if call.cos_sin is not None and (call.cos_sin.shape[1] % 2 or not 0 < call.cos_sin.shape[1] <= dim):
        raise ValueError(f"cos_sin has shape {list(call.cos_sin.shape)}; accepted: an even width from 2 to {dim}")
    for name in "cos_sin", "q_scales":
        if (table := getattr(call, name)) is not None:
            checks.integer(f"the number of rows of {name}", table.shape[0], 1)
    checks.option("style", call.style, ("halves", "interleaved"))
    if not 0 <= call.eps < math.inf:
        raise ValueError(f"eps is {call.eps}; accepted: a finite number, 0 or more")
    checks.same_device(**{name: getattr(call, name) for name in APPEND.tensor_names})
    k_shape = call.k.shape if call.k is not None and call.return_kv else (0,)
    return [Output(call.q.shape, dtype), Output(k_shape, dtype), Output(k_shape if call.norm_v else (0,), dtype)]


def _check_indices(call: Append) -> None:
    if call.k_cache is not None and call.slots is not None:
        checks.within("slots", call.slots, -1, call.k_cache.shape[0] * call.k_cache.shape[1] - 1)
    rows = [len(table) for table in (call.cos_sin, call.q_scales) if table is not None]
    if call.positions is not None and (rows or call.ring):
        checks.within("positions", call.positions, 0, min(rows, default=torch.iinfo(call.positions.dtype).max + 1) - 1)


def _guard(call: Append) -> Callable[[Append], None]:
    views = {name: getattr(call, name) for name in ("k_cache", "v_cache")}
    return overlap.guard(views, dict.fromkeys(views))


APPEND: Operator[Append] = Operator(
    "attention_append",
    Append,
    outputs,
    reference.append,
    package=__package__,
    label="attention.append",
    results=3,
    mutates=("k_cache", "v_cache"),
    check_indices=_check_indices,
    guard=_guard,
)


def append(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    slots: Tensor | None,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    *,
    style: str = "halves",
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    weight_offset: float = 0.0,
    norm_v: bool = False,
    eps: float = 1e-6,
    q_scales: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    ring: bool = False,
    return_kv: bool = False,
) -> Any:
    """Normalises and rotates each head of q and k, writes k and v to the KV cache, and returns the new q.

    It computes in fp32 and rounds once. q, k and v are left as they are.

    Args:
        q, k, v: [T, H, D] and twice [T, KV heads, D], in bf16, fp16 or fp32. Without k and v, only q is made.
        k_cache, v_cache: [pages, page_size, KV heads, D], as `decode` reads them; or None, with `slots`, to write none.
        slots: [T], each page · page_size + row, or −1 to write nothing. No two tokens may have the same one.
        positions: [T], the rows of `cos_sin` and `q_scales`.
        cos_sin: [positions, width], as `rope.table` makes it. The leading `width` columns of a head are rotated.
        style: "halves" or "interleaved", as in `rope.rotate`.
        q_weight, k_weight: [D], of an RMSNorm over each head. Its gain is `weight_offset` + weight.
        norm_v: v also gets an RMSNorm, which has no weight.
        q_scales: [positions], a factor for q at each position.
        k_scale, v_scale: fp32, one number or [KV heads]. An FP8 cache stores each value divided by this.
        ring: a token goes to row position % page_size of its slot's page.

    Returns:
        q [T, H, D], or with `return_kv` the new q, k and v. A slot or a position outside its tensor raises on the CPU.
        On a GPU it makes the token's q NaN; the slot writes nothing, and the position makes a rotated k NaN too.
    """
    if not (type(eps) is float and type(weight_offset) is float):
        checks.number("eps", eps)
        checks.number("weight_offset", weight_offset)
    if not (norm_v in _FLAGS and ring in _FLAGS and return_kv in _FLAGS):
        for name, flag in ("norm_v", norm_v), ("ring", ring), ("return_kv", return_kv):
            checks.option(name, flag, _FLAGS)
    checks.instance("style", style, str, '"halves" or "interleaved"')
    call = Append(
        q, k, v, k_cache, v_cache, slots, positions, cos_sin, q_weight, k_weight, q_scales, k_scale, v_scale,
        style, float(weight_offset), float(eps), bool(norm_v), bool(ring), bool(return_kv),
    )  # fmt: skip
    if not return_kv:
        return APPEND(call, 1)[0]
    new_q, new_k, new_v = APPEND(call)
    return new_q, new_k, new_v if norm_v else v
