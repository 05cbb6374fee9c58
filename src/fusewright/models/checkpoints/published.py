"""A checkpoint's weights under the names that its model was published with, for other engines' loaders."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from fusewright.models import layers
from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.reading import Checkpoint
from fusewright.models.checkpoints.skeleton import Slot


class Published(NamedTuple):
    """
    Attributes:
        name: as in the text model's checkpoints, with no multimodal prefix. The experts of a block are whole tables,
            `<block>.experts.gate_proj.weight` and so on, however they were published.
        slot: its dense shape and dtype, and for a table the experts that it holds.
        read: gives it with the values that transformers has, quantised if the checkpoint was opened with widths.
            A `kv_b_proj` that MLX splits comes joined and dense.
    """

    name: str
    slot: Slot
    read: Callable[[], Tensor | Packed]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slot.shape


def _read(checkpoint: Checkpoint, slot: Slot) -> Tensor | Packed:
    weights = list(checkpoint.read(slot).values())
    if len(weights) == 1:
        return weights[0]
    keys, values = (each.arranged() if isinstance(each, Packed) else each for each in weights)
    return layers.SplitLatent(keys, values, slot.dtype).weight


def weights(checkpoint: Checkpoint) -> list[Published]:
    """Every weight, none of them read yet. A tied head is left out."""
    rename = checkpoint.architecture.published_name
    return [
        Published(rename(slot.name).replace(".switch_mlp.", ".experts."), slot, partial(_read, checkpoint, slot))
        for slot in checkpoint.sources
    ]
