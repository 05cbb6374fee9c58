"""vLLM's linear layers, embeddings and heads on packed weights."""

import copy
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.utils import set_weight_attrs

from fusewright import moe
from fusewright.runtime.sizes import ceil_div
from fusewright.vllm import cutting, warming
from fusewright.vllm.cutting import Matrix

LAYERS = (LinearBase, VocabParallelEmbedding)
UNPLACED = -1
MAX_LOGITS = 2048  # rows for which a head is warmed: vLLM seldom wants more, and they would take gigabytes


def row_labels(rows: int) -> Tensor:
    """What a layer has for a weight while vLLM loads it: see `placing.py`."""
    return torch.full((rows, 1), UNPLACED, dtype=torch.int64, device="cpu")


class Part:
    """Neighbouring rows of a layer that have one format, with this rank's columns `start` to `stop`.

    Where those cut a group, the part keeps the whole group, and its input is padded with zeros.
    """

    def __init__(self, matrix: Matrix, start: int, stop: int) -> None:
        group = cutting.group_size(matrix)
        first, last = start // group * group, ceil_div(stop, group) * group
        self.weight = cutting.arranged(cutting.columns(matrix, first, last))
        self.padding = start - first, last - stop

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding != (0, 0):
            x = functional.pad(x, self.padding)
        if isinstance(self.weight, Tensor):
            return functional.linear(x, self.weight, bias)
        return moe.linear(x, self.weight, bias)


def parts_of(runs: Sequence[Matrix], start: int, stop: int) -> list[Part]:
    """One part, and so one launch, unless the layer joins matrices of different widths."""
    groups = itertools.groupby(runs, cutting.format_of)
    return [Part(cutting.stacked(list(alike)), start, stop) for _, alike in groups]


class LinearMethod(LinearMethodBase):
    """The loader gives each layer its `parts`."""

    def create_weights(
        self, layer: nn.Module, input_size_per_partition: int, output_partition_sizes: list[int], input_size: int,
        output_size: int, params_dtype: torch.dtype, **attributes: Any,
    ) -> None:  # fmt: skip
        weight = nn.Parameter(row_labels(sum(output_partition_sizes)), requires_grad=False)
        set_weight_attrs(weight, attributes | dict(output_dim=0))
        layer.register_parameter("weight", weight)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not hasattr(layer, "parts"):
            raise ValueError("fusewright did not load these weights; accepted for --load-format: auto, hf, safetensors")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(layer.parts) == 1:
            return layer.parts[0](x, bias)
        out = torch.cat([part(x, None) for part in layer.parts], -1)
        return out if bias is None else out + bias

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        weight = layer.parts[0].weight
        if isinstance(weight, Tensor):
            return functional.embedding(ids, weight)
        return moe.embedding(ids, weight, layer.params_dtype)


class Joined(nn.Module):
    """Layers that vLLM keeps apart, though they have one input, in one launch."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__()
        joined = copy.copy(parts[0])
        joined.weight = moe.PackedWeight.cat([part.weight for part in parts])  # type: ignore[misc]
        self.parts, self.quant_method = [joined], LinearMethod()
        self.sizes = [part.weight.shape[0] for part in parts]

    @classmethod
    def of(cls, *layers: Any) -> "Joined | None":
        """None unless all are packed alike, and have no bias."""
        parts = [part for layer in layers for part in layer.parts]
        if len(parts) > len(layers) or any(layer.bias is not None for layer in layers):
            return None
        kinds = {
            (each.bits, each.group_size, each.mode) if isinstance(each, moe.PackedWeight) else None
            for each in (part.weight for part in parts)
        }
        return cls(parts) if len(kinds) == 1 and None not in kinds else None

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return self.parts[0](x, None).split(self.sizes, -1)


def formats(layer: nn.Module) -> Hashable:
    """Equal for layers that take the same kernels."""
    return tuple(warming.format_of([part.weight, part.padding]) for part in getattr(layer, "parts", ()))


def work(model: nn.Module, like: Tensor, sizes: Sequence[int]) -> warming.Work:
    def multiply(layer: Any, count: int) -> None:
        part, bias = layer.parts[0], getattr(layer, "bias", None)
        x = like.new_empty(count, part.weight.shape[1] - sum(part.padding))
        layer.quant_method.apply(layer, x, None)  # a layer may leave its bias to the caller, or to one rank
        if bias is not None:
            layer.quant_method.apply(layer, x, bias)

    def look_up(layer: Any, count: int) -> None:
        layer.quant_method.embedding(layer, like.new_zeros(count, dtype=torch.int64))

    layers = [layer for layer in model.modules() if isinstance(getattr(layer, "quant_method", None), LinearMethod)]
    distinct = {(formats(layer), getattr(layer, "bias", None) is None): layer for layer in layers}
    few = [size for size in sizes if size <= MAX_LOGITS]
    products: warming.Work = [
        (functools.partial(multiply, layer), few if isinstance(layer, VocabParallelEmbedding) else sizes)
        for layer in distinct.values()
    ]
    tables = [layer for layer in layers if isinstance(layer, VocabParallelEmbedding)]
    return products + [(functools.partial(look_up, layer), sizes) for layer in tables]
