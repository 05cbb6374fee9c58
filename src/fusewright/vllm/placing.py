"""Loading a checkpoint through a vLLM model's own `load_weights`, which knows its names, joins and shards.

vLLM's loaders expect one width in a joined layer, and some of its layers take no quantised weight at all. So they get
no matrix, but a stand-in of its shape whose values label its rows. Where the labels land shows which rows each layer
holds on this rank. Only then is a matrix read, and only if this rank needs it.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from fusewright.vllm import cutting, linear
from fusewright.vllm.cutting import Matrix

ROW_BITS = 32  # a label is (the weight's number + 1) << ROW_BITS | row. vLLM pads a vocabulary with 0


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Matrix]


def _offered(weights: Sequence[Weight]) -> Iterator[tuple[str, Matrix]]:
    for number, (name, shape, read) in enumerate(weights, 1):
        if len(shape) == 2:
            yield name, (torch.arange(shape[0], device="cpu") + (number << ROW_BITS))[:, None].expand(shape)
        else:
            yield name, read()


def _runs(labels: Tensor, weights: Sequence[Weight]) -> list[Matrix]:
    """The rows with these labels, in runs that each come from one matrix."""
    numbers, counts = (labels >> ROW_BITS).unique_consecutive(return_counts=True)
    read = functools.cache(lambda number: weights[number - 1].read())
    runs = []
    for number, run in zip(numbers.tolist(), labels.split(counts.tolist()), strict=True):
        if number:
            runs.append(cutting.rows(read(number), run & (2**ROW_BITS - 1)))
        else:
            runs.append(cutting.zeros(runs[-1], len(run)))
    return runs


def _take_labels(load: Callable[..., Any], parameter: Tensor, loaded: Tensor, *rest: Any, **named: Any) -> Any:
    return load(parameter, loaded[..., :1], *rest, **named)


def _adopt(embedding: Any) -> None:
    """Some models keep the quantisation method from their embedding. The parameter stays, since a head may share it."""
    embedding.quant_method = linear.LinearMethod()
    embedding.weight.requires_grad_(False).data = linear.row_labels(len(embedding.weight))
    vars(embedding.weight).pop("input_dim", None)


@contextlib.contextmanager
def _intercepting(model: nn.Module, layers: dict[str, Any], weights: Sequence[Weight]) -> Iterator[None]:
    """Inside, our layers take labels, and any other matrix, such as a router, gets the values that they stand for."""
    ours = {id(layer.weight) for layer in layers.values()}
    matrices: dict[str, Any] = {name: each for name, each in model.named_parameters() if each.dim() == 2}
    waiting = {id(each): name for name, each in matrices.items() if id(each) not in ours}

    def take_values(load: Callable[..., Any], parameter: Tensor, loaded: Tensor, *rest: Any, **named: Any) -> Any:
        waiting.pop(id(parameter), None)
        if loaded.dtype == torch.int64:
            loaded = torch.cat([cutting.dense(run) for run in _runs(loaded[:, 0], weights)])
        return load(parameter, loaded, *rest, **named)

    def is_wanted(record: logging.LogRecord) -> bool:
        return "torch.int64" not in record.getMessage()  # vLLM warns of each stand-in's dtype

    loads = [(each, getattr(each, "weight_loader", default_weight_loader)) for each in matrices.values()]
    for parameter, load in loads:
        parameter.weight_loader = functools.partial(_take_labels if id(parameter) in ours else take_values, load)
    logger = logging.getLogger("vllm.model_executor.models.utils")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
        for parameter, load in loads:
            parameter.weight_loader = load
    missing = [*waiting.values(), *(name for name, each in layers.items() if (each.weight == linear.UNPLACED).any())]
    if missing:
        raise ValueError(f"vLLM's model has {missing[0]}, for which fusewright reads nothing from the checkpoint")


def _columns(layer: Any) -> tuple[int, int]:
    if isinstance(layer, VocabParallelEmbedding):
        return 0, layer.embedding_dim
    if isinstance(layer, RowParallelLinear):
        return layer.tp_rank * layer.input_size_per_partition, (layer.tp_rank + 1) * layer.input_size_per_partition
    return 0, layer.input_size


def _check_biases(layers: Iterable[Any], weights: Sequence[Weight]) -> None:
    """vLLM skips a bias that its model has no place for, and would give wrong results."""
    names = {each.name for each in weights}
    for layer in (layer for layer in layers if getattr(layer, "bias", None) is None):
        for number in filter(None, (layer.weight >> ROW_BITS).unique().tolist()):
            if (bias := weights[number - 1].name.removesuffix("weight") + "bias") in names:
                raise ValueError(f"the checkpoint has {bias}, and vLLM's model has no bias there")


def load(model: Any, weights: Sequence[Weight], dtype: torch.dtype, device: torch.device) -> None:
    """Fills all of the model but its experts."""
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding):
            _adopt(module)
    methods = ((name, module, getattr(module, "quant_method", None)) for name, module in model.named_modules())
    layers = {name: module for name, module, method in methods if isinstance(method, linear.LinearMethod)}
    with _intercepting(model, layers, weights):
        model.load_weights(_offered(weights))
    _check_biases(layers.values(), weights)

    made: dict[int, list[linear.Part]] = {}  # a tied head shares its embedding's
    for layer in layers.values():
        if id(layer.weight) not in made:
            labels, (start, stop) = layer.weight.data[:, 0], _columns(layer)
            if labels.any():
                runs = _runs(labels, weights)
            else:  # a small vocabulary may leave a rank nothing but padding
                runs = [torch.zeros(len(labels), stop, dtype=dtype, device=device)]
            made[id(layer.weight)] = linear.parts_of(runs, start, stop)
        layer.parts = made[id(layer.weight)]
    for layer in layers.values():  # vLLM reads this parameter's dtype and device
        layer.weight = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
