"""The values of `--kv-cache-dtype` that the MLA backend takes, and their rows as a `LatentCache`."""

import torch
from torch import Tensor

from fusewright import mla

FORMATS = {
    "auto": "native", "bfloat16": "native", "float16": "native", "fp8": "fp8", "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8_block",
}  # fmt: skip
FP8_BLOCK_BYTES = 656


def row_size(name: str, width: int) -> int:
    """In elements of the cache's tensor."""
    return FP8_BLOCK_BYTES if FORMATS[name] == "fp8_block" else width


def latent_cache(data: Tensor, name: str, scale: Tensor, latent_dim: int, width: int) -> mla.LatentCache:
    if (format := FORMATS[name]) == "native":
        return mla.LatentCache(data, format, None, latent_dim)
    return mla.LatentCache(data.view(torch.uint8), format, scale if format == "fp8" else None, latent_dim)
