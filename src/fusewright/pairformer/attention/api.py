"""The public triangle attention, its checks, and its forward and backward operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.pairformer.attention import reference
from fusewright.pairformer.attention.call import Call, Forward, Gradients, as_given
from fusewright.runtime import autocast, checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

OPERATOR = "pairformer.triangle_attention"
PRECISIONS = "half", "full"
DIM_STEP, MAX_DIM = 8, 128
_DTYPES = (*checks.FLOAT_DTYPES, torch.float64)


def _check(call: Call) -> None:
    q, k, mask = call.q, call.k, call.mask
    checks.tensor("q", q, _DTYPES, "batch", "rows", "heads", "queries", "head_dim")
    batch, rows, heads, queries, dim = q.shape
    checks.tensor("k", k, (q.dtype,), batch, rows, heads, "keys", dim)
    checks.tensor("v", call.v, (q.dtype,), *k.shape)
    keys = k.shape[3]
    checks.tensor("bias", call.bias, _DTYPES, batch, 1, heads, queries, keys)
    if dim % DIM_STEP or not 0 < dim <= MAX_DIM:
        raise ValueError(f"q has head dim {dim}; accepted: a multiple of {DIM_STEP} up to {MAX_DIM}")
    if queries:
        checks.integer("the number of keys", keys, 1)
    if mask is not None:
        if mask.is_complex():
            raise TypeError(f"mask has dtype {mask.dtype}; accepted: bool, an integer or a real dtype")
        if mask.shape[2:] != (1, 1, keys) or mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, rows):
            raise ValueError(f"mask has shape {list(mask.shape)}; accepted: [{batch} or 1, {rows} or 1, 1, 1, {keys}]")
    checks.same_device(q=q, k=k, v=call.v, bias=call.bias, mask=mask)


def _like(tensor: Tensor, by_columns: bool) -> Output:
    batch, rows, heads, tokens, dim = tensor.shape
    return Output((batch, tokens, rows, heads, dim) if by_columns else (batch, rows, tokens, heads, dim), tensor.dtype)


def outputs(call: Forward) -> list[Output]:
    """The result as it is stored, and the log of each softmax's denominator."""
    _check(call)
    return [_like(call.q, call.by_columns), Output(call.q.shape[:4], torch.promote_types(call.q.dtype, torch.float32))]


def gradient_outputs(call: Gradients) -> list[Output]:
    """Those of q, k and v as they are stored, and the bias's."""
    _check(call)
    return [*[_like(t, call.by_columns) for t in (call.q, call.k, call.v)], Output(call.bias.shape, call.bias.dtype)]


def _gradients(saved: Saved[Forward], d_results: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    call, (out, lse), d_out = saved.call, saved.results, d_results[0]
    if d_out is None:
        return {}
    *stored, d_bias = BACKWARD(Gradients(*call[:5], out, lse, d_out, *call[5:]))
    return {"bias": d_bias, **{name: as_given(t, call.by_columns) for name, t in zip("qkv", stored, strict=True)}}


FORWARD = Operator(
    "triangle_attention",
    Forward,
    outputs,
    reference.forward,
    package=__package__,
    label=OPERATOR,
    results=2,
    backward=Backward(_gradients, saves=("q", "k", "v", "bias", "mask"), saves_results=(0, 1), constant_results=[1]),
)
BACKWARD = Operator(
    "triangle_attention_backward",
    Gradients,
    gradient_outputs,
    reference.backward,
    package=__package__,
    label=OPERATOR,
    results=4,
)


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    precision: str = "half",
) -> Tensor:
    """softmax(scale · q kᵀ + bias) v over each row's valid keys, with one bias for all rows.

    Args:
        q: [B, R, H, Q, D] in bf16, fp16 or fp32, with any strides. D is a multiple of 8, up to 128. In triangle
            attention R = Q = K = N. With a pair bias, R counts the samples. The reference also takes fp64.
        k: [B, R, H, K, D].
        v: [B, R, H, K, D].
        bias: [B, 1, H, Q, K] in any floating dtype. Autocast does not round it.
        mask: [B or 1, R or 1, 1, 1, K] in any real dtype, not zero where a key is valid. A row with no valid key gives
            the mean of v, and passes a gradient to v alone.
        scale: the default is D^-0.5.
        precision: for fp32 tensors outside autocast. With "half", products round their operands to TF32, which has
            fp16's mantissa. "full" keeps everything in fp32, and is several times slower.

    Returns:
        [B, R, H, Q, D], as a view of a new [B, R, Q, H, D]. If q's rows lie closer together than its queries, as an
        ending node's do, it is a view of [B, Q, R, H, D]. The gradients of q, k and v are stored in the same order.
    """
    checks.tensors(q=q, k=k, v=v, bias=bias)
    checks.optional_tensors(mask=mask)
    if q.dim() != 5:
        checks.shape("q", q, "batch", "rows", "heads", "queries", "head_dim")
    checks.option("precision", precision, PRECISIONS)
    if scale is None:
        scale = max(q.shape[4], 1) ** -0.5
    else:
        checks.number("scale", scale)
        if not abs(scale) <= 1e30:
            raise ValueError(f"scale is {scale}; accepted: a finite number, up to 1e30 in size")
    if mask is not None and mask.requires_grad:
        mask = mask.detach()
    by_columns = bool(q.shape[1] > 1 and 0 < q.stride(1) < q.stride(3))
    q, k, v = autocast.cast(q), autocast.cast(k), autocast.cast(v)
    call = Forward(q, k, v, bias, mask, float(scale), precision == "full", by_columns)
    return as_given(FORWARD(call, 1)[0], by_columns)
