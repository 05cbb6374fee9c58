"""`add_rms` and a narrow projection of its result, in one launch. It is for a few tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.norm.add_rms_linear import reference
from fusewright.runtime import checks
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_ROWS = 4096


class AddRmsLinear(NamedTuple):
    residual: Tensor
    update: Tensor
    weight: Tensor
    projection: Tensor
    bias: Tensor | None
    eps: float
    multiplier: float
    dtype: torch.dtype
    offset: float


def outputs(call: AddRmsLinear) -> list[Output]:
    update = call.update
    checks.tensor("update", update, checks.FLOAT_DTYPES, "tokens", "width")
    tokens, width = update.shape
    checks.tensor("residual", call.residual, checks.FLOAT_DTYPES, tokens, width)
    checks.tensor("weight", call.weight, checks.FLOAT_DTYPES, width)
    checks.tensor("projection", call.projection, checks.FLOAT_DTYPES, "rows", width)
    checks.tensor("bias", call.bias, checks.FLOAT_DTYPES, rows := call.projection.shape[0])
    checks.integer("the width of update", width, 1)
    checks.integer("the number of rows in projection", rows, 1, MAX_ROWS)
    checks.option("dtype", call.dtype, checks.FLOAT_DTYPES)
    checks.same_device(**{name: getattr(call, name) for name in _operator.tensor_names})
    return [Output(update.shape, update.dtype)] * 2 + [Output((tokens, rows), call.dtype)]


_operator: Operator[AddRmsLinear] = Operator(
    "norm_add_rms_linear",
    AddRmsLinear,
    outputs,
    lambda call: reference.add_rms_linear(**call._asdict()),
    package=__package__,
    label="norm.add_rms_linear",
    results=3,
)


def add_rms_linear(
    residual: Tensor, update: Tensor, weight: Tensor, projection: Tensor, bias: Tensor | None, eps: float,
    multiplier: float, dtype: torch.dtype, *, offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The two results of `add_rms`, and the second times the transposed `projection` [rows, width], in `dtype`."""
    call = AddRmsLinear(residual, update, weight, projection, bias, eps, multiplier, dtype, offset)
    total, out, projected = _operator(call)
    return total, out, projected
