"""The embedding look-up in plain PyTorch: the specification."""

import torch
from torch import Tensor

from fusewright.moe import cpu_layout, layout
from fusewright.moe.weight import PackedWeight


def embedding(ids: Tensor, weight: PackedWeight) -> Tensor:
    """fp32 [..., K] for ids inside the table. Only the tiles that hold the rows are unpacked."""
    columns, is_tiled = weight.shape[1], not cpu_layout.holds(weight.codes)
    tile = layout.TILE if is_tiled else 2 * weight.codes.shape[3]
    out = ids.new_empty((*ids.shape, columns), dtype=torch.float32)
    ids, rows = ids.flatten(), out.view(-1, columns)
    step = max(layout.CPU_CHUNK // (tile * columns), 1)
    for first in range(0, len(ids), step):
        some = ids[first : first + step]
        tiles, which = (some // tile).unique(return_inverse=True)
        if is_tiled:
            held = weight.codes[:, :, tiles], weight.factors[:, :, tiles]
        else:
            held = cpu_layout.select(weight.codes, weight.factors, tiles)
        dense = PackedWeight(*held, (len(tiles) * tile, columns)).dequantize()
        rows[first : first + step] = dense[which * tile + some % tile]
    return out
