"""The operators for (sigmoid(logits + gate_bias) · values) outᵀ + out_bias."""

from collections.abc import Sequence

from torch import Tensor

from fusewright.pairformer import rows
from fusewright.pairformer.gate import reference
from fusewright.pairformer.gate.call import Forward, Gradients
from fusewright.pairformer.projection.api import LAYER
from fusewright.runtime import checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output


def outputs(call: Forward) -> list[Output]:
    checks.tensor("values", call.values, rows.DTYPES, "rows", "width")
    count, width = call.values.shape
    checks.tensor("logits", call.logits, (call.values.dtype,), count, width)
    checks.tensor("gate_bias", call.gate_bias, rows.DTYPES, width)
    checks.tensor("out", call.out, rows.DTYPES, "channels", width)
    rows.check_width("the number of channels", call.out.shape[0], rows.MAX_CHANNELS)
    checks.tensor("out_bias", call.out_bias, rows.DTYPES, call.out.shape[0])
    checks.same_device(
        pair=call.values, gate=call.logits, gate_bias=call.gate_bias, out=call.out, out_bias=call.out_bias
    )
    return [Output((count, call.out.shape[0]), call.values.dtype)]


def gradient_outputs(call: Gradients) -> list[Output]:
    return [Output(call.values.shape, call.values.dtype)] * 3


def _gradients(saved: Saved[Forward], d_results: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    call, d_result = saved.call, d_results[0]
    if d_result is None:
        return {}
    d_values, d_logits, gated = BACKWARD(Gradients(*call[:4], d_result, call.full))
    found = {"values": d_values, "logits": d_logits, **rows.linear_gradients(saved.needed, "out", gated, d_result)}
    if "gate_bias" in saved.needed:
        found["gate_bias"] = rows.column_sums(d_logits, saved.needed["gate_bias"])
    return found


FORWARD = Operator(
    "pair_gate",
    Forward,
    outputs,
    reference.forward,
    package=__package__,
    label=LAYER,
    backward=Backward(_gradients, saves=("values", "logits", "gate_bias", "out")),
)
BACKWARD = Operator(
    "pair_gate_backward", Gradients, gradient_outputs, reference.backward, package=__package__, label=LAYER, results=3
)
