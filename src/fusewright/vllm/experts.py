"""vLLM's mixture-of-experts layers on `moe.route` and `moe.experts`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from fusewright import moe
from fusewright.models import layers
from fusewright.runtime import checks
from fusewright.vllm import cutting, versions, warming
from fusewright.vllm.cutting import Matrix

__all__ = ["ExpertsMethod", "RoutedExperts", "Tables", "fill", "take_over_routing", "work"]

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swigluoai": "clamped_swiglu"}


class Tables(NamedTuple):
    """Some experts of one layer: weights [E, N, K], and any biases [E, N]."""

    gate: Matrix
    up: Matrix
    down: Matrix
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class ExpertsMethod(versions.ExpertsMethodDefaults, FusedMoEMethodBase):
    """`fill` gives it its layer's experts, which are no parameters of vLLM's."""

    experts: Callable[..., Tensor]

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        checks.option("the experts' activation", layer.activation.value, ACTIVATIONS)
        checks.option("apply_router_weight_on_input", layer.apply_router_weight_on_input, (False,))

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared_experts: Any) -> Tensor:
        return self.experts(x, expert_ids=topk_ids, weights=topk_weights, expert_map=layer.expert_map)


def share_of(tables: Tables, rank: int, ranks: int) -> Tables:
    """One rank's part of each expert under tensor parallelism. The ranks' outputs sum to the expert's.

    Ranks get whole groups of the down projection, so their shares may differ by one group.
    """
    group = cutting.group_size(tables.down)
    groups = cutting.width(tables.down) // group
    start, stop = (groups * each // ranks * group for each in (rank, rank + 1))
    stop, is_spare = max(stop, start + group), start == stop
    gate, up = (cutting.rows(table, slice(start, stop)) for table in (tables.gate, tables.up))
    gate_bias, up_bias = (None if bias is None else bias[:, start:stop] for bias in (tables.gate_bias, tables.up_bias))
    down = cutting.columns(tables.down, start, stop)
    if is_spare:  # there are more ranks than groups
        down = cutting.zeroed(down)
    down_bias = tables.down_bias if rank == 0 or tables.down_bias is None else torch.zeros_like(tables.down_bias)
    return Tables(gate, up, down, gate_bias, up_bias, down_bias)


def _table(weight: moe.PackedWeight | Tensor, bias: Tensor | None) -> nn.Module:
    return layers.DenseTable(weight, bias) if isinstance(weight, Tensor) else moe.IndexedLinear(weight, bias)


def fill(layer: Any, read: Callable[[Sequence[int]], Tables]) -> None:
    """`read` gives the layer's experts with these ids."""
    places = list(range(layer.global_num_experts)) if layer.expert_map is None else layer.expert_map.tolist()
    held = sorted((expert for expert, place in enumerate(places) if place >= 0), key=places.__getitem__)
    tables = share_of(read(held), layer.moe_config.tp_rank, layer.moe_config.tp_size)
    weights = [cutting.arranged(table) for table in tables[:3]]
    biases = [None if bias is None else bias.clone(memory_format=torch.contiguous_format) for bias in tables[3:]]
    activation = ACTIVATIONS[layer.activation.value]
    if any(isinstance(weight, Tensor) for weight in weights):
        gate, up, down = map(_table, weights, biases)
        layer.quant_method.experts = layers.UnfusedExperts(gate, up, down, activation).requires_grad_(False)
    else:
        named: dict[str, Any] = dict(zip(Tables._fields, (*weights, *biases), strict=True))
        layer.quant_method.experts = functools.partial(moe.experts, **named, activation=activation, keep_fp16=True)


def take_over_routing(runner: Any, rule: Mapping[str, Any] | None) -> Callable[[Tensor], Any] | None:
    """Returns the call that now routes logits by `rule`, the options of `moe.route`. With None, vLLM's router stays."""
    if rule is None:
        return None
    scale = rule.get("scale", 1.0) / runner.routed_scaling_factor  # some models scale the experts' output instead
    bias = runner.routed_experts.e_score_correction_bias
    options = dict(rule, scale=scale, top_k=runner.routed_experts.top_k, bias=bias)
    route: Callable[[Tensor], Any] = functools.partial(moe.route, **options)
    runner.router._compute_routing = lambda hidden_states, router_logits, *rest, **named: route(router_logits)[::-1]
    return route


def work(runners: Sequence[Any], routes: Sequence[Any], like: Tensor, sizes: Sequence[int]) -> warming.Work:
    def step(layer: Any, route: Any, count: int) -> None:
        for dtype in {like.dtype, torch.float32} if route is not None else ():  # models differ
            route(like.new_zeros(count, layer.global_num_experts, dtype=dtype))
        ids, weights = (like.new_zeros(count, layer.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
        layer.quant_method.apply(layer, like.new_empty(count, layer.hidden_size), weights, ids)

    distinct = {}
    for runner, route in zip(runners, routes, strict=True):
        layer = runner.routed_experts
        if isinstance(layer.quant_method.experts, functools.partial):
            kind = warming.format_of([layer.quant_method.experts.keywords, route and route.keywords])
            distinct[kind] = functools.partial(step, layer, route)
    return [(each, sizes) for each in distinct.values()]
