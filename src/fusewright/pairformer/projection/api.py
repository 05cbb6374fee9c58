"""The public pair bias, and the operators that project a normalised pair."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fusewright.pairformer import rows
from fusewright.pairformer.projection import reference
from fusewright.pairformer.projection.call import WIDE, Forward, Gradients, wide_of
from fusewright.runtime import autocast, checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output
from fusewright.trimul.update.api import PRECISIONS, checked_eps

OPERATOR, LAYER = "pairformer.pair_bias", "pairformer.triangle_attention_layer"


def outputs(call: Forward) -> list[Output]:
    rows.check_norm(call.x, call.norm_weight, call.norm_bias)
    count, channels = call.x.shape
    checks.tensor("the bias's weight", call.narrow, rows.DTYPES, "heads", channels)
    checks.integer("the number of heads", call.narrow.shape[0], 1, rows.MAX_HEADS)
    shape: tuple[int, ...] = (0,)
    if wide := wide_of(call):
        checks.shape("q", wide[0], "width", channels)
        rows.check_width("the width of q", wide[0].shape[0])
        for name, weight in zip(WIDE, wide, strict=True):
            checks.tensor(name, weight, rows.DTYPES, *wide[0].shape)
        shape = count, wide[0].shape[0]
    named = dict(zip(WIDE, wide, strict=False))
    checks.same_device(pair=call.x, norm_weight=call.norm_weight, norm_bias=call.norm_bias, bias=call.narrow, **named)
    return [Output((call.narrow.shape[0], count), call.dtype), *[Output(shape, call.dtype)] * len(WIDE)]


def gradient_outputs(call: Gradients) -> list[Output]:
    rows.check_norm(call.x, call.norm_weight, call.norm_bias)
    sums = Output((2, call.x.shape[1]), torch.promote_types(call.dtype, torch.float32))
    return [Output(call.x.shape, call.x.dtype), Output(call.x.shape, call.dtype), sums]


def through_norm(call: Gradients, needed: Mapping[str, torch.dtype], names: Sequence[str]) -> dict[str, Tensor | None]:
    """The gradients of x, the norm and the projections. `names` are those of the wide ones."""
    d_x, normed, sums = BACKWARD(call)
    found: dict[str, Tensor | None] = {"x": d_x}
    for place, name in enumerate(("norm_weight", "norm_bias")):
        if name in needed:
            found[name] = sums[place].to(needed[name], copy=True)
    for name, d_result in zip(("narrow", *names), (call.d_narrow, *call.d_wide), strict=True):
        if d_result is not None:
            found |= rows.linear_gradients(needed, name, normed, d_result)
    return found


def _gradients(saved: Saved[Forward], d_results: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    call, d_narrow = saved.call, d_results[0]
    d_wide = {name: d for name, d in zip(WIDE, d_results[1:], strict=True) if d is not None and call.q is not None}
    narrow, d_narrow = (None, None) if d_narrow is None else (call.narrow, d_narrow.T)
    wide = [getattr(call, name) for name in d_wide]
    gradients = Gradients(*call[:3], narrow, d_narrow, wide, [*d_wide.values()], call.eps, call.dtype, call.full)
    return through_norm(gradients, saved.needed, [*d_wide])


FORWARD = Operator(
    "pair_projection",
    Forward,
    outputs,
    reference.forward,
    package=__package__,
    label=lambda call: OPERATOR if call.q is None else LAYER,
    results=1 + len(WIDE),
    backward=Backward(_gradients, saves=("x", "norm_weight", "norm_bias", "narrow", *WIDE)),
)
BACKWARD = Operator(
    "pair_projection_backward",
    Gradients,
    gradient_outputs,
    reference.backward,
    package=__package__,
    label=lambda call: OPERATOR if not call.wide else "pairformer.pair_transition" if call.narrow is None else LAYER,
    results=3,
)


def options(pair: Tensor, eps: float, precision: str) -> tuple[float, torch.dtype, bool]:
    """A call's `eps`, `dtype` and `full`."""
    checks.option("precision", precision, PRECISIONS)
    dtype = autocast.dtype_for(pair.dtype, pair.device)
    return checked_eps("eps", eps), dtype, precision == "full" and dtype == torch.float32


def pair_bias(
    pair: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    precision: str = "half",
) -> Tensor:
    """LayerNorm(pair) · weightᵀ, with the heads before the pair's two sides: the bias of an attention.

    Args:
        pair: [..., Q, K, C] in fp32, bf16 or fp16. C is a multiple of 8, up to 256. The reference also takes fp64.
        weight: [H, C] in any floating dtype, with up to 32 heads.
        norm_weight: [C], as is `norm_bias`.
        precision: for an fp32 pair outside autocast. With "half", products round their operands to TF32.

    Returns:
        [..., H, Q, K] in the pair's dtype or autocast's, as a view of a new [H, ..., Q, K].
    """
    checks.tensors(pair=pair, weight=weight)
    if pair.dim() < 3:
        raise ValueError(f"pair has shape {list(pair.shape)}; accepted: [..., Q, K, C]")
    x = pair.flatten(0, -2)
    call = Forward(x, norm_weight, norm_bias, weight, None, None, None, None, *options(pair, eps, precision))
    return FORWARD(call, 1)[0].unflatten(1, pair.shape[:-1]).movedim(0, -3)
