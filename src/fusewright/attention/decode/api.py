"""Grouped-query attention (GQA) from a few new tokens of each request to a paged or dense KV cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.attention import kv_cache
from fusewright.attention.decode import reference
from fusewright.runtime import autocast, checks, internals, overlap
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

UNLIMITED = 2**30  # as a window or a lookahead. It is also the greatest length, so that positions fit 32 bits
_FLAGS = False, True


class Decode(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    lengths: Tensor
    page_table: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    out: Tensor | None
    sm_scale: float
    soft_cap: float  # 0 for none
    window: int  # the keys that a query sees up to its own, which counts
    lookahead: int  # the keys that it sees after its own
    ring: bool

    @property
    def capacity(self) -> int:
        """The tokens that one request has room for."""
        pages, page_size = self.k_cache.shape[:2]
        return min(UNLIMITED, page_size * (1 if self.page_table is None else self.page_table.shape[1] if pages else 0))

    @property
    def reach(self) -> int:
        """The most keys that a request's queries see between them."""
        return min(UNLIMITED, self.window + max(self.q.shape[1], 1) - 1)

    @property
    def max_length(self) -> int:
        return UNLIMITED if self.ring and self.reach <= self.capacity else self.capacity


def _check_cap(soft_cap: float) -> None:
    if not 1e-30 <= soft_cap <= 1e30:
        raise ValueError(f"soft_cap is {soft_cap}; accepted: a finite positive number from 1e-30 to 1e30, or None")


def outputs(call: Decode) -> list[Output]:
    checks.tensor("q", call.q, checks.FLOAT_DTYPES, "requests", "queries", "heads", "head_dim")
    requests, queries, heads, dim = call.q.shape
    checks.integer("q's head dim", dim, 1, kv_cache.MAX_DIM)
    kv_cache.check(call.k_cache, call.v_cache, call.k_scale, call.v_scale, call.q)
    pages, _, kv_heads, _ = call.k_cache.shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k_cache has {kv_heads} heads; accepted: a divisor of q's {heads}")
    if call.page_table is None and pages < requests:
        raise ValueError(f"k_cache has {pages} pages; accepted without a page_table: {requests} or more, one a request")
    checks.tensor("lengths", call.lengths, checks.INDEX_DTYPES, requests)
    checks.tensor("page_table", call.page_table, checks.INDEX_DTYPES, requests, "pages")
    checks.tensor("sinks", call.sinks, checks.FLOAT_DTYPES, heads)
    checks.tensor("out", call.out, (call.q.dtype,), *call.q.shape)
    if not -1e30 <= call.sm_scale <= 1e30:
        raise ValueError(f"sm_scale is {call.sm_scale}; accepted: a finite number, up to 1e30 in size")
    if call.soft_cap:
        _check_cap(call.soft_cap)
    if call.ring and call.window >= UNLIMITED:
        raise ValueError("window is None; accepted with ring=True: the number of keys that a query sees")
    checks.same_device(**{name: getattr(call, name) for name in DECODE.tensor_names})
    lse = Output((requests, heads, queries), torch.float32)
    return [Output(call.q.shape, call.q.dtype), lse] if call.out is None else [lse]


def _check_indices(call: Decode) -> None:
    checks.within("lengths", call.lengths, 0, call.max_length)
    if call.page_table is not None and call.capacity:
        pages, _, _, live = reference.locate(call)
        checks.within("page_table", pages[live], 0, call.k_cache.shape[0] - 1)


def _guard(call: Decode) -> Callable[[Decode], None]:
    return overlap.guard({name: getattr(call, name) for name in DECODE.tensor_names}, {"out": None})


_shared: dict[str, Any] = dict(package=__package__, label="attention.decode", check_indices=_check_indices)
DECODE: Operator[Decode] = Operator("attention_decode", Decode, outputs, reference.results, results=2, **_shared)
DECODE_OUT = Operator(
    "attention_decode_out", Decode, outputs, reference.results, mutates=("out",), guard=_guard, **_shared
)


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    page_table: Tensor | None = None,
    sm_scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    ring: bool = False,
    causal: bool = True,
    out: Tensor | None = None,
) -> Any:
    """Attention from each request's last Sq tokens to its cached keys and values, which include those tokens.

    Args:
        q: [B, Sq, H, D] in bf16, fp16 or fp32, with D up to 512. The kernels are made for an Sq of 1 to 8.
        k_cache, v_cache: [pages, page_size, KV heads, D], with any strides, in q's dtype or `float8_e4m3fn`.
        lengths: [B], the tokens of each request. What the cache holds past them is never read.
        page_table: [B, pages of a request]. Only visible keys' entries are read. Without it, page b is request b's.
        sm_scale: D ** -0.5 by default.
        window: how many keys a query sees, its own included.
        sinks: [H], one more score in each softmax of a head, which has no value. It is neither scaled nor capped.
        soft_cap: scaled scores become soft_cap · tanh(score / soft_cap).
        k_scale, v_scale: fp32, one number or [KV heads]. An FP8 cache's value is what it stores times this, or times 1.
        ring: token t lies at t % capacity, where the capacity is that of a request's pages. With room for
            window + Sq − 1 tokens, lengths may grow past it.
        causal: the last query is at the last key, and none sees a later key than its own.
        out: [B, Sq, H, D], to write the result to.

    Returns:
        out [B, Sq, H, D], and with `return_lse` also the natural log of each softmax's denominator, fp32 [B, H, Sq].
        A query that sees nothing gives 0 and −inf (or its sink). A length or a page outside the cache raises on the
        CPU, and gives NaN for its request on a GPU.
    """
    if not (isinstance(q, Tensor) and q.dim() == 4):
        checks.tensors(q=q)
        checks.shape("q", q, "requests", "queries", "heads", "head_dim")
    if not (return_lse in _FLAGS and ring in _FLAGS and causal in _FLAGS):
        for name, flag in ("return_lse", return_lse), ("ring", ring), ("causal", causal):
            checks.option(name, flag, _FLAGS)
    if sm_scale is None:
        sm_scale = max(q.shape[3], 1) ** -0.5
    elif type(sm_scale) is not float:
        checks.number("sm_scale", sm_scale)
    if window is not None:
        checks.integer("window", window, 1)
    if soft_cap is not None:
        checks.number("soft_cap", soft_cap)
        _check_cap(soft_cap)
    if (is_compiling() or internals.may_autocast()) and q.dtype != getattr(k_cache, "dtype", None):
        q = autocast.cast(q)
    call = Decode(
        q, k_cache, v_cache, lengths, page_table, sinks, k_scale, v_scale, out, float(sm_scale), float(soft_cap or 0),
        UNLIMITED if window is None else min(int(window), UNLIMITED), 0 if causal else UNLIMITED, bool(ring),
    )  # fmt: skip
    if out is not None:
        lse = DECODE_OUT(call)[0]
        return (out, lse) if return_lse else out
    return tuple(DECODE(call)) if return_lse else DECODE(call, 1)[0]
