"""The public triangle multiplication, its checks, and its forward and backward operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.runtime import autocast, checks, internals
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output
from fusewright.trimul.update import reference
from fusewright.trimul.update.call import Call, Forward, Gradients, Shape, compact, weights_of
from fusewright.trimul.weights import DTYPES, MATRICES, Weights, check_weights, named

OPERATOR = "trimul.triangle_multiplication"
DIRECTIONS, GATINGS, PRECISIONS = ("outgoing", "incoming"), ("output", "hidden"), ("half", "full")
MIN_EPS = 1e-30  # the zeros that pad a tile must stay zeros when they are standardised
_RESIDUE_MASKS = "Give a residue mask m as m[..., :, None] * m[..., None, :]"


def checked_eps(name: str, value: float) -> float:
    if type(value) is float and MIN_EPS <= value < math.inf:
        return value
    checks.number(name, value)
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} is {value}; accepted: a finite number, 0 or more")
    return max(float(value), MIN_EPS)


def check_choices(direction: str, gating: str, precision: str, residual: bool, recompute: bool) -> None:
    if direction in DIRECTIONS and gating in GATINGS and precision in PRECISIONS:
        if type(residual) is type(recompute) is bool:
            return
    checks.option("direction", direction, DIRECTIONS)
    checks.option("gating", gating, GATINGS)
    checks.option("precision", precision, PRECISIONS)
    checks.option("residual", residual, (False, True))
    checks.option("recompute", recompute, (False, True))


def is_residue_mask(mask: Tensor, pair: Tensor) -> bool:
    """Whether a mask for a pair [..., N, N, C] reads as one value for each residue, and yet broadcasts to [..., N, N].

    That is [1, N], or [..., 1, N] without one of the pair's leading dimensions. Broadcasting would mask only columns.
    """
    return 2 <= mask.dim() <= max(pair.dim() - 2, 2) and mask.shape[-2] == 1 and mask.shape[-1] > 1


def with_one_batch(pair: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A pair [..., rows, N, C] as [batch, rows, N, C], and the whole pair's mask as [batch, N, N]."""
    *outer, rows, length, dim = pair.shape
    whole, batch = [*outer, length, length], math.prod(outer)
    if mask is not None:
        checks.tensors(mask=mask)
        checks.no_gradients(OPERATOR, mask=mask)
        sizes = zip(mask.shape[::-1], whole[::-1], strict=False)
        if not 2 <= mask.dim() <= len(whole) or any(size != 1 and size != wanted for size, wanted in sizes):
            accepted = f"{whole}, or two or more dimensions that broadcast to it"
            raise ValueError(f"mask has shape {list(mask.shape)}; accepted: {accepted}. {_RESIDUE_MASKS}")
        if is_residue_mask(mask, pair):
            raise ValueError(
                f"mask has shape {list(mask.shape)}, one value for each residue; accepted: {whole}. "
                f"{_RESIDUE_MASKS}, or expand it to mask only columns"
            )
        mask = mask.expand(whole).reshape(batch, length, length)
    return pair if len(outer) == 1 else pair.reshape(batch, rows, length, dim), mask


def dtypes(pair: Tensor, precision: str, residual: bool) -> tuple[torch.dtype, torch.dtype]:
    """Of the GEMMs' operands, and of the result."""
    dtype = pair.dtype
    if torch.compiler.is_compiling() or internals.may_autocast():
        dtype = autocast.dtype_for(dtype, pair.device)
    inner = torch.float32 if precision == "full" else dtype if dtype == torch.bfloat16 else torch.float16
    return inner, torch.promote_types(pair.dtype, dtype) if residual else dtype


def check_call(call: Call) -> None:
    weights = weights_of(call)
    checks.dtype("pair", call.pair, DTYPES)
    check_weights(weights, call.pair.shape[3], call.gating)
    if call.mask is not None and call.mask.is_complex():
        raise TypeError(f"mask has dtype {call.mask.dtype}; accepted: bool, an integer or a real dtype")
    checks.same_device(pair=call.pair, mask=call.mask, **named(weights))


def outputs(call: Forward) -> list[Output]:
    check_call(call)
    return [Output(call.pair.shape, call.dtype), Output(Shape.of(call).planes if call.keep_t else (0,), call.inner)]


def gradient_outputs(call: Gradients) -> list[Output]:
    """For the pair and each field of `Weights`. That of an absent weight is empty."""
    check_call(call)
    absent = Output((0,), torch.float32)
    return [absent if t is None else Output(t.shape, t.dtype) for t in (call.pair, *weights_of(call))]


_DIFFERENTIABLE = ("pair", *Weights._fields)
_backward, _overwriting_backward = (
    Operator(
        f"triangle_multiplication_{name}",
        Gradients,
        gradient_outputs,
        reference.backward,
        package=__package__,
        label=OPERATOR,
        results=len(_DIFFERENTIABLE),
        mutates=mutates,
    )
    for name, mutates in (("backward", []), ("overwriting_backward", ["t"]))
)


def _gradients(saved: Saved[Forward], d_results: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    forward, t, d_out = saved.call, saved.results[0], d_results[0]
    if d_out is None:
        return {}
    # While a compiler traces the backward, t is no plain tensor, and nobody knows whether the graph will be kept.
    is_last_use = type(t) is Tensor and not (internals.may_keep_graph() or torch.is_grad_enabled())
    parameters, present = compact(weights_of(forward))
    call = Gradients(
        pair=forward.pair,
        mask=forward.mask,
        d_out=d_out,
        t=t if forward.keep_t else None,
        parameters=parameters,
        present=present,
        direction=forward.direction,
        gating=forward.gating,
        residual=forward.residual,
        eps=forward.eps,
        out_eps=forward.out_eps,
        inner=torch.bfloat16 if forward.inner == torch.float16 else forward.inner,  # nothing bounds a gradient
        dtype=forward.dtype,
        overwrite_t=forward.keep_t and is_last_use,
    )
    return dict(zip(_DIFFERENTIABLE, (_overwriting_backward if call.overwrite_t else _backward)(call), strict=True))


_forward = Operator(
    "triangle_multiplication",
    Forward,
    outputs,
    reference.forward,
    package=__package__,
    label=OPERATOR,
    results=2,
    backward=Backward(_gradients, saves=("mask", *_DIFFERENTIABLE), saves_results=[1], constant_results=[1]),
)


def triangle_multiplication(
    pair: Tensor,
    weights: Weights,
    mask: Tensor | None = None,
    *,
    direction: str = "outgoing",
    gating: str = "output",
    residual: bool = False,
    eps: float = 1e-5,
    out_eps: float | None = None,
    precision: str = "half",
    recompute: bool = False,
) -> Tensor:
    """With x = LayerNorm(pair), a = mask · (x Wa) · sigmoid(x Wag) and b likewise, mixes a and b over triangles.

    Args:
        pair: [..., N, N, C] in fp32, bf16 or fp16, with any strides. The reference backend also takes fp64.
        weights: each in any floating dtype. C and H are multiples of 32, up to 768 and 384.
        mask: broadcasts to [..., N, N], in any real dtype. It multiplies a and b, and has no gradient.
            A residue mask [1, N] is refused.
        direction: "outgoing" is t[i, j] = Σ a[i, k] b[j, k], and "incoming" is Σ a[k, i] b[k, j].
        gating: "output" is AlphaFold's (LayerNorm(t) Wo) · sigmoid(x Wg), and "hidden" is GPU MODE's
            (LayerNorm(t) · sigmoid(x Wg)) Wo.
        residual: adds `pair` to the result.
        eps: of the first norm, and of the second unless `out_eps` is given.
        precision: with "half", GEMMs have 16-bit operands and fp32 sums, whatever the pair's dtype. "full" keeps
            everything in fp32, and is several times slower.
        recompute: the backward computes t again, so the forward saves nothing but its inputs.

    Returns:
        A new contiguous [..., N, N, C]. Its dtype is the pair's, or autocast's; with a residual, one that holds both.
    """
    if not isinstance(pair, Tensor):
        checks.tensors(pair=pair)
    shape = pair.shape
    if len(shape) < 3 or shape[-3] != shape[-2]:
        raise ValueError(f"pair has shape {list(shape)}; accepted: [..., N, N, C]")
    checks.instance("weights", weights, Weights, "a trimul.Weights")
    mask_fits = isinstance(mask, Tensor) and (*mask.shape, shape[-1]) == shape and not mask.requires_grad
    if len(shape) != 4 or not (mask is None or mask_fits):
        pair, mask = with_one_batch(pair, mask)
    check_choices(direction, gating, precision, residual, recompute)

    inner, dtype = dtypes(pair, precision, residual)
    if residual and pair.dtype != dtype:
        pair = pair.to(dtype)
    # The backward has no use for a t in fp16. If nothing wants a gradient, t is scratch either way.
    keep_t = torch.is_grad_enabled() and not recompute and inner != torch.float16
    residual, out_eps = bool(residual), eps if out_eps is None else out_eps
    eps, out_eps = checked_eps("eps", eps), checked_eps("out_eps", out_eps)
    # Keywords would double the time of making a tuple this long.
    call = Forward(pair, mask, *weights, direction, gating, residual, eps, out_eps, inner, dtype, keep_t)
    try:
        out = _forward(call, 1)[0]
    except TypeError:  # the operator knows a weight only by its field
        given = enumerate(named(weights).items())
        checks.tensors(**{name: t for place, (name, t) in given if t is not None or place < MATRICES})
        raise
    return out if len(shape) == 4 else out.view(shape)
