"""Products on a CPU, one for each expert. `cpu_layout` describes the weights.

Rows go through PyTorch's int4 kernel, which takes bf16, adds up in fp32 and returns bf16. An fp16 row goes in as two
bf16 rows whose sum is exact. A dense bf16 GEMM would be faster for many rows, but is not accurate enough: a group's
equal weights round alike, and their errors add up over an x whose mean is not 0.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.moe import cpu_layout
from fusewright.moe.gemm import reference
from fusewright.moe.gemm.api import Call, LinearCall, Matrix, MlpCall
from fusewright.moe.runs import Runs
from fusewright.runtime import internals

MAX_ELEMENTS = 2**31 - 1  # in each of the int4 kernel's operands, since its offsets have 32 bits


def unsupported(call: Call) -> str | None:
    if not all(cpu_layout.holds(matrix.codes) for matrix in call.matrices):
        return "a weight is not in the int4 kernel's order"
    if call.x.dtype == torch.float32 or (isinstance(call, LinearCall) and call.dtype == torch.float32):
        return "the int4 kernel is not accurate enough for fp32"
    if isinstance(call, LinearCall) and call.transposed:
        return "the int4 kernel has no transposed product"
    return None if call.x.numel() else "x is empty"


def _in_pieces(x: Tensor, codes: Tensor, group_size: int, factors: Tensor) -> Tensor:
    """The kernel, for operands past its offsets."""
    kernel: Any = internals.int4_kernel()
    width = max(MAX_ELEMENTS // x.shape[1] // kernel.block, 1) * kernel.block
    height = max(MAX_ELEMENTS // max(x.shape[1], min(width, len(codes))), 1)
    out = x.new_empty(len(x), len(codes))
    for columns, some_codes, some in zip(out.split(width, 1), codes.split(width), factors.split(width, 1), strict=True):
        for place, rows in zip(columns.split(height), x.split(height), strict=True):
            place.copy_(kernel.multiply(rows, some_codes, group_size, some.contiguous()))
    return out


class _Int4Product:
    """Rows times matrices of one shape and format. It holds no tensor."""

    def __init__(self, matrix: Matrix, rows: int, columns: int, most_rows: int) -> None:
        _, slabs, groups, padded, _ = matrix.factors.shape
        depth, kernel = matrix.codes.shape[2], internals.int4_kernel()
        assert kernel is not None
        self._rows, self._group_size = rows, columns // groups
        self._is_wide, self._is_padded = depth > columns, padded > rows
        self._correction = cpu_layout.correction_slab(matrix.codes, matrix.factors)
        self._is_bf16 = matrix.factors.dtype == torch.bfloat16
        self._is_contiguous = matrix.codes.is_contiguous() and matrix.factors.is_contiguous()
        self._codes = (padded, depth // 2), (depth // 2, 1)  # the shape and strides of one expert's
        self._factors = (depth // self._group_size, padded, 2), (2 * padded, 2, 1)
        self._strides = padded * depth // 2, slabs * groups * padded * 2
        fits = max(padded * depth, 2 * most_rows * max(padded, depth)) <= MAX_ELEMENTS
        self._multiply = kernel.multiply if fits else _in_pieces

    def __call__(self, x: Tensor, matrix: Matrix, runs: Runs | None = None) -> Tensor:
        """Contiguous x [rows, K], as `runs` gathers it or all for one matrix, to [rows, N] in bf16 or fp32."""
        codes, factors, bias = matrix
        if not self._is_contiguous:
            codes, factors = codes.contiguous(), factors.contiguous()
        if not self._is_bf16:
            factors = factors.view(torch.bfloat16)
        if x.dtype == torch.bfloat16:
            out = self._times(x, codes, factors, runs)
        else:
            halves = torch.stack([high := x.bfloat16(), (x.float() - high).bfloat16()], 1)
            out = self._times(halves, codes, factors, runs).unflatten(0, (-1, 2)).sum(1, dtype=torch.float32)
        if self._correction is not None:
            out = self._corrected(out, x, factors.view(torch.float32).select(1, self._correction).squeeze(3), runs)
        if self._is_padded:
            out = out[:, : self._rows].clone(memory_format=torch.contiguous_format)
        return out if bias is None else _biased(out, bias, runs)

    def _times(self, x: Tensor, codes: Tensor, factors: Tensor, runs: Runs | None) -> Tensor:
        """x is [rows, K], or [rows, 2, K] for two rows in the place of each."""
        if self._is_wide:
            x = torch.cat([x, x], -1)
        multiply, group_size, is_flat = self._multiply, self._group_size, x.dim() == 2
        if runs is None:
            rows = x if is_flat else x.flatten(0, 1)
            return multiply(rows, codes.as_strided(*self._codes), group_size, factors.as_strided(*self._factors))
        first_code, first_factor = codes.storage_offset(), factors.storage_offset()
        parts = [
            multiply(
                rows if is_flat else rows.flatten(0, 1),
                codes.as_strided(*self._codes, first_code + expert * self._strides[0]),
                group_size,
                factors.as_strided(*self._factors, first_factor + expert * self._strides[1]),
            )
            for expert, rows in zip(runs.experts, runs.split(x), strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _corrected(self, out: Tensor, x: Tensor, lost: Tensor, runs: Runs | None) -> Tensor:
        """Adds each group's sum of x times what rounding took from its zero."""
        sums = x.float().view(x.shape[0], -1, self._group_size).sum(2)
        out = out.float()
        if runs is None:
            return out.addmm_(sums, lost[0])
        if out.shape[0] == len(runs.experts):
            chosen = lost.index_select(0, torch.tensor(runs.experts, device="cpu"))
            out.unsqueeze(1).baddbmm_(sums.unsqueeze(1).expand(out.shape[0], -1, -1), chosen)
            return out
        for expert, rows, some_sums in zip(runs.experts, runs.split(out), runs.split(sums), strict=True):
            rows.addmm_(some_sums, lost[expert])
        return out


def _biased(out: Tensor, bias: Tensor, runs: Runs | None) -> Tensor:
    if runs is not None:
        bias = bias[[expert for expert, count in zip(runs.experts, runs.counts, strict=True) for _ in range(count)]]
    return out.float().add_(bias)


def _runs(ids: Tensor, expert_map: Tensor | None, experts: int) -> Runs:
    return Runs(ids if expert_map is None else reference.slots_of(ids, expert_map, experts), experts)


def _build_linear(call: LinearCall) -> Callable[[LinearCall], Sequence[Tensor]]:
    columns, dtype, is_flat = call.columns, call.dtype, call.x.dim() == 2
    count = call.x.numel() // columns if call.expert_ids is None else call.expert_ids.numel()
    product, shape = _Int4Product(call.matrices[0], call.rows, columns, count), (*call.x.shape[:-1], call.rows)

    def plain(call: LinearCall) -> Sequence[Tensor]:
        x = call.x.contiguous()
        out = product(x if is_flat else x.view(-1, columns), Matrix(call.codes, call.factors, call.bias))
        out = out if out.dtype == dtype else out.to(dtype)
        return (out if is_flat else out.resize_(shape),)  # autograd would forbid writing to a view

    def indexed(call: Any) -> Sequence[Tensor]:
        runs = _runs(call.expert_ids, call.expert_map, call.codes.shape[0])
        if not runs.experts:
            return (call.x.new_zeros(count, call.rows, dtype=dtype),)
        return (runs.scatter(product(runs.gather(call.x), call.matrices[0], runs).to(dtype)),)

    return plain if call.expert_ids is None else indexed


def _build_mlp(call: MlpCall) -> Callable[[MlpCall], Sequence[Tensor]]:
    (gate, up, down), pairs = call.matrices, call.expert_ids.numel()
    times_gate, times_up = (_Int4Product(matrix, call.inner, call.hidden, pairs) for matrix in (gate, up))
    times_down = _Int4Product(down, call.hidden, call.inner, pairs)

    def run(call: MlpCall) -> Sequence[Tensor]:
        x, (gate, up, down) = call.x, call.matrices
        runs = _runs(call.expert_ids, call.expert_map, gate.codes.shape[0])
        if not runs.experts:
            return (x.new_zeros(x.shape),)
        rows = runs.gather(x)
        gates, ups = times_gate(rows, gate, runs), times_up(rows, up, runs)
        out = times_down(reference.activate(gates.float(), ups.float(), call.activation).bfloat16(), down, runs)
        return ((runs.scatter(out) if call.weights is None else runs.reduce(out, call.weights)).to(x.dtype),)

    return run


def build(call: Call) -> Callable[[Any], Sequence[Tensor]]:
    return _build_linear(call) if isinstance(call, LinearCall) else _build_mlp(call)
