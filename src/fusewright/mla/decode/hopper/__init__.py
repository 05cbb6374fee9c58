"""MLA decode in Gluon, for sm_90. docs/design/mla.md describes the kernels."""

import torch
from torch import Tensor

from fusewright.formats import fp8
from fusewright.mla.decode.api import Decode
from fusewright.mla.decode.hopper.config import Config, Tiling, choose
from fusewright.mla.decode.nvidia import is_aligned, unsupported
from fusewright.runtime import backends
from fusewright.runtime.plan import Plan, Tma

__all__ = ["build", "choose", "unsupported"]


def _page_rows(tensor: Tensor) -> int | None:
    """How many rows lie between pages when the cache is read as one matrix. None if it cannot be read so."""
    token_stride = tensor.stride(-2)
    if token_stride == 0 or token_stride * tensor.itemsize % 16 or tensor.data_ptr() % 16:
        return None
    if tensor.dim() == 2 or len(tensor) == 1:
        return 0
    return None if tensor.stride(0) % token_stride else tensor.stride(0) // token_stride


def _descriptors(plan: Plan, call: Decode, tiling: Tiling) -> tuple[Tma | None, ...]:
    """The latent, the RoPE part and the scales as matrices with a row for each token, if whole tiles can use them."""
    rope_dim = call.q.shape[-1] - call.latent_dim
    data, rope = call.data, call.data if call.rope is None or not rope_dim else call.rope
    page_rows, tokens = _page_rows(data), data.shape[-2]
    is_matrix = page_rows is not None and page_rows == _page_rows(rope) and (call.table is None or data.dim() == 3)
    rows = (len(data) - 1) * (page_rows or 0) + tokens
    has_two_scales = (call.format, call.latent_dim) == ("fp8_block", 256)  # 8 bytes, which TMA cannot copy or skip
    if not is_matrix or tokens < tiling.block_n or not len(data) or rows >= 2**31 or has_two_scales:
        return None, None, None

    def describe(tensor: Tensor, offset: int, dtype: torch.dtype, columns: int, box: int) -> Tma | None:
        if not columns:
            return None
        first_row = tensor[(0,) * (tensor.dim() - 1)].view(torch.uint8)[offset:].view(dtype)
        strides, box_bytes = (tensor.stride(-2) * tensor.itemsize // dtype.itemsize, 1), box * dtype.itemsize
        swizzle = min(128, box_bytes) if box_bytes >= 32 else 0  # as in `tile_layout`
        return plan.tma(first_row, (tiling.block_n, box), shape=(rows, columns), strides=strides, swizzle=swizzle)

    packing = {"native": 1, "mxfp4": 4}.get(call.format, 2)  # packed codes travel as int16
    dtype, latent = data.dtype if packing == 1 else torch.int16, call.latent_dim // packing
    scales = call.latent_dim // 128 if call.format == "fp8_block" else 0
    rope_dtype, rope_columns = (torch.bfloat16, rope_dim) if scales else (dtype, rope_dim // packing)
    return (
        describe(data, 0, dtype, latent, latent // 2 if tiling.kernel == "m64" else 128 // packing),
        describe(rope, 2 * latent + 4 * scales if rope is data else 0, rope_dtype, rope_columns, rope_columns),
        describe(data, 2 * latent, torch.float32, scales, scales),
    )


def build(plan: Plan, call: Decode, config: Config) -> None:
    from fusewright.mla.decode.entry import launch, specialize

    tiling, is_m64 = config.tiling, config.tiling.kernel == "m64"
    body = getattr(backends.load(__name__, f"decode_{tiling.kernel}"), f"mla_decode_{tiling.kernel}")
    combiner = backends.load("fusewright.mla.decode.nvidia", "combine")
    spec = specialize(call, plan.target, block_m=tiling.block_m, block_n=tiling.block_n, stages=tiling.stages)
    spec = spec._replace(registers=tiling.registers[1:], partial_scales=2 if is_m64 else spec.partial_scales)
    if call.q.dtype in (fp8.DTYPES if is_m64 else (torch.float8_e4m3fnuz,)):
        call = call._replace(q=plan.copy(call.q, torch.bfloat16))
    elif not is_aligned(call.q, 16):
        call = call._replace(q=plan.copy(call.q))
    decode = dict(BODY=body, maxnreg=sum(tiling.registers) // len(tiling.registers))
    combine = dict(BODY=combiner.mla_combine, num_warps=tiling.combine_warps, maxnreg=tiling.combine_registers)
    launch(plan, call, config.schedule, spec, combiner.entry, decode, combine, _descriptors(plan, call, tiling))
