"""The chunked gated delta rule: its two operators, their checks, and the public call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright.gdn.chunk import reference
from fusewright.runtime import autocast, checks, internals
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_DIM = 256
MAX_TOKENS = 2**30
_DTYPES, _FLAGS = (*checks.FLOAT_DTYPES, torch.float64), (False, True)
DIFFERENTIABLE = "q", "k", "v", "g", "beta", "initial_state", "a_log", "dt_bias"


class Chunk(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    a_log: Tensor | None  # with it, g is the input of the gate's activation
    dt_bias: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    l2norm: bool
    max_beta: float  # 0 if beta is used as it is


class ChunkBackward(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    a_log: Tensor | None
    dt_bias: Tensor | None
    cu_seqlens: Tensor | None
    d_out: Tensor
    d_state: Tensor | None
    scale: float
    l2norm: bool
    max_beta: float


Call = Chunk | ChunkBackward


def sequences_of(call: Call) -> int:
    return call.q.shape[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1


def _state_of(call: Call) -> Output:
    dtype = torch.promote_types(call.q.dtype, torch.float32)
    return Output((sequences_of(call), *call.v.shape[2:], call.q.shape[3]), dtype)


def _check(call: Call) -> None:
    q, k, v, cu_seqlens = call.q, call.k, call.v, call.cu_seqlens
    checks.tensor("q", q, _DTYPES, "batch", "tokens", "key heads", "key_dim")
    batch, tokens, key_heads, key_dim = q.shape
    checks.tensor("k", k, (q.dtype,), *q.shape)
    checks.tensor("v", v, (q.dtype,), batch, tokens, "value heads", "value_dim")
    heads, value_dim = v.shape[2:]
    checks.integer("the number of q's heads", key_heads, 1)
    if heads == 0 or heads % key_heads:
        raise ValueError(f"v has {heads} heads; accepted: a multiple of q's {key_heads}")
    for name, size in ("q", key_dim), ("v", value_dim):
        if not 0 < size <= MAX_DIM:
            raise ValueError(f"{name} has head dim {size}; accepted: 1 to {MAX_DIM}")
    if batch * tokens > MAX_TOKENS:
        checks.integer("the number of tokens", batch * tokens, 0, MAX_TOKENS)
    dtypes = _DTYPES if q.dtype == torch.float64 else checks.FLOAT_DTYPES
    checks.tensor("g", call.g, dtypes, batch, tokens, heads)
    checks.tensor("beta", call.beta, dtypes, batch, tokens, heads)
    checks.tensor("a_log", call.a_log, dtypes, heads)
    checks.tensor("dt_bias", call.dt_bias, dtypes, heads)
    if call.a_log is None and call.dt_bias is not None:
        raise ValueError("dt_bias is given without a_log; accepted: both, a_log alone, or neither")
    if cu_seqlens is not None:
        checks.tensor("cu_seqlens", cu_seqlens, checks.INDEX_DTYPES, "sequences + 1")
        checks.integer("the length of cu_seqlens", cu_seqlens.shape[0], 1)
        if batch != 1:
            raise ValueError(f"q has a batch of {batch}; accepted with cu_seqlens: 1")
    state = _state_of(call)
    checks.tensor("initial_state", call.initial_state, (state.dtype,), *state.shape)
    checks.same_device(**{name: getattr(call, name) for name in (*DIFFERENTIABLE, "cu_seqlens")})


def _check_boundaries(call: Call) -> None:
    if call.cu_seqlens is not None:
        checks.within("cu_seqlens", call.cu_seqlens, 0, call.q.shape[1])
        if (call.cu_seqlens.diff() < 0).any():
            raise ValueError("cu_seqlens decreases; accepted: boundaries in ascending order")


def outputs(call: Chunk) -> list[Output]:
    _check(call)
    return [Output(call.v.shape, call.v.dtype), _state_of(call)]


def differentiable(call: Call) -> dict[str, Tensor]:
    """The tensors that have a gradient, in the order of the backward's results."""
    return {name: tensor for name in DIFFERENTIABLE if (tensor := getattr(call, name)) is not None}


def backward_outputs(call: ChunkBackward) -> list[Output]:
    _check(call)
    state = _state_of(call)
    checks.tensor("d_out", call.d_out, (call.v.dtype,), *call.v.shape)
    checks.tensor("d_state", call.d_state, (state.dtype,), *state.shape)
    return [Output(tensor.shape, tensor.dtype) for tensor in differentiable(call).values()]


def _gradients(saved: Saved[Chunk], upstream: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    call, (d_out, d_state) = saved.call, upstream
    d_out = call.v.new_zeros(call.v.shape) if d_out is None else d_out
    gradients = BACKWARD(ChunkBackward(**call._asdict(), d_out=d_out, d_state=d_state))
    return dict(zip(differentiable(call), gradients, strict=True))


def _refuse_second_derivative(*_: object) -> Any:
    raise RuntimeError("gdn.chunk's backward has no backward; detach its inputs or call it under torch.no_grad()")


FORWARD = Operator(
    "gdn_chunk",
    Chunk,
    outputs,
    reference.forward,
    package=__package__,
    label="gdn.chunk",
    results=2,
    backward=Backward(_gradients, saves=(*DIFFERENTIABLE, "cu_seqlens")),
    check_indices=_check_boundaries,
)
BACKWARD = Operator(
    "gdn_chunk_backward",
    ChunkBackward,
    backward_outputs,
    reference.backward,
    package=f"{__package__}.backward",
    label="gdn.chunk",
    results=None,
    backward=Backward(_refuse_second_derivative, saves=()),
    check_indices=_check_boundaries,
)


def chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    l2norm: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    max_beta: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule over whole sequences. For each value head, with its state S [V, K], token by token:

        S = exp(g) · S;   S = S + beta · (v − S k) kᵀ;   out = scale · S q

    Args:
        q, k: [B, T, key heads, K] in bf16 or fp16, with any strides. The reference backend also takes fp32 and fp64.
        v: [B, T, value heads, V]. Value head h uses key head h // (value heads / key heads). K and V go up to 256.
        g: [B, T, value heads], the log of the decay, at most 0. It and beta may be bf16, fp16 or fp32.
        beta: [B, T, value heads].
        scale: the default is K^-0.5.
        initial_state: fp32 [sequences, value heads, V, K]. The default is zeros.
        cu_seqlens: int32 or int64 [sequences + 1] on q's device, for sequences packed into a batch of 1. Sequence n has
            the tokens from cu_seqlens[n] up to cu_seqlens[n + 1], and may have none. Tokens in no sequence are
            padding, whose outputs and gradients are 0.
        l2norm: q and k are each first multiplied by (the sum of their squares + 1e-6)^-0.5.
        a_log, dt_bias: [value heads]. With `a_log`, the log of the decay is −exp(a_log) · softplus(g + dt_bias).
        max_beta: with it, beta becomes max_beta · sigmoid(beta). Qwen has 1, and Olmo Hybrid 2.

    Returns:
        out [B, T, value heads, V] in v's dtype, and the final states, fp32 [sequences, value heads, V, K].
        Gradients flow from both, to every floating-point argument.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor) and q.dim() == 4):
        checks.tensors(q=q, k=k, v=v)
        checks.shape("q", q, "batch", "tokens", "key heads", "key_dim")
    checks.option("l2norm", l2norm, _FLAGS)
    if scale is None:
        scale = max(q.shape[3], 1) ** -0.5
    else:
        checks.number("scale", scale)
        if not abs(scale) <= 1e30:
            raise ValueError(f"scale is {scale}; accepted: a finite number, up to 1e30 in size")
    if max_beta is not None:
        checks.number("max_beta", max_beta)
        if not 0 < max_beta <= 2:
            raise ValueError(f"max_beta is {max_beta}; accepted: a positive number up to 2, or None")
    if is_compiling() or internals.may_autocast():
        q, k, v = autocast.cast(q), autocast.cast(k), autocast.cast(v)
    options = float(scale), bool(l2norm), float(max_beta or 0)
    out, state = FORWARD(Chunk(q, k, v, g, beta, initial_state, a_log, dt_bias, cu_seqlens, *options))
    return out, state
