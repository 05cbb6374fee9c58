"""The choice of kernels for what mostly occurs in training: a gradient's GEMM, or one matrix times very many rows."""

import torch

from fusewright.moe.gemm.nvidia.config import Config, Tiling
from fusewright.moe.gemm.problem import Gemm, Routing, choose_schedule
from fusewright.runtime.sizes import ceil_div, padded
from fusewright.runtime.target import Target

KERNELS = "unpack", "gemm_transposed"
UNPACKED_ROWS = 4096  # from which a forward GEMM gains by cuBLAS


def _gains_by_cublas(tokens: int, gemm: Gemm, gradient_rows: int) -> bool:
    """With few rows cuBLAS may split K, and add the parts in 16 bits: in fp16 they could overflow."""
    if gemm.x_dtype != gemm.out_dtype or (gemm.rows % 8 and not gemm.transposed):  # it is slow on unaligned rows
        return False
    return tokens >= (gradient_rows if gemm.transposed and gemm.x_dtype == torch.bfloat16 else UNPACKED_ROWS)


def choose_for(
    routing: Routing, gemms: tuple[Gemm, ...], target: Target, max_block_m: int, gradient_rows: int
) -> Config | None:
    """None for any other call. From `gradient_rows` on, cuBLAS beats the backend's `gemm_transposed`."""
    gemm, schedule = gemms[0], choose_schedule(routing)
    if schedule == "dense" and _gains_by_cublas(routing.tokens, gemm, gradient_rows):
        return Config(schedule, max_block_m, (Tiling("unpack", tiles=4, warps=4, stages=1),))
    if not gemm.transposed:
        return None
    each = 1 if schedule == "per_pair" else routing.num_pairs / max(routing.experts, routing.known_ids)
    wanted = int(each + 1.5 * each**0.5 if schedule == "grouped" else each)  # experts get uneven numbers of pairs
    blocks, block_m = routing.experts * ceil_div(gemm.columns, 128), min(max_block_m, padded(wanted, 16))
    while block_m > 16 and blocks * ceil_div(wanted, block_m) < target.num_sms * 3 // 4:
        block_m //= 2
    return Config(schedule, block_m, (Tiling("gemm_transposed", tiles=4, warps=4, stages=3),))
