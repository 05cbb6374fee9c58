"""Taking rows and columns of a matrix, or of a table of them, whether it is packed as MLX stores it or dense."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusewright import moe
from fusewright.models.checkpoints.converting import Packed

Matrix = Packed | Tensor


def _tensors(matrix: Matrix) -> list[Tensor]:
    if isinstance(matrix, Tensor):
        return [matrix]
    return [each for each in (matrix.weight, matrix.scales, matrix.biases) if each is not None]


def _like(matrix: Matrix, tensors: Sequence[Tensor]) -> Matrix:
    if isinstance(matrix, Tensor):
        return tensors[0]
    return Packed(tensors[0], tensors[1], tensors[2] if len(tensors) > 2 else None, matrix.packing)


def _each(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    return _like(matrix, [change(tensor) for tensor in _tensors(matrix)])


def group_size(matrix: Matrix) -> int:
    """Columns can be cut only at multiples of this."""
    return 1 if isinstance(matrix, Tensor) else matrix.packing.group_size


def width(matrix: Matrix) -> int:
    return matrix.shape[-1] if isinstance(matrix, Tensor) else matrix.scales.shape[-1] * group_size(matrix)


def format_of(matrix: Matrix) -> object:
    """Equal for matrices that can be stacked."""
    return None if isinstance(matrix, Tensor) else matrix.packing, [each.dtype for each in _tensors(matrix)]


def rows(matrix: Matrix, chosen: slice | Tensor) -> Matrix:
    return _each(matrix, lambda tensor: tensor[..., chosen, :])


def experts(table: Matrix, chosen: Sequence[int]) -> Matrix:
    is_all = list(chosen) == list(range(len(_tensors(table)[0])))
    return table if is_all else _each(table, lambda tensor: tensor[list(chosen)])


def columns(matrix: Matrix, start: int, stop: int) -> Matrix:
    """Both ends are multiples of the group size."""
    whole = width(matrix)
    return _each(matrix, lambda each: each[..., start * each.shape[-1] // whole : stop * each.shape[-1] // whole])


def zeros(like: Matrix, count: int) -> Matrix:
    """`count` rows of zeros."""
    return _each(like, lambda tensor: tensor.new_zeros(*tensor.shape[:-2], count, tensor.shape[-1]))


def zeroed(like: Matrix) -> Matrix:
    return _each(like, torch.zeros_like)


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of all, which have one format."""
    if len(matrices) == 1:
        return matrices[0]
    return _like(matrices[0], [torch.cat(parts, -2) for parts in zip(*map(_tensors, matrices), strict=True)])


def arranged(matrix: Matrix) -> moe.PackedWeight | Tensor:
    """As the kernels take it, in memory of its own."""
    return matrix.clone(memory_format=torch.contiguous_format) if isinstance(matrix, Tensor) else matrix.arranged()


def dense(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.arranged().dequantize()
