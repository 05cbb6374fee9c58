"""vLLM's linear layers, embeddings and heads on packed weights."""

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
    tables = [layer for layer in layers if type(layer) is VocabParallelEmbedding]
    steps = [functools.partial(multiply, layer) for layer in distinct.values()]
    return [(step, sizes) for step in (*steps, *(functools.partial(look_up, layer) for layer in tables))]
