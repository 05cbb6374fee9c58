"""Whether a model is still what it was: its modules and settings, and every byte of its weights."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, UntypedStorage, nn

from fusewright.models.adapters.parts import is_adapted
from fusewright.models.layers import SparseBlock

KNOWN_PACKAGES = "torch.nn.modules.", "transformers.", "fusewright."
SESSION = "_fusewright_session"  # the attribute in which a model holds its own session
BUCKETS = 1021  # a prime, so that rows or columns that change places also change buckets
PIECE_BYTES, BLOCK_WORDS = 2**20, 2048  # of a program of the kernel, and of each of its turns


def tensors_of(modules: Iterable[nn.Module]) -> list[Any]:
    """With None for an empty place."""
    return [each for module in modules for held in (module._parameters, module._buffers) for each in held.values()]


class Structure:
    """All that a CUDA graph of a model depends on, but for the values in its tensors.

    It keeps neither the model nor any buffer alive, so that deleting or moving the model frees them.

    Args:
        modules: the model, and then all that it holds.
    """

    def __init__(self, modules: Sequence[nn.Module], config: Any) -> None:
        kinds: list[Any] = list(dict.fromkeys(map(type, modules)))
        objects: list[Any] = [*modules[1:], *map(type, modules), *(kind.forward for kind in kinds)]
        for module in modules:
            held = vars(module)
            objects += [each for name, each in held.items() if name != SESSION] if SESSION in held else held.values()
            for name in "_forward_hooks", "_forward_pre_hooks", "_modules", "_parameters":
                if held[name]:
                    objects += held[name].values()
            if isinstance(module, SparseBlock):
                objects += held["routing"].values()
        tensors = tensors_of(modules)
        self._objects, self._values = objects, list[Any]((id(modules[0]), repr(vars(config))))
        if any(map(is_adapted, kinds)):
            self._values += [module.settings() for module in modules if is_adapted(type(module))]  # type: ignore[operator]
        # A module or a tensor of another library may keep state where this does not look.
        self.is_transparent = all(kind.__module__.startswith(KNOWN_PACKAGES) for kind in kinds)
        self.is_transparent &= set(map(type, tensors)) <= {Tensor, nn.Parameter, type(None)}
        if self.is_transparent:
            self._values += [t if t is None else (t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors]

    def is_same(self, other: "Structure") -> bool:
        same_objects = len(self._objects) == len(other._objects) and all(
            map(operator.is_, self._objects, other._objects)
        )
        return same_objects and self._values == other._values


def _summed(storage: UntypedStorage) -> Iterable[Tensor]:
    """The 64-bit words are summed by their place modulo `BUCKETS`. What is left over is taken as it is."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    if summed := len(data) - len(data) % (8 * BUCKETS):
        yield data[:summed].view(torch.int64).view(-1, BUCKETS).sum(0).view(torch.uint8)
    yield data[summed:]


class Memory:
    """The storages of some tensors on one device, which it does not keep alive.

    Args:
        on_freed: is called when one of them is freed.
    """

    def __init__(
        self, tensors: Iterable[Tensor | None], device: torch.device, use_kernel: bool, on_freed: Callable[[Any], None]
    ) -> None:
        storages = {id(storage): storage for storage in (t.untyped_storage() for t in tensors if t is not None)}
        self._storages: list[Any] = [weakref.ref(storage, on_freed) for storage in storages.values()]
        self._extents, self._device = self._current_extents(), device
        self._pieces = self._cut() if use_kernel and storages else None

    def _current_extents(self) -> list[Any]:
        storages = (each() for each in self._storages)
        return [None if each is None else (each.data_ptr(), each.nbytes()) for each in storages]

    def _cut(self) -> list[Tensor]:
        """Each piece's address and size."""
        starts, sizes = numpy.array(self._extents, dtype=numpy.int64).T
        counts = numpy.maximum(-(-sizes // PIECE_BYTES), 1)
        offsets = (numpy.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)) * PIECE_BYTES
        pieces = starts.repeat(counts) + offsets, numpy.minimum(sizes.repeat(counts) - offsets, PIECE_BYTES)
        return [torch.from_numpy(each).to(self._device) for each in pieces]

    def is_in_place(self) -> bool:
        """Whether it may still be read at the same addresses."""
        return self._current_extents() == self._extents

    def checksums(self) -> Tensor:
        """They change when any byte does. Versions would not do: inference mode and `.data` bump none."""
        if self._pieces is None:
            parts = [part for each in self._storages for part in _summed(each())]
            return torch.cat(parts) if parts else torch.empty(0, device=self._device)
        from fusewright.models.generation.checksum_kernel import checksum_pieces

        sums = torch.empty_like(self._pieces[0])
        checksum_pieces[(len(sums),)](*self._pieces, sums, BLOCK=BLOCK_WORDS, num_warps=8)
        return sums
