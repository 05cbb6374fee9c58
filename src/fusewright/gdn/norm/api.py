"""The gated RMSNorm after the gated delta rule, and its backward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusewright.gdn.norm import reference
from fusewright.runtime import checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_WIDTH = 8192


class GatedNorm(NamedTuple):
    x: Tensor
    z: Tensor
    weight: Tensor | None
    eps: float
    gate: str


class GatedNormBackward(NamedTuple):
    x: Tensor
    z: Tensor
    weight: Tensor | None
    d_out: Tensor
    eps: float
    gate: str


def check_options(eps: float, gate: str) -> None:
    checks.option("gate", gate, reference.GATES)
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}; accepted: a finite number, 0 or more")


def outputs(call: GatedNorm | GatedNormBackward) -> list[Output]:
    x = call.x
    checks.dtype("x", x, checks.FLOAT_DTYPES)
    if x.dim() == 0:
        raise ValueError("x has shape []; accepted: [..., width]")
    checks.integer("the width of x", x.shape[-1], 1, MAX_WIDTH)
    checks.tensor("z", call.z, checks.FLOAT_DTYPES, *x.shape)
    checks.tensor("weight", call.weight, checks.FLOAT_DTYPES, x.shape[-1])
    checks.same_device(x=x, z=call.z, weight=call.weight)
    check_options(call.eps, call.gate)
    if isinstance(call, GatedNorm):
        return [Output(x.shape, x.dtype)]
    checks.tensor("d_out", call.d_out, checks.FLOAT_DTYPES, *x.shape)
    checks.same_device(x=x, d_out=call.d_out)
    return [Output((0,), x.dtype) if t is None else Output(t.shape, t.dtype) for t in (x, call.z, call.weight)]


def _gradients(saved: Saved[GatedNorm], gradients: Sequence[Any]) -> dict[str, Tensor | None]:
    found = _backward(GatedNormBackward(d_out=gradients[0], **saved.call._asdict()))
    return dict(zip(("x", "z", "weight"), found, strict=True))


_backward: Operator[GatedNormBackward] = Operator(
    "gdn_gated_norm_backward",
    GatedNormBackward,
    outputs,
    lambda call: reference.gradients(*call),
    package=__package__,
    label="gdn.gated_norm",
    results=3,
)
_forward: Operator[GatedNorm] = Operator(
    "gdn_gated_norm",
    GatedNorm,
    outputs,
    lambda call: [reference.gated_norm(*call)],
    package=__package__,
    label="gdn.gated_norm",
    backward=Backward(_gradients, saves=("x", "z", "weight")),
)


def gated_norm(x: Tensor, z: Tensor, weight: Tensor | None, *, eps: float = 1e-6, gate: str = "silu") -> Tensor:
    """weight × x / sqrt(mean(x²) + eps) × gate(z), over the last dimension. It computes in fp32 and rounds once.

    Args:
        x, z: [..., V], in bf16, fp16 or fp32. V is at most 8,192.
        weight: [V]; or None for no norm at all, which leaves x × gate(z).
        gate: "silu" or "sigmoid".

    Returns:
        [..., V], in x's dtype. Gradients flow to x, z and the weight.
    """
    checks.number("eps", eps)
    checks.instance("gate", gate, str, '"silu" or "sigmoid"')
    return _forward(GatedNorm(x, z, weight, float(eps), gate))[0]
