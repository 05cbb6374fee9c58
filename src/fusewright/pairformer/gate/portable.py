"""The gate and the output projection in Triton, for any GPU. A program steps through the width of a tile of rows."""

import triton
import triton.language as tl

from fusewright.pairformer import row_tiles as tiles
from fusewright.pairformer.gate.call import Forward, Gradients
from fusewright.pairformer.row_tiles import unsupported
from fusewright.pairformer.rows import Tiling, fitted
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]

FORWARD, BACKWARD = Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)


@triton.jit
def _chunk(values, logits, gate_bias, count, start, WIDTH: tl.constexpr, SPEC: tl.constexpr):
    """The values and their gates."""
    gate = tiles.load(logits, count, start, WIDTH, SPEC.chunk, SPEC).to(tl.float32)
    tile = tiles.load(values, count, start, WIDTH, SPEC.chunk, SPEC).to(tl.float32)
    return tile, tl.sigmoid(tiles.biased(gate, gate_bias, start, WIDTH))


@triton.jit(do_not_specialize=["count"])
def pair_gate(values, logits, gate_bias, packed, out_bias, result, count, WIDTH: tl.constexpr, SPEC: tl.constexpr):
    sums = tl.zeros([SPEC.rows, SPEC.padded], tl.float32)
    for start in range(0, WIDTH, SPEC.chunk):
        tile, gate = _chunk(values, logits, gate_bias, count, start, WIDTH, SPEC)
        sums = tiles.add_output(sums, tile * gate, packed, start, WIDTH, SPEC)
    tiles.store(result, count, 0, tiles.biased(sums, out_bias, 0, SPEC.channels), SPEC.channels, SPEC)


@triton.jit(do_not_specialize=["count"])
def pair_gate_backward(
    values, logits, gate_bias, packed, d_result, d_values, d_logits, gated, count,
    WIDTH: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    d_out = tiles.operand(tiles.load(d_result, count, 0, SPEC.channels, SPEC.padded, SPEC), packed, SPEC)
    for start in range(0, WIDTH, SPEC.chunk):
        tile, gate = _chunk(values, logits, gate_bias, count, start, WIDTH, SPEC)
        d_tile = gate * tiles.hidden_gradient(d_out, packed, start, WIDTH, SPEC)
        tiles.store(d_values, count, start, d_tile, WIDTH, SPEC)
        tiles.store(d_logits, count, start, d_tile * tile * (1 - gate), WIDTH, SPEC)
        tiles.store(gated, count, start, tile * gate, WIDTH, SPEC)


def choose(call: Forward | Gradients, target: Target) -> Tiling:
    best = FORWARD if isinstance(call, Forward) else BACKWARD
    return fitted(best, len(call.out), call.values.dtype, call.full, target, held=2, streamed=1)


def build(plan: Plan, call: Forward | Gradients, config: Tiling) -> None:
    (count, width), dtype = call.values.shape, call.values.dtype
    spec = tiles.spec_of(config, len(call.out), dtype, call.full, plan)
    packed = tiles.pack(plan, [call.out], dtype, spec)
    shared = dict(
        values=call.values, logits=call.logits, gate_bias=call.gate_bias, packed=packed, WIDTH=width, SPEC=spec
    )
    if isinstance(call, Forward):
        tiles.launch(plan, pair_gate, config, count, out_bias=call.out_bias, result=plan.outputs[0], **shared)
    else:
        results = dict(zip(("d_values", "d_logits", "gated"), plan.outputs, strict=True))
        tiles.launch(plan, pair_gate_backward, config, count, d_result=call.d_result, **results, **shared)
