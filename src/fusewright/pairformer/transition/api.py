"""The public transition, its checks, and its forward and backward operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.pairformer import rows
from fusewright.pairformer.projection import api as projection
from fusewright.pairformer.projection.call import Gradients as NormGradients
from fusewright.pairformer.transition import reference
from fusewright.pairformer.transition.call import Forward, Gradients, TransitionWeights
from fusewright.runtime import checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

OPERATOR = "pairformer.pair_transition"


def check_weights(weights: TransitionWeights, channels: int) -> None:
    rows.check_width("the number of channels", channels, rows.MAX_CHANNELS)
    checks.tensor("up", weights.up, rows.DTYPES, "hidden", channels)
    rows.check_width("the hidden width", hidden := weights.up.shape[0])
    shapes = (channels, hidden), (hidden, channels), (hidden,), (channels,), (hidden,), (channels,), (channels,)
    for name, tensor, shape in zip(weights._fields[1:], weights[1:], shapes, strict=True):
        checks.tensor(name, tensor, rows.DTYPES, *shape)
    if weights.gate is None:
        checks.unsupported("a bias without its gate", gate_bias=weights.gate_bias)


def outputs(call: Forward) -> list[Output]:
    weights = TransitionWeights(*call[2:10])
    rows.check_norm(call.x, call.norm_weight, call.norm_bias)
    check_weights(weights, call.x.shape[1])
    if call.mask is not None:
        checks.shape("mask", call.mask, call.x.shape[0])
    checks.same_device(pair=call.x, mask=call.mask, **weights._asdict())
    return [Output(call.x.shape, call.out_dtype)]


def gradient_outputs(call: Gradients) -> list[Output]:
    hidden = Output((call.x.shape[0], call.up.shape[0]), call.dtype)
    return [hidden, hidden, Output((0,), call.dtype) if call.gate is None else hidden]


def _gradients(saved: Saved[Forward], d_results: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    call, d_out = saved.call, d_results[0]
    if d_out is None:
        return {}
    d_update = (d_out if call.mask is None else d_out * call.mask[:, None]).to(call.dtype)
    shared = {name: getattr(call, name) for name in ("x", "norm_weight", "norm_bias", "eps", "dtype", "full")}
    layers = {name: getattr(call, name) for name in ("up", "out", "gate", "up_bias", "gate_bias")}
    hidden, *d_wide = BACKWARD(Gradients(d_update=d_update, **layers, **shared))
    found = rows.linear_gradients(saved.needed, "out", hidden, d_update)
    del hidden
    wide = {"up": call.up} if call.gate is None else {"up": call.up, "gate": call.gate}
    gradients = NormGradients(narrow=None, d_narrow=None, wide=[*wide.values()], d_wide=d_wide[: len(wide)], **shared)
    found |= projection.through_norm(gradients, saved.needed, [*wide])
    if call.residual and (d_x := found["x"]) is not None:
        found["x"] = (d_x + d_out).to(call.x.dtype)
    return found


FORWARD = Operator(
    "pair_transition",
    Forward,
    outputs,
    reference.forward,
    package=__package__,
    label=OPERATOR,
    backward=Backward(_gradients, saves=("x", "mask", *TransitionWeights._fields)),
)
BACKWARD = Operator(
    "pair_transition_backward",
    Gradients,
    gradient_outputs,
    reference.backward,
    package=__package__,
    label=OPERATOR,
    results=3,
)


def pair_transition(
    pair: Tensor,
    weights: TransitionWeights,
    mask: Tensor | None = None,
    *,
    residual: bool = False,
    eps: float = 1e-5,
    precision: str = "half",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """With x = LayerNorm(pair), (silu(x gateᵀ) · x upᵀ) outᵀ, or relu(x upᵀ) outᵀ if there is no gate.

    The hidden activation is not stored: the backward computes it again.

    Args:
        pair: [..., C] in fp32, bf16 or fp16. C is a multiple of 8, up to 256. The reference also takes fp64.
        weights: each in any floating dtype. The hidden width is a multiple of 8.
        mask: [...], where dimensions may be 1, in any real dtype. It multiplies the update, and has no gradient.
        residual: adds `pair` to the masked update.
        precision: for an fp32 pair outside autocast. With "half", products round their operands to TF32.
        out_dtype: the default is the pair's, or autocast's; with a residual, one that holds both.

    Returns:
        A new contiguous [..., C].
    """
    checks.tensors(pair=pair)
    checks.instance("weights", weights, TransitionWeights, "a pairformer.TransitionWeights")
    checks.option("residual", residual, (False, True))
    if pair.dim() < 2:
        raise ValueError(f"pair has shape {list(pair.shape)}; accepted: [..., C], with two or more dimensions")
    if mask is not None:
        checks.tensors(mask=mask)
        checks.no_gradients(OPERATOR, mask=mask)
        rows.check_mask(mask, pair)
        mask = mask.expand(pair.shape[:-1]).flatten()
    eps, dtype, full = projection.options(pair, eps, precision)
    if out_dtype is None:
        out_dtype = torch.promote_types(pair.dtype, dtype) if residual else dtype
    else:
        checks.option("out_dtype", out_dtype, rows.DTYPES)
    call = Forward(pair.flatten(0, -2), mask, *weights, eps, dtype, full, bool(residual), out_dtype)
    return FORWARD(call)[0].view(pair.shape)
