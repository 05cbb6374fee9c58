"""The public triangle-attention layer."""

import math
from typing import NamedTuple

from torch import Tensor

from fusewright.pairformer import rows
from fusewright.pairformer.attention.api import DIM_STEP, MAX_DIM, triangle_attention
from fusewright.pairformer.gate import api as gate
from fusewright.pairformer.gate.call import Forward as Gate
from fusewright.pairformer.projection import api as projection
from fusewright.pairformer.projection.call import Forward as Projection
from fusewright.runtime import checks

NODES = "starting", "ending"


class AttentionWeights(NamedTuple):
    """As `nn.Linear` and `nn.LayerNorm` hold them, for C channels and H heads of D."""

    q: Tensor  # [H × D, C], as are the next three
    k: Tensor
    v: Tensor
    gate: Tensor
    bias: Tensor  # [H, C]: the projection that makes the scores' bias
    out: Tensor  # [C, H × D]
    gate_bias: Tensor | None = None
    out_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None


def head_shape(weights: AttentionWeights, channels: int) -> tuple[int, int]:
    """The heads and their dim. The operators check the other weights."""
    q, bias, out = weights.q, weights.bias, weights.out
    checks.tensors(q=q, k=weights.k, v=weights.v, gate=weights.gate, bias=bias, out=out)
    if q.dim() != 2 or bias.dim() != 2 or out.shape != (channels, q.shape[0]):
        checks.shape("q", q, "width", channels)
        checks.shape("bias", bias, "heads", channels)
        checks.shape("out", out, channels, q.shape[0])
    width, heads = q.shape[0], bias.shape[0]
    if not 0 < heads <= rows.MAX_HEADS or width % (heads * DIM_STEP) or not 0 < width <= heads * MAX_DIM:
        raise ValueError(
            f"q has {width} rows for {heads} heads; accepted: up to {rows.MAX_HEADS} heads, "
            f"whose dim is a multiple of {DIM_STEP} up to {MAX_DIM}"
        )
    return heads, width // heads


def triangle_attention_layer(
    pair: Tensor,
    weights: AttentionWeights,
    mask: Tensor | None = None,
    *,
    node: str = "starting",
    transpose_bias: bool = False,
    eps: float = 1e-5,
    precision: str = "half",
) -> Tensor:
    """With x = LayerNorm(pair): attention within each row of x, biased by a projection of x, then gated and projected.

    Args:
        pair: [..., N, N, C] in fp32, bf16 or fp16. C is a multiple of 8, up to 256. The reference also takes fp64.
            Neither it nor a view with its two sides swapped is copied.
        weights: each in any floating dtype. There are up to 32 heads, and D is a multiple of 8, up to 128.
        mask: [..., N, N], where dimensions may be 1, in any real dtype. A pair whose mask is zero is no key. A row
            with no key gives the mean of its values.
        node: "ending" is "starting" on the transposed pair and mask, with the result transposed back.
        transpose_bias: swaps the bias's queries and keys, as OpenFold3's ending node does.
        precision: for an fp32 pair outside autocast. With "half", products round their operands to TF32.

    Returns:
        A new [..., N, N, C] in the pair's dtype or autocast's. Its two sides lie in the same order as the pair's.
    """
    checks.tensors(pair=pair)
    shape = pair.shape
    if len(shape) < 3 or shape[-3] != shape[-2]:
        raise ValueError(f"pair has shape {list(shape)}; accepted: [..., N, N, C]")
    checks.instance("weights", weights, AttentionWeights, "a pairformer.AttentionWeights")
    checks.option("node", node, NODES)
    checks.option("transpose_bias", transpose_bias, (False, True))
    batch, length, (heads, dim) = math.prod(shape[:-3]), shape[-2], head_shape(weights, shape[-1])
    ending, swapped = node == "ending", 0 < pair.stride(-3) < pair.stride(-2)
    if mask is not None:
        checks.tensors(mask=mask)
        rows.check_mask(mask, pair)
        mask = mask.expand(shape[:-1]).reshape(batch, length, length)
        mask = (mask.mT if ending else mask)[:, :, None, None]
    if swapped:  # one node of a transposed view is the other node of the tensor in memory
        pair, ending = pair.transpose(-2, -3), not ending

    eps, dtype, full = projection.options(pair, eps, precision)
    norm = weights.norm_weight, weights.norm_bias
    call = Projection(pair.flatten(0, -2), *norm, weights.bias, *weights[:4], eps, dtype, full)
    bias, q, k, v, logits = projection.FORWARD(call)
    order, back = ((0, 2, 3, 1, 4), (0, 3, 1, 2, 4)) if ending else ((0, 1, 3, 2, 4), (0, 1, 3, 2, 4))
    q, k, v = [each.view(batch, length, length, heads, dim).permute(order) for each in (q, k, v)]
    bias = bias.view(heads, 1, batch, length, length).transpose(0, 2)
    values = triangle_attention(q, k, v, bias.mT if ending != transpose_bias else bias, mask, precision=precision)
    del q, k, v, bias
    values = values.permute(back).reshape(logits.shape)
    out = gate.FORWARD(Gate(values, logits, weights.gate_bias, weights.out, weights.out_bias, full))[0].view(shape)
    return out.transpose(-2, -3) if swapped else out
