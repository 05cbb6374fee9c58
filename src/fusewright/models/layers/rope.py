"""RoPE's table, from the model's own rotary embedding."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.models import structure
from fusewright.models.layers.batch import Room


@dataclass(frozen=True)
class Rope:
    """Equal ones share a table. One that is narrower than a head rotates the head's first columns.

    Attributes:
        layer_type: for a module that has frequencies for each kind of layer.
        doubled: whether the module returns each cosine and sine twice.
        has_axes: whether it takes a position on each axis of M-RoPE. A text token has the same on all.
    """

    module: Any
    layer_type: str | None = None
    doubled: bool = True
    has_axes: bool = False

    def table(self, room: Room) -> Tensor:
        """fp32 [positions, rotated columns], each row [cos | sin]."""
        return room.once(self, lambda: self._table(room))

    def _table(self, room: Room) -> Tensor:
        module = copy.copy(self.module)  # LongRoPE replaces its module's buffers when it is called
        module._buffers = dict(module._buffers)
        like = torch.empty(1, 1, dtype=torch.float32, device=room.device)
        positions = torch.arange(room.capacity, device=room.device).clamp(max=(room.rope_rows or room.capacity) - 1)
        positions = positions.expand(3, 1, -1) if self.has_axes else positions[None]
        kind = () if self.layer_type is None else (self.layer_type,)
        return structure.angle_table(module(like, positions, *kind), self.doubled)
