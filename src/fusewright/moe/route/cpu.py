"""One token's softmax routing on a CPU. Python does it sooner than the reference's dozen calls of PyTorch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusewright.moe.route import reference
from fusewright.moe.route.api import RouteCall

MAX_EXPERTS = 256


def unsupported(call: RouteCall) -> str | None:
    if call.logits.shape[0] != 1 or call.logits.shape[1] > MAX_EXPERTS:
        return f"it is not one token with up to {MAX_EXPERTS} experts"
    if call.scoring == "sigmoid" or call.bias is not None or call.top_groups < call.groups or call.shared_expert:
        return "it has sigmoids, a bias, groups or a shared expert"
    return None


def build(call: RouteCall) -> Callable[[RouteCall], Sequence[Tensor]]:
    rule = call.rule

    def run(call: RouteCall) -> Sequence[Tensor]:
        (logits,) = call.logits.tolist()
        if not math.isfinite(sum(logits)):
            return reference.route(call.logits, None, rule)[::-1]
        ids = sorted(range(len(logits)), key=logits.__getitem__, reverse=True)[: rule.top_k]
        peak = logits[ids[0]]
        scores = [math.exp(logits[expert] - peak) for expert in ids]
        total = sum(scores) if rule.sums_to_scale else sum(math.exp(logit - peak) for logit in logits)
        weights = [score / total * rule.scale for score in scores]
        return call.logits.new_tensor([weights], dtype=torch.float32), call.logits.new_tensor([ids], dtype=torch.int32)

    return run
