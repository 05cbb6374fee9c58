"""The values of `--kv-cache-dtype` that the MLA backend takes, and their rows as a `LatentCache`."""

import torch
from torch import Tensor

from fusewright import mla
from fusewright.formats import mxfp4
from fusewright.runtime.sizes import ceil_div

MXFP4 = "fusewright_mxfp4"  # the others are vLLM's names
FORMATS = {
    "auto": "native", "bfloat16": "native", "float16": "native", "fp8": "fp8", "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8_block", MXFP4: "mxfp4",
}  # fmt: skip
FP8_BLOCK_BYTES, ALIGNMENT = 656, 32


def row_size(name: str, width: int) -> int:
    """In elements of the cache's tensor. An MXFP4 row has its codes, then its scales, then padding."""
    if FORMATS[name] == "mxfp4":
        return ceil_div(width // 2 + width // mxfp4.BLOCK, ALIGNMENT) * ALIGNMENT
    return FP8_BLOCK_BYTES if FORMATS[name] == "fp8_block" else width


def latent_cache(data: Tensor, name: str, scale: Tensor, latent_dim: int, width: int) -> mla.LatentCache:
    if (format := FORMATS[name]) == "native":
        return mla.LatentCache(data, format, None, latent_dim)
    data = data.view(torch.uint8)
    if format == "mxfp4":
        codes, scales = data[..., : width // 2], data[..., width // 2 : width // 2 + width // mxfp4.BLOCK]
        return mla.LatentCache(codes, format, scales, latent_dim)
    return mla.LatentCache(data, format, scale if format == "fp8" else None, latent_dim)
