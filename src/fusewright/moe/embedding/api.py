"""The embedding look-up: its checks and the public function."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.moe import cpu_layout
from fusewright.moe.embedding import reference
from fusewright.moe.weight import PackedWeight, check_storage, check_weight, for_kernels
from fusewright.runtime import checks
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output


class EmbeddingCall(NamedTuple):
    ids: Tensor
    codes: Tensor
    factors: Tensor
    rows: int
    columns: int
    dtype: torch.dtype

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(self.codes, self.factors, (self.rows, self.columns))


def outputs(call: EmbeddingCall) -> list[Output]:
    checks.dtype("ids", call.ids, checks.INDEX_DTYPES)
    check_storage("weight", call.codes, call.factors, 1, call.rows, call.columns)
    checks.same_device(**{"ids": call.ids, "weight": call.codes, "weight.factors": call.factors})
    return [Output((*call.ids.shape, call.columns), call.dtype)]


def _for_kernels(call: EmbeddingCall) -> EmbeddingCall | None:
    if not cpu_layout.holds(call.codes):
        return None
    codes, factors = for_kernels(call.codes, call.factors, call.rows, call.columns)
    return call._replace(codes=codes, factors=factors)


_embedding = Operator(
    "moe_embedding",
    EmbeddingCall,
    outputs,
    lambda call: [reference.embedding(call.ids, call.weight).to(call.dtype)],
    package=__package__,
    label="moe.embedding",
    check_indices=lambda call: checks.within("ids", call.ids, 0, call.rows - 1),
    for_kernels=_for_kernels,
)


def default_dtype(weight: PackedWeight) -> torch.dtype:
    return torch.bfloat16 if weight.mode == "mxfp4" else weight.factors.dtype


def embedding(ids: Tensor, weight: PackedWeight, dtype: torch.dtype | None = None) -> Tensor:
    """The rows of `weight` [N, K] at `ids` (int32 or int64, of any shape), dequantised to [..., K].

    `dtype` is bf16, fp16 or fp32. The default is that of the scales, or bf16 for mxfp4. An id outside the table
    raises on the CPU, and gives a row of NaN on a GPU (FUSEWRIGHT_CHECK=1 raises there too).
    """
    checks.tensors(ids=ids)
    check_weight("weight", weight, "N", "K")
    dtype = default_dtype(weight) if dtype is None else dtype
    checks.option("dtype", dtype, checks.FLOAT_DTYPES)
    rows, columns = weight.shape
    call = EmbeddingCall(ids=ids, codes=weight.codes, factors=weight.factors, rows=rows, columns=columns, dtype=dtype)
    return _embedding(call)[0]
