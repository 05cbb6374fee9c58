"""The triangle attention and triangle multiplicative update of NVIDIA's cuEquivariance."""

import enum
from typing import Any

import torch

from fusewright import pairformer
from fusewright.runtime import autocast, checks
from fusewright.trimul import Weights, triangle_multiplication

__all__ = ["TriMulPrecision", "triangle_attention", "triangle_multiplicative_update"]


class TriMulPrecision(enum.IntEnum):
    """cuEquivariance's names and numbers, but for MXFP8."""

    NONE = -1
    DEFAULT = 0
    TF32 = 1
    TF32x3 = 2
    IEEE = 3
    BFLOAT16 = 5


_NAMES = {member.value: member.name.lower() for member in TriMulPrecision}


def _precision_name(precision: Any) -> str:
    """From None, a name in either case, a number, or a member of our enum or of cuEquivariance's."""
    name = "none" if precision is None else precision.name if isinstance(precision, enum.Enum) else precision
    name = name.lower() if isinstance(name, str) else _NAMES.get(name, name) if type(name) is int else name
    checks.option("precision", name, (*_NAMES.values(), "bf16"))
    return "bfloat16" if name == "bf16" else str(name)


def _allows_tf32() -> bool:
    """Reading `allow_tf32` raises once a program has set `fp32_precision`, but that follows both."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _needs_fp32(name: str, x: torch.Tensor) -> bool:
    """TF32 has the mantissa of fp16, so our 16-bit GEMMs stand for it."""
    if name != "none" or autocast.dtype_for(x.dtype, x.device).itemsize == 2:
        return name in ("tf32x3", "ieee")
    if torch.compiler.is_compiling():  # which compiles again when the setting changes
        from fusewright.trimul.tracing import constant

        return not constant(_allows_tf32)
    return not _allows_tf32()


def _halves(name: str, tensor: torch.Tensor | None) -> Any:
    if tensor is None:
        return None, None
    if tensor.dim() == 0 or tensor.shape[0] % 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; accepted: twice the hidden width as its first size")
    return tensor.tensor_split(2)


def _five_dims(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() >= 5 else tensor[(None,) * (5 - tensor.dim())]


def triangle_multiplicative_update(
    x: torch.Tensor,
    direction: str = "outgoing",
    mask: torch.Tensor | None = None,
    norm_in_weight: torch.Tensor | None = None,
    norm_in_bias: torch.Tensor | None = None,
    p_in_weight: torch.Tensor | None = None,
    p_in_bias: torch.Tensor | None = None,
    g_in_weight: torch.Tensor | None = None,
    g_in_bias: torch.Tensor | None = None,
    norm_out_weight: torch.Tensor | None = None,
    norm_out_bias: torch.Tensor | None = None,
    p_out_weight: torch.Tensor | None = None,
    p_out_bias: torch.Tensor | None = None,
    g_out_weight: torch.Tensor | None = None,
    g_out_bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    precision: Any = None,
) -> torch.Tensor:
    """AlphaFold's update of x [..., N, N, C], with a mask [..., N, N] and a hidden width H.

    `p_in_weight` and `g_in_weight` are [2 H, C], with a's rows ahead of b's. `p_out_weight` is [C, H], and
    `g_out_weight` [C, C]. Those four must be given; an absent bias is 0 and an absent norm weight 1.

    `precision` is "default" or "tf32" for 16-bit GEMMs, "ieee" or "tf32x3" for fp32 ones, or "bfloat16" to round x
    first. With None, an fp32 x outside autocast gets fp32 GEMMs unless `torch.backends.cuda.matmul.allow_tf32`.
    """
    checks.tensors(x=x, p_in_weight=p_in_weight, g_in_weight=g_in_weight)
    checks.tensors(p_out_weight=p_out_weight, g_out_weight=g_out_weight)
    checks.optional_tensors(p_in_bias=p_in_bias, g_in_bias=g_in_bias)
    assert p_out_weight is not None and g_out_weight is not None
    name = _precision_name(precision)
    (a, b), (a_gate, b_gate) = _halves("p_in_weight", p_in_weight), _halves("g_in_weight", g_in_weight)
    (a_bias, b_bias), (a_gate_bias, b_gate_bias) = _halves("p_in_bias", p_in_bias), _halves("g_in_bias", g_in_bias)
    weights = Weights(
        a, a_gate, b, b_gate, g_out_weight, p_out_weight, a_bias, a_gate_bias, b_bias, b_gate_bias, g_out_bias,
        p_out_bias, norm_in_weight, norm_in_bias, norm_out_weight, norm_out_bias,
    )  # fmt: skip
    x = x.bfloat16() if name == "bfloat16" else x
    ours = "full" if _needs_fp32(name, x) else "half"
    return triangle_multiplication(x, weights, mask, direction=direction, eps=eps, precision=ours)


def triangle_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: torch.Tensor | None = None,
) -> torch.Tensor:
    """q [B, N, H, Q, D], k and v [B, N, H, K, D], bias [B, 1, H, Q, K] and mask [B, N, 1, 1, K] give [B, N, H, Q, D].

    Leading dimensions of 1 may be left out, and the result still has five. `kv_lengths` [B, N, 1, 1, 1] stands for a
    mask of each row's first keys. Outside autocast, fp32 gets fp32 products unless
    `torch.backends.cuda.matmul.allow_tf32`. `return_aux` is not supported.
    """
    checks.tensors(q=q, k=k, v=v, bias=bias)
    checks.optional_tensors(mask=mask, kv_lengths=kv_lengths)
    checks.option("return_aux", return_aux, (False,))
    q, k, v, bias = _five_dims(q), _five_dims(k), _five_dims(v), _five_dims(bias)
    if kv_lengths is not None:
        if mask is not None:
            raise ValueError("mask and kv_lengths are both given; accepted: at most one of them")
        checks.tensor("kv_lengths", kv_lengths := _five_dims(kv_lengths), checks.INDEX_DTYPES, *q.shape[:2], 1, 1, 1)
        mask = torch.arange(k.shape[3], device=kv_lengths.device) < kv_lengths
    mask, precision = None if mask is None else _five_dims(mask), "full" if _needs_fp32("none", q) else "half"
    return pairformer.triangle_attention(q, k, v, bias, mask, scale=scale, precision=precision)
