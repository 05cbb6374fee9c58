"""Several projections of one input, in one GEMM. Their LoRA adapters take two more."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright import moe
from fusewright.models.adapters.parts import LowRank, split
from fusewright.models.layers.batch import Room
from fusewright.moe.layout import TILE

Projections = Callable[[Tensor], Sequence[Tensor]]


def _joined_weights(room: Room, layers: Sequence[Any]) -> tuple[moe.PackedWeight, Tensor | None] | None:
    if any(type(layer) is not moe.Linear for layer in layers):
        return None
    weights, biases = [layer.packed for layer in layers], [layer.bias for layer in layers]
    if len(layers) == 1:
        return weights[0], biases[0]
    kinds = {(w.bits, w.group_size, w.factors.dtype, bias is None) for w, bias in zip(weights, biases, strict=True)}
    size = sum(each.nbytes for each in weights)
    if len(kinds) > 1 or size > room.spare_bytes or any(layer.out_features % TILE for layer in layers):
        return None
    room.spare_bytes -= size
    return moe.PackedWeight.cat(weights), None if biases[0] is None else torch.cat(biases)


def _joined_terms(terms: Sequence[LowRank | None], sizes: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[K, ranks] and [ranks, rows of all the layers], which has each adapter's scaled B on its diagonal."""
    first = torch.cat([term.a.detach().to(dtype) for term in terms if term is not None])
    blocks = [
        first.new_zeros(size, 0) if term is None else (term.b.detach() * term.scale).to(dtype)
        for term, size in zip(terms, sizes, strict=True)
    ]
    return first.T, torch.block_diag(*blocks).T


def joined(room: Room, *layers: Any) -> Projections:
    """Joining packed layers takes a copy, so it stops when the room has no bytes to spare. Other layers are called."""
    bases, terms = zip(*map(split, layers), strict=True)
    if len(layers) == 1 and terms[0] is None:
        return lambda x: [bases[0](x)]
    if (found := _joined_weights(room, bases)) is None:
        apart = [joined(room, layer) for layer in layers]
        return lambda x: [project(x)[0] for project in apart]
    (weight, bias), sizes = found, [layer.out_features for layer in bases]
    if not any(terms):
        return lambda x: moe.linear(x, weight, bias).split_with_sizes(sizes, -1)
    down, up = _joined_terms(terms, sizes, room.dtype)

    def adapted(x: Tensor) -> Sequence[Tensor]:
        out = moe.linear(x, weight, bias)
        out.view(-1, out.shape[-1]).addmm_(x.flatten(0, -2) @ down, up)
        return out.split_with_sizes(sizes, -1)

    return adapted
