"""What the `hopper` and `ampere` backends of MLA decode share. Importing this needs no Triton, but its modules do."""

import torch
from torch import Tensor

from fusewright.mla.decode.api import Decode
from fusewright.runtime.target import Target

WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32))


def is_aligned(tensor: Tensor, unit: int) -> bool:
    """Whether its rows are contiguous and start at multiples of `unit` bytes."""
    rows = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    starts = tensor.data_ptr(), *(stride * tensor.itemsize for size, stride in rows if size > 1)
    return tensor.stride(-1) == 1 and all(start % unit == 0 for start in starts)


def unsupported(call: Decode, target: Target) -> str | None:
    cache = call.cache
    if (cache.latent_dim, cache.rope_dim) not in WIDTHS:
        accepted = ", ".join(f"{latent}+{rope}" for latent, rope in WIDTHS)
        return f"the cache has {cache.latent_dim}+{cache.rope_dim} columns; accepted: {accepted}"
    if cache.data.dtype == torch.float8_e4m3fnuz:
        return "the cache holds torch.float8_e4m3fnuz; accepted: torch.float8_e4m3fn"
    unit = 8 if (cache.format, cache.latent_dim) == ("fp8_block", 256) else 16  # its two scales take 8 bytes
    parts = [cache.data] if cache.rope is None or not cache.rope_dim else [cache.data, cache.rope]
    if not all(is_aligned(part, unit) for part in parts):
        return f"the cache's rows must be contiguous and start at multiples of {unit} bytes"
    return None
