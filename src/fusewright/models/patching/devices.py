"""Where our operators are kernels. Elsewhere they are plain PyTorch, which is no faster than a model's own."""

import torch

from fusewright.runtime.target import has_triton

_HAS_TRITON = has_triton()  # torch.compile cannot trace the search


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and _HAS_TRITON
