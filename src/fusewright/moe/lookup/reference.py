"""The embedding look-up in plain PyTorch: the specification, and the CPU path."""

import torch
from torch import Tensor

from fusewright.moe import layout
from fusewright.moe.weight import PackedWeight


def embedding(ids: Tensor, weight: PackedWeight) -> Tensor:
    """fp32 [T, K] for ids [T]; zeros for an id outside the table. Only the tiles that hold the rows are unpacked."""
    rows, columns = weight.shape
    out = ids.new_zeros((len(ids), columns), dtype=torch.float32)
    for places in ((ids >= 0) & (ids < rows)).nonzero()[:, 0].split(max(layout.CHUNK // (layout.TILE * columns), 1)):
        if len(places):
            tiles, which = (ids[places] // layout.TILE).unique(return_inverse=True)
            shape = len(tiles) * layout.TILE, columns
            dense = PackedWeight(weight.codes[:, :, tiles], weight.factors[:, :, tiles], shape).dequantize()
            out[places] = dense[which * layout.TILE + ids[places] % layout.TILE]
    return out
