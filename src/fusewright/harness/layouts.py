"""The same values with other strides. The gaps hold bytes of 0xFF, which are NaN in every format."""

import torch

ALIGNED = ("contiguous", "padded", "sliced", "transposed")  # these keep rows whole, and as aligned as they were
UNALIGNED = ("shifted", "spread")


def laid_out(values: torch.Tensor, layout: str) -> torch.Tensor:
    """Gaps follow each row if "padded", and each index of the first dimension if "sliced". "transposed" swaps
    the two dimensions before the last. "shifted" starts rows at odd elements, and "spread" takes every other column.
    """
    if layout == "contiguous" or (layout == "transposed" and values.dim() < 3):
        return values

    def poisoned(*shape: int) -> torch.Tensor:
        size = (*shape[:-1], shape[-1] * values.itemsize)
        return torch.full(size, 0xFF, dtype=torch.uint8, device=values.device).view(values.dtype)

    *leading, columns = values.shape
    if layout == "padded":
        view = poisoned(*leading, columns + 16)[..., :columns]
    elif layout == "sliced":
        view = poisoned(2 * len(values), *values.shape[1:])[::2]
    elif layout == "transposed":
        view = poisoned(*values.transpose(-2, -3).shape).transpose(-2, -3)
    elif layout == "shifted":
        view = poisoned(*leading, columns + 2)[..., 1:-1]
    else:
        view = poisoned(*leading, 2 * columns)[..., ::2]
    if values.itemsize == 1:  # PyTorch cannot copy every one-byte dtype to a view
        view.view(torch.uint8).copy_(values.view(torch.uint8))
        return view
    return view.copy_(values)
