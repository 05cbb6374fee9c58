"""GQA decode with mma.sync and cp.async, for every NVIDIA GPU from sm_80 on. Memory bounds it, on Hopper too."""

import torch
from torch import Tensor

from fusewright.attention import kv_cache
from fusewright.attention.decode import launches
from fusewright.attention.decode.ampere.config import choose
from fusewright.attention.decode.api import Decode
from fusewright.attention.decode.config import Config
from fusewright.runtime import backends, checks
from fusewright.runtime.plan import Plan
from fusewright.runtime.target import Target

__all__ = ["build", "choose", "unsupported"]


def unsupported(call: Decode, target: Target) -> str | None:
    if call.q.dtype not in checks.HALF_DTYPES:
        return f"q is {call.q.dtype}, and it takes bf16 or fp16"
    for name, cache in ("k_cache", call.k_cache), ("v_cache", call.v_cache):
        steps = *kv_cache.strides(cache, 1), cache.shape[3]
        if cache.stride(3) != 1 or cache.data_ptr() % 16 or any(step * cache.itemsize % 16 for step in steps):
            return f"the heads of {name} are not whole multiples of 16 bytes, at multiples of 16 bytes"
    return None


def _in_pairs(cache: Tensor) -> Tensor:
    """FP8 with two columns in each element, since shared memory transposes only 16-bit values."""
    if cache.dtype != kv_cache.FP8:
        return cache
    return cache.as_strided(cache.shape, (*kv_cache.strides(cache, 1), 1)).view(torch.int16)


def build(plan: Plan, call: Decode, config: Config) -> None:
    kernels = backends.load(__package__, "kernel").decode_mma, backends.load(__package__, "combine").combine_splits
    caches = _in_pairs(call.k_cache), _in_pairs(call.v_cache)
    launches.build(plan, call, config, kernels, *caches, STAGES=config.stages, RESERVED_KIB=config.reserved_kib)
