"""Several projections of one input, in one GEMM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright import moe
from fusewright.models.layers.batch import Room
from fusewright.moe.layout import TILE

Projections = Callable[[Tensor], Sequence[Tensor]]


def joined(room: Room, *layers: Any) -> Projections:
    """Joining packed layers takes a copy, so it stops when the room has no bytes to spare. Other layers are called."""

    def apart(x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in layers]

    if len(layers) == 1 or any(type(layer) is not moe.Linear or layer.out_features % TILE for layer in layers):
        return apart
    weights, biases = [layer.packed for layer in layers], [layer.bias for layer in layers]
    kinds = {(w.bits, w.group_size, w.factors.dtype, bias is None) for w, bias in zip(weights, biases, strict=True)}
    if len(kinds) > 1 or (size := sum(each.nbytes for each in weights)) > room.spare_bytes:
        return apart
    room.spare_bytes -= size
    weight, bias = moe.PackedWeight.cat(weights), None if biases[0] is None else torch.cat(biases)
    sizes = [layer.out_features for layer in layers]
    return lambda x: moe.linear(x, weight, bias).split_with_sizes(sizes, -1)
