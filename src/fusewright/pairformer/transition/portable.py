"""The transition in Triton, for any GPU.

A program holds a tile of whole rows, normalised once, and steps through the hidden width. In the forward, each chunk of
the activation goes from registers into the last projection. The backward stores it, for the weights' gradients.
"""

import triton
import triton.language as tl

from fusewright.pairformer import row_tiles as tiles
from fusewright.pairformer.row_tiles import unsupported
from fusewright.pairformer.rows import Tiling, fitted
from fusewright.pairformer.transition.call import Forward, Gradients
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]

FORWARD, BACKWARD = Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 1)


@triton.jit
def _projection(tile, packed, bias, start, PLACE: tl.constexpr, WIDTH: tl.constexpr, SPEC: tl.constexpr):
    """The packed weights are `out`, `up` and `gate`, in that order."""
    result = tiles.projected(tile, packed + PLACE * WIDTH * SPEC.channels, start, WIDTH, SPEC.chunk, SPEC)
    return tiles.biased(result, bias, start, WIDTH)


@triton.jit(do_not_specialize=["count"])
def pair_transition(
    x, mask, norm_weight, norm_bias, packed, up_bias, gate_bias, out_bias, result, count, eps,
    WIDTH: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    tile = tiles.normalised(x, norm_weight, norm_bias, packed, count, eps, SPEC)
    sums = tl.zeros([SPEC.rows, SPEC.padded], tl.float32)
    for start in range(0, WIDTH, SPEC.chunk):
        up = _projection(tile, packed, up_bias, start, 1, WIDTH, SPEC)
        if GATED:
            gate = _projection(tile, packed, gate_bias, start, 2, WIDTH, SPEC)
            hidden = gate * tl.sigmoid(gate) * up
        else:
            hidden = tl.where(up <= 0, 0.0, up)  # keeps NaN
        sums = tiles.add_output(sums, hidden, packed, start, WIDTH, SPEC)
    sums = tiles.biased(sums, out_bias, 0, SPEC.channels)
    if mask is not None:
        own = tiles.first_row(SPEC) + tl.arange(0, SPEC.rows)
        sums *= tl.load(mask + own, own < count, 0).to(tl.float32)[:, None]
    if RESIDUAL:
        sums += tiles.load(x, count, 0, SPEC.channels, SPEC.padded, SPEC).to(tl.float32)
    tiles.store(result, count, 0, sums, SPEC.channels, SPEC)


@triton.jit(do_not_specialize=["count"])
def pair_transition_backward(
    x, d_update, norm_weight, norm_bias, packed, up_bias, gate_bias, hidden, d_up, d_gate, count, eps,
    WIDTH: tl.constexpr, GATED: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    tile = tiles.normalised(x, norm_weight, norm_bias, packed, count, eps, SPEC)
    d_out = tiles.operand(tiles.load(d_update, count, 0, SPEC.channels, SPEC.padded, SPEC), packed, SPEC)
    for start in range(0, WIDTH, SPEC.chunk):
        up = _projection(tile, packed, up_bias, start, 1, WIDTH, SPEC)
        d_hidden = tiles.hidden_gradient(d_out, packed, start, WIDTH, SPEC)
        if GATED:
            gate = _projection(tile, packed, gate_bias, start, 2, WIDTH, SPEC)
            sigmoid = tl.sigmoid(gate)
            silu = gate * sigmoid
            tiles.store(hidden, count, start, silu * up, WIDTH, SPEC)
            tiles.store(d_up, count, start, d_hidden * silu, WIDTH, SPEC)
            tiles.store(d_gate, count, start, d_hidden * up * (sigmoid + silu * (1 - sigmoid)), WIDTH, SPEC)
        else:
            tiles.store(hidden, count, start, tl.where(up <= 0, 0.0, up), WIDTH, SPEC)
            tiles.store(d_up, count, start, tl.where(up <= 0, 0.0, d_hidden), WIDTH, SPEC)


def choose(call: Forward | Gradients, target: Target) -> Tiling:
    best, held = (FORWARD, 1) if isinstance(call, Forward) else (BACKWARD, 2)
    return fitted(best, call.x.shape[1], call.dtype, call.full, target, held, streamed=2 if call.gate is None else 3)


def build(plan: Plan, call: Forward | Gradients, config: Tiling) -> None:
    count, channels = call.x.shape
    spec = tiles.spec_of(config, channels, call.dtype, call.full, plan)
    packed = tiles.pack(plan, [each for each in (call.out, call.up, call.gate) if each is not None], call.dtype, spec)
    shared = dict(
        x=call.x, norm_weight=call.norm_weight, norm_bias=call.norm_bias, packed=packed, up_bias=call.up_bias,
        gate_bias=call.gate_bias, eps=call.eps, WIDTH=len(call.up), GATED=call.gate is not None, SPEC=spec,
    )  # fmt: skip
    if isinstance(call, Forward):
        last = dict(mask=call.mask, out_bias=call.out_bias, result=plan.outputs[0], RESIDUAL=call.residual)
        tiles.launch(plan, pair_transition, config, count, **last, **shared)
        return
    hidden, d_up, d_gate = plan.outputs
    results = dict(hidden=hidden, d_up=d_up, d_gate=None if call.gate is None else d_gate)
    tiles.launch(plan, pair_transition_backward, config, count, d_update=call.d_update, **results, **shared)
