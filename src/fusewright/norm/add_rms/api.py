"""The residual sum and the RMSNorm that follows it. It rounds where transformers does."""

from typing import NamedTuple

from torch import Tensor

from fusewright.norm.add_rms import reference
from fusewright.runtime import checks
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output


class AddRms(NamedTuple):
    residual: Tensor | None
    update: Tensor
    extra: Tensor | None
    weight: Tensor | None
    update_weight: Tensor | None
    scale: Tensor | None
    eps: float
    multiplier: float
    offset: float


def outputs(call: AddRms) -> list[Output]:
    update = call.update
    checks.tensor("update", update, checks.FLOAT_DTYPES, "tokens", "width")
    checks.tensor("residual", call.residual, checks.FLOAT_DTYPES, *update.shape)
    checks.tensor("extra", call.extra, checks.FLOAT_DTYPES, *update.shape)
    checks.tensor("weight", call.weight, checks.FLOAT_DTYPES, update.shape[1])
    checks.tensor("update_weight", call.update_weight, checks.FLOAT_DTYPES, update.shape[1])
    checks.tensor("scale", call.scale, checks.FLOAT_DTYPES, 1)
    checks.integer("the width of update", update.shape[1], 1)
    checks.same_device(update=update, residual=call.residual, extra=call.extra, weight=call.weight)
    checks.same_device(update=update, update_weight=call.update_weight, scale=call.scale)
    return [Output(update.shape, update.dtype)] * 2


def _reference(call: AddRms) -> tuple[Tensor, Tensor]:
    return reference.add_rms(**call._asdict())


_add_rms = Operator("norm_add_rms", AddRms, outputs, _reference, package=__package__, label="norm.add_rms", results=2)


def add_rms(
    residual: Tensor | None, update: Tensor, extra: Tensor | None, weight: Tensor | None, eps: float,
    multiplier: float = 1.0, *, offset: float = 0.0, update_weight: Tensor | None = None, scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(residual + (update + extra) × multiplier) × scale, and its RMSNorm. All are [T, width].

    Args:
        weight: [width], or None for a norm without one.
        offset: is added to both weights.
        update_weight: [width], of an RMSNorm with the same `eps` that update + extra takes first.
        scale: [1].
    """
    total, out = _add_rms(AddRms(residual, update, extra, weight, update_weight, scale, eps, multiplier, offset))
    return total, out
