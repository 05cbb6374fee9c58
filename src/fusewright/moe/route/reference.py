"""Routing in plain PyTorch: the specification."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SCORINGS = ("softmax", "sigmoid", "top_k_softmax")
GROUP_SCORES = ("max", "top_2")
MIN_TOTAL = 1e-20  # added to a sum of sigmoids, as DeepSeek-V3 does


class Rule(NamedTuple):
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    group_score: str = "max"
    scale: float = 1.0
    shared_expert: bool = False

    @property
    def sums_to_scale(self) -> bool:
        return self.renormalize or self.scoring == "top_k_softmax"

    def ranks_scores(self, biased: bool) -> bool:
        """Otherwise the logits are ranked: their order is the same, and rounding makes no ties among them."""
        summed = self.top_groups < self.groups and self.group_score == "top_2"
        return self.scoring != "top_k_softmax" and (biased or summed)


def _best_first(values: Tensor) -> Tensor:
    """NaN comes first, and equal values keep their order."""
    values = values.where(values == values, torch.nan)  # on a GPU, a NaN with its sign bit set would come last
    return values.argsort(dim=-1, descending=True, stable=True)


def choose(logits: Tensor, bias: Tensor | None, rule: Rule) -> Tensor:
    merits = logits.float()
    if rule.ranks_scores(bias is not None):
        merits = merits.sigmoid() if rule.scoring == "sigmoid" else merits.softmax(-1)
    if bias is not None:
        merits = merits + bias.float()
    order = _best_first(merits)
    if rule.top_groups < rule.groups:
        size = logits.shape[1] // rule.groups
        leaders = merits.unflatten(1, (rule.groups, size)).topk(2 if rule.group_score == "top_2" else 1).values
        admitted = _best_first(leaders.sum(-1)).argsort(-1) < rule.top_groups
        order = order.gather(1, _best_first(admitted.gather(1, order // size).float()))
    return order[:, : rule.top_k].to(torch.int32, memory_format=torch.contiguous_format)


def weigh(logits: Tensor, expert_ids: Tensor, rule: Rule) -> Tensor:
    """In fp32, or fp64 for fp64 logits."""
    logits, places = logits.to(torch.promote_types(logits.dtype, torch.float32)), expert_ids.long()
    if rule.scoring == "sigmoid":
        weights = logits.gather(1, places).sigmoid()
        weights = weights / (weights.sum(1, keepdim=True) + MIN_TOTAL) if rule.renormalize else weights
    else:
        weights = logits.gather(1, places).softmax(1) if rule.sums_to_scale else logits.softmax(1).gather(1, places)
    return weights * rule.scale


def route(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    if rule.shared_expert:
        ids, weights = route(logits[:, :-1], bias, rule._replace(shared_expert=False))
        ids = functional.pad(ids, (0, 1), value=logits.shape[1] - 1)
        return ids, torch.cat((weights, logits[:, -1:].to(weights.dtype).sigmoid()), 1)
    expert_ids = choose(logits, bias, rule)
    return expert_ids, weigh(logits, expert_ids, rule)
