"""vLLM's Marlin expert layer at 4 bits: its own sort, two GEMMs, activation and sum. It is sm_80 code on every GPU."""

import copy
import dataclasses
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.harness.cases import Contender
from fusewright.harness.families.moe.batches import Batch, latest
from fusewright.harness.inputs import BulkInputs
from fusewright.moe import PackedWeight


class Table(NamedTuple):
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None


def _table(stack: tuple[PackedWeight, ...], with_zero_points: bool) -> Table:
    """Marlin's repacking takes MLX's words, transposed. Its weights are (code - zero point) * scale."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    parts: list[Any] = [(words.view(torch.int32), *factors) for words, *factors in (each.to_mlx() for each in stack)]
    words, scales, biases = (torch.cat(part, 1).mT.contiguous() for part in zip(*parts, strict=True))
    (experts, groups, rows), columns = scales.shape, stack[0].shape[2]
    zero_points = None
    if with_zero_points:
        points = (-biases / scales).int().flatten(0, 1)
        zero_points = marlin_utils.marlin_zero_points(points, experts * groups, rows, 4).view(experts, groups, -1)
    codes = ops.gptq_marlin_moe_repack(words, words.new_empty(experts, 0), columns, rows, 4)
    return Table(codes, marlin_utils.marlin_moe_permute_scales(scales, columns, rows, columns // groups), zero_points)


def _layer(inputs: BulkInputs, matrices: tuple[PackedWeight, ...]) -> tuple[Table, Table]:
    return _table(matrices[:2], True), _table(matrices[2:], True)


def _symmetric_layer(
    inputs: BulkInputs, matrices: tuple[PackedWeight, ...]
) -> tuple[tuple[PackedWeight, ...], tuple[Table, Table]]:
    """The same codes, with every second scale and a zero point of 8."""
    halved = [(words, scales[..., ::2].contiguous()) for words, scales, *_ in (each.to_mlx() for each in matrices)]
    own = tuple(PackedWeight.from_mlx(words, scales, -8 * scales, 4) for words, scales in halved)
    return own, (_table(own[:2], False), _table(own[2:], False))


def _contender(batch: Batch, layer: tuple[Table, Table]) -> Contender:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    kind = scalar_types.uint4b8 if layer[0].zero_points is None else scalar_types.uint4
    workspace = marlin_utils.marlin_make_workspace_new(batch.x.device, 4)

    def add_up(parts: Tensor, out: Tensor, *_: object) -> Tensor:  # quicker than its default, torch.sum
        ops.moe_sum(parts, out)
        return out

    def run(gate_up: Table, down: Table) -> Tensor:
        return fused_marlin_moe(
            batch.x, gate_up.codes, down.codes, None, None, gate_up.scales, down.scales, batch.weights, batch.ids,
            kind.id, w1_zeros=gate_up.zero_points, w2_zeros=down.zero_points, workspace=workspace, moe_sum=add_up,
        )  # fmt: skip

    layers = batch.rotation(layer, sum(matrix.nbytes for matrix in batch.matrices), copy.deepcopy)
    return batch.contender([partial(run, *each) for each in layers])


def with_zero_points(batch: Batch) -> Contender:
    """On the same weights as ours."""
    return _contender(batch, latest(batch.inputs, _layer, batch.matrices))


def symmetric(batch: Batch) -> Contender:
    """In its fastest format, which has a quarter of the bytes of our scales and biases. It is checked on its own."""
    matrices, layer = latest(batch.inputs, _symmetric_layer, batch.matrices)
    return _contender(dataclasses.replace(batch, matrices=matrices), layer)
