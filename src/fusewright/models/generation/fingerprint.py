"""Whether a model is still what it was: its modules and settings, and every byte of its weights."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.models.layers import SparseBlock

KNOWN_PACKAGES = "torch.nn.modules.", "transformers.", "fusewright."
BUCKETS = 1021  # a prime, so that rows or columns that change places also change buckets


class Structure:
    """All that a CUDA graph of a model depends on, but for the values in its tensors. It keeps the modules alive."""

    def __init__(self, modules: Sequence[nn.Module], config: Any) -> None:
        self._kinds: list[Any] = list(dict.fromkeys(map(type, modules)))
        self._objects: list[Any] = [*modules, *map(type, modules), *(kind.forward for kind in self._kinds)]
        tensors: list[Any] = []
        for module in modules:
            held = vars(module)
            self._objects += held.values()
            for name in "_forward_hooks", "_forward_pre_hooks", "_modules":
                self._objects += held[name].values()
            tensors += held["_parameters"].values()
            tensors += held["_buffers"].values()
            if isinstance(module, SparseBlock):
                self._objects += held["routing"].values()
        self._objects += tensors
        self.tensors: list[Tensor] = list({id(each): each for each in tensors if each is not None}.values())
        self._values: list[Any] = [repr(vars(config))]
        if self.is_transparent():
            self._values += [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in self.tensors]

    def is_transparent(self) -> bool:
        """A module or a tensor of another library may keep state where this does not look."""
        known = all(kind.__module__.startswith(KNOWN_PACKAGES) for kind in self._kinds)
        return known and set(map(type, self.tensors)) <= {Tensor, nn.Parameter}

    def is_same(self, other: "Structure") -> bool:
        same_objects = len(self._objects) == len(other._objects) and all(
            map(operator.is_, self._objects, other._objects)
        )
        return same_objects and self._values == other._values


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """Bytes that change when any tensor does. Versions would not do: inference mode and `.data` bump none.

    A tensor's 64-bit words are summed by their place modulo `BUCKETS`. What is left over is taken as it is.
    """
    parts = []
    for tensor in tensors:
        data = tensor.detach().reshape(-1).view(torch.uint8)
        data = data.clone() if data.storage_offset() % 8 else data
        if summed := len(data) - len(data) % (8 * BUCKETS):
            parts.append(data[:summed].view(torch.int64).view(-1, BUCKETS).sum(0).view(torch.uint8))
        parts.append(data[summed:])
    return torch.cat(parts)
