"""What the operators on a KV cache share: its checks, and how its FP8 scales and its strides reach a kernel."""

import math

import torch
from torch import Tensor

from fusewright.runtime import checks

MAX_DIM = 512
FP8 = torch.float8_e4m3fn


def check(k_cache: Tensor, v_cache: Tensor, k_scale: Tensor | None, v_scale: Tensor | None, q: Tensor) -> None:
    """The caches are [pages, page_size, KV heads, D], in q's dtype or FP8. Only FP8 takes scales."""
    checks.tensor("k_cache", k_cache, (q.dtype, FP8), "pages", "page_size", "kv_heads", q.shape[-1])
    checks.tensor("v_cache", v_cache, (k_cache.dtype,), *k_cache.shape)
    kv_heads = k_cache.shape[2]
    for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
        if scale is not None:
            if k_cache.dtype != FP8:
                raise ValueError(f"{name} is given; accepted: None, since the cache is {k_cache.dtype} and not FP8")
            checks.dtype(name, scale, (torch.float32,))
            if scale.shape not in ((), (1,), (kv_heads,)):
                raise ValueError(f"{name} has shape {list(scale.shape)}; accepted: [], [1] or [{kv_heads}]")


def scale_stride(scale: Tensor | None) -> int:
    """From one KV head's scale to the next."""
    return 0 if scale is None or scale.numel() == 1 else scale.stride(0)


def as_stored(cache: Tensor) -> Tensor:
    """FP8 as bytes, which every GPU's compiler and all of PyTorch's indexing take."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


def stride_unit(*tensors: Tensor | None) -> int:
    """A power of two that divides every stride but the last. Counting strides in it tells Triton how rows align."""
    return math.gcd(16, *(step for each in tensors if each is not None for step in strides(each, 1)))


def strides(tensor: Tensor, unit: int) -> list[int]:
    """All but the last, in units. That of a dimension of one element is 0."""
    return [step // unit if size > 1 else 0 for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
