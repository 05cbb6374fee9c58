"""Attention's two operators, their checks, and the public call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.attention.flash import config, reference
from fusewright.attention.masks.interval import IntervalMask
from fusewright.runtime import autocast, checks, internals
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_TOKENS = 2**30
_DTYPES, _FLAGS = (*checks.FLOAT_DTYPES, torch.float64), (False, True)


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bounds: Tensor | None  # this and the next two are an IntervalMask's
    by_query: Tensor | None
    by_key: Tensor | None
    causal: bool
    sm_scale: float
    soft_cap: float  # 0 for none
    deterministic: bool


class AttentionBackward(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    bounds: Tensor | None
    by_query: Tensor | None
    by_key: Tensor | None
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    causal: bool
    sm_scale: float
    soft_cap: float
    deterministic: bool


Call = Attention | AttentionBackward


def shape_of(call: Call) -> config.Shape:
    (batch, queries, heads, dim), (_, keys, kv_heads, value_dim) = call.q.shape, call.v.shape
    flags = call.bounds is not None, call.soft_cap > 0, call.deterministic, isinstance(call, AttentionBackward)
    return config.Shape(batch, heads, kv_heads, queries, keys, dim, value_dim, *flags)


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.tensors(q=q, k=k, v=v)
    checks.shape("q", q, "batch", "queries", "heads", "head_dim")
    batch, _, _, dim = q.shape
    checks.shape("k", k, batch, "keys", "KV heads", dim)
    checks.shape("v", v, *k.shape[:3], "value_dim")


def _check(call: Call) -> None:
    q, k, v, sinks, bounds = call.q, call.k, call.v, call.sinks, call.bounds
    q_shape, v_shape = q.shape, v.shape
    if not (len(q_shape) == len(v_shape) == 4 and k.shape == (*v_shape[:3], q_shape[3]) and q_shape[0] == v_shape[0]):
        check_tensors(q, k, v)
    if not (q.dtype in _DTYPES and q.dtype == k.dtype == v.dtype):
        for name, tensor, accepted in ("q", q, _DTYPES), ("k", k, (q.dtype,)), ("v", v, (q.dtype,)):
            checks.dtype(name, tensor, accepted)
    (batch, queries, heads, dim), (_, keys, kv_heads, value_dim) = q_shape, v_shape
    if queries > MAX_TOKENS or keys > MAX_TOKENS or heads == 0:
        checks.integer("the number of queries", queries, 0, MAX_TOKENS)
        checks.integer("the number of keys", keys, 0, MAX_TOKENS)
        checks.integer("the number of q's heads", heads, 1)
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads; accepted: a divisor of q's {heads}")
    for name, size in ("q", dim), ("v", value_dim):
        if size % 8 or not 0 < size <= config.MAX_DIM:
            raise ValueError(f"{name} has head dim {size}; accepted: a multiple of 8 up to {config.MAX_DIM}")
    checks.tensor("sinks", sinks, _DTYPES, heads)
    if bounds is not None:
        checks.option("the mask's batch", bounds.shape[0], (1, batch))
        checks.option("the number of the mask's heads", bounds.shape[1], (1, kv_heads, heads))
        checks.option("the number of the mask's keys", bounds.shape[2], (keys,))
        sides = config.blocks(queries), config.blocks(keys)
        for name, lists, (own, other) in ("by_query", call.by_query, sides), ("by_key", call.by_key, sides[::-1]):
            assert lists is not None
            checks.shape(f"mask.{name}", lists, *bounds.shape[:2], own, config.LIST_HEADER + other)
    checks.same_device(q=q, k=k, v=v, sinks=sinks, mask=bounds)


def outputs(call: Attention) -> list[Output]:
    _check(call)
    (batch, queries, heads, _), dtype = call.q.shape, call.q.dtype
    lse_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    return [Output((batch, queries, heads, call.v.shape[3]), dtype), Output((batch, heads, queries), lse_dtype)]


def backward_outputs(call: AttentionBackward) -> list[Output]:
    """The gradients of q, k, v and any sinks."""
    _check(call)
    return [Output(t.shape, t.dtype) for t in (call.q, call.k, call.v, call.sinks) if t is not None]


def _gradients(saved: Saved[Attention], upstream: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    call, (out, lse), (d_out, d_lse) = saved.call, saved.results, upstream
    backward_call = AttentionBackward(
        q=call.q, k=call.k, v=call.v, sinks=call.sinks, bounds=call.bounds, by_query=call.by_query, by_key=call.by_key,
        out=out, lse=lse, d_out=torch.zeros_like(out) if d_out is None else d_out, d_lse=d_lse,
        causal=call.causal, sm_scale=call.sm_scale, soft_cap=call.soft_cap,
        deterministic=call.deterministic or torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip
    return dict(zip(("q", "k", "v", "sinks"), BACKWARD(backward_call), strict=False))


def _refuse_second_derivative(*_: object) -> Any:
    raise RuntimeError("attention's backward has no backward; detach its inputs or call it under torch.no_grad()")


FORWARD = Operator(
    "attention",
    Attention,
    outputs,
    reference.forward,
    package=__package__,
    label="attention.attention",
    results=2,
    backward=Backward(_gradients, saves=("q", "k", "v", "sinks", "bounds", "by_query", "by_key"), saves_results=(0, 1)),
)
BACKWARD = Operator(
    "attention_backward",
    AttentionBackward,
    backward_outputs,
    reference.backward,
    package=__package__,
    label="attention.attention",
    results=None,
    backward=Backward(_refuse_second_derivative, saves=()),
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: IntervalMask | None = None,
    *,
    causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Any:
    """softmax(sm_scale · q kᵀ) v over the pairs that neither `mask` nor `causal` hides.

    Args:
        q: [B, Sq, H, D] in bf16 or fp16, with any strides. The reference backend also takes fp32 and fp64.
        k: [B, Sk, KV heads, D]. Query head h uses KV head h // (H / KV heads).
        v: [B, Sk, KV heads, Dv]. D and Dv are multiples of 8, up to 256.
        mask: of shape (B or 1, 1 or KV heads or H, Sq, Sk).
        causal: the last query sees the last key, and each earlier one a key fewer. With a mask that is not causal
            itself, each call classifies the tiles again; `mask.with_causal()` does that once.
        sm_scale: the default is D^-0.5.
        deterministic: makes the gradient of q repeat bit for bit, as `torch.use_deterministic_algorithms` also does.
            Everything else always repeats.
        soft_cap: scaled scores become soft_cap · tanh(score / soft_cap).
        sinks: [H], one more score in each softmax of a head, which has no value. It is neither scaled nor capped.

    Returns:
        out [B, Sq, H, Dv], and with `return_lse` also the natural log of each softmax's denominator, fp32 [B, H, Sq].
        A row that sees nothing gives 0 and −inf (or its sink). Gradients flow from both, to q, k, v and sinks.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor) and q.dim() == 4):
        check_tensors(q, k, v)
    if sinks is not None:
        checks.tensors(sinks=sinks)
    if not (causal in _FLAGS and return_lse in _FLAGS and deterministic in _FLAGS):
        for name, flag in ("causal", causal), ("return_lse", return_lse), ("deterministic", deterministic):
            checks.option(name, flag, _FLAGS)
    if sm_scale is None:
        sm_scale = max(q.shape[3], 1) ** -0.5
    else:
        checks.number("sm_scale", sm_scale)
        if not abs(sm_scale) <= 1e30:
            raise ValueError(f"sm_scale is {sm_scale}; accepted: a finite number, up to 1e30 in size")
    if soft_cap is not None:
        checks.number("soft_cap", soft_cap)
        if not 1e-30 <= soft_cap <= 1e30:
            raise ValueError(f"soft_cap is {soft_cap}; accepted: a finite positive number from 1e-30 to 1e30, or None")
    if is_compiling() or internals.may_autocast():
        q, k, v = autocast.cast(q), autocast.cast(k), autocast.cast(v)

    bounds = by_query = by_key = None
    if mask is not None:
        checks.instance("mask", mask, IntervalMask, "an IntervalMask or None")
        checks.option("the number of the mask's queries", mask.seqlen_q, (q.shape[1],))
        bounds, by_query, by_key = mask.bounds, mask.by_query, mask.by_key
    options = bool(causal) or (mask is not None and mask.causal), float(sm_scale), float(soft_cap or 0)
    call = Attention(q, k, v, sinks, bounds, by_query, by_key, *options, bool(deterministic))
    if causal and mask is not None and not mask.causal:
        _check(call)  # before the mask's kernels are launched
        mask = mask.with_causal()
        call = call._replace(bounds=mask.bounds, by_query=mask.by_query, by_key=mask.by_key)
    return tuple(FORWARD(call)) if return_lse else FORWARD(call, 1)[0]
