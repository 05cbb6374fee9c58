"""The causal depthwise convolution ahead of the gated delta rule, and its backward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.gdn.conv import reference
from fusewright.runtime import checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_TAPS = 8
_DIFFERENTIABLE = "x", "weight", "bias", "initial_state"


class Conv(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    activation: str  # "silu" or "none"


class ConvBackward(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    d_out: Tensor
    d_final: Tensor | None
    activation: str


def outputs(call: Conv | ConvBackward) -> list[Output]:
    x = call.x
    checks.tensor(
        "x", x, checks.FLOAT_DTYPES, "batch", "tokens", *(("heads", "dim") if x.dim() == 4 else ("channels",))
    )
    sequences, channels = x.shape[0], math.prod(x.shape[2:])
    checks.tensor("weight", call.weight, checks.FLOAT_DTYPES, channels, "taps")
    checks.integer("the number of taps", call.weight.shape[1], 2, MAX_TAPS)
    checks.tensor("bias", call.bias, checks.FLOAT_DTYPES, channels)
    if call.cu_seqlens is not None:
        checks.tensor("cu_seqlens", call.cu_seqlens, checks.INDEX_DTYPES, "sequences + 1")
        checks.integer("the length of cu_seqlens", call.cu_seqlens.shape[0], 1)
        if x.shape[0] != 1:
            raise ValueError(f"x has a batch of {x.shape[0]}; accepted with cu_seqlens: 1")
        sequences = call.cu_seqlens.shape[0] - 1
    state = sequences, channels, call.weight.shape[1] - 1
    checks.tensor("initial_state", call.initial_state, checks.FLOAT_DTYPES, *state)
    checks.option("activation", call.activation, ("silu", "none"))
    checks.same_device(**{name: each for name, each in call._asdict().items() if isinstance(each, Tensor)})
    if isinstance(call, Conv):
        return [Output(x.shape, x.dtype), Output(state, x.dtype)]
    checks.tensor("d_out", call.d_out, checks.FLOAT_DTYPES, *x.shape)
    checks.tensor("d_final", call.d_final, checks.FLOAT_DTYPES, *state)
    given = [getattr(call, name) for name in _DIFFERENTIABLE]
    return [Output((0,), x.dtype) if each is None else Output(each.shape, each.dtype) for each in given]


def _check_indices(call: Conv) -> None:
    if call.cu_seqlens is not None:
        checks.within("cu_seqlens", call.cu_seqlens, 0, call.x.shape[1])
        if (call.cu_seqlens.diff() < 0).any():
            raise ValueError("cu_seqlens decreases; accepted: boundaries in ascending order")


def _gradients(saved: Saved[Conv], gradients: Sequence[Any]) -> dict[str, Tensor | None]:
    d_out = torch.zeros_like(saved.call.x) if gradients[0] is None else gradients[0]
    found = _backward(ConvBackward(d_out=d_out, d_final=gradients[1], **saved.call._asdict()))
    return dict(zip(_DIFFERENTIABLE, found, strict=True))


_backward: Operator[ConvBackward] = Operator(
    "gdn_conv_backward", ConvBackward, outputs, reference.gradients, package=__package__, label="gdn.conv", results=4
)
_forward: Operator[Conv] = Operator(
    "gdn_conv",
    Conv,
    outputs,
    reference.conv,
    package=__package__,
    label="gdn.conv",
    results=2,
    backward=Backward(_gradients, saves=(*_DIFFERENTIABLE, "cu_seqlens")),
    check_indices=_check_indices,
)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A causal convolution of each channel over the tokens. It computes in fp32 and rounds once.

    Args:
        x: [B, T, C], or [B, T, heads, dim] with C = heads × dim; bf16, fp16 or fp32.
        weight: [C, W], with 2 to 8 taps. The last one multiplies the current token.
        bias: [C].
        activation: "silu" or None.
        initial_state: [sequences, C, W − 1], the inputs before each sequence, oldest first. The default is zeros.
        cu_seqlens: [sequences + 1], as in `chunk`, for sequences packed into a batch of 1. No tap reaches across a
            boundary. Tokens in no sequence are padding, whose outputs and gradients are 0.

    Returns:
        The output in x's shape, and the final state [sequences, C, W − 1], both in x's dtype. Gradients flow from
        both, to x, the weight, the bias and the initial state.
    """
    checks.option("activation", activation, ("silu", None))
    out, final = _forward(Conv(x, weight, bias, initial_state, cu_seqlens, activation or "none"))
    return out, final
