"""The router: its checks, its backward and the public function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.moe.route import reference
from fusewright.runtime import checks
from fusewright.runtime.autograd import Backward, Saved
from fusewright.runtime.operator import Operator
from fusewright.runtime.plan import Output

MAX_EXPERTS = 1024


class RouteCall(NamedTuple):
    logits: Tensor
    bias: Tensor | None
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    group_score: str
    scale: float
    shared_expert: bool

    @property
    def rule(self) -> reference.Rule:
        return reference.Rule(*(getattr(self, name) for name in reference.Rule._fields))


def outputs(call: RouteCall) -> list[Output]:
    """The weights come first, since `opcheck` cannot differentiate an operator whose first result is an int."""
    logits, bias = call.logits, call.bias
    checks.tensor("logits", logits, checks.FLOAT_DTYPES, "tokens", "experts")
    experts = logits.shape[1] - int(call.shared_expert)
    checks.integer("the number of experts in logits", experts, 1, MAX_EXPERTS)
    if experts % call.groups:
        raise ValueError(f"groups is {call.groups}; accepted: a divisor of the number of experts, {experts}")
    checks.integer("top_groups", call.top_groups, 1, call.groups)
    checks.integer("top_k", call.top_k, 1, experts // call.groups * call.top_groups)
    if call.group_score == "top_2" and call.top_groups < call.groups == experts:
        raise ValueError("group_score is 'top_2'; accepted: 'max', since a group has one expert")
    checks.tensor("bias", bias, checks.FLOAT_DTYPES, experts)
    checks.same_device(logits=logits, bias=bias)
    shape = logits.shape[0], call.top_k + int(call.shared_expert)
    return [Output(shape, torch.float32), Output(shape, torch.int32)]


def _to_logits(logits: Tensor, ids: Tensor, gradient: Tensor, rule: reference.Rule) -> Tensor:
    shares = reference.weigh(logits, ids, rule._replace(scale=1.0))
    to_chosen = gradient * rule.scale * shares  # with respect to the logarithm of each score
    total = to_chosen.sum(1, keepdim=True)
    if rule.sums_to_scale:
        to_chosen = to_chosen - shares * total
    to_logits = to_chosen.new_zeros(logits.shape).scatter(1, ids.long(), to_chosen)
    if rule.scoring == "sigmoid":
        to_logits = to_logits * (-logits.float()).sigmoid()
    elif not rule.sums_to_scale:
        to_logits = to_logits - logits.float().softmax(1) * total
    return to_logits


def _backward(saved: Saved[RouteCall], gradients: Sequence[Any]) -> dict[str, Tensor | None]:
    logits, rule, ids, (gradient, *_) = saved.call.logits, saved.call.rule, saved.results[0], gradients
    if not rule.shared_expert:
        return {"logits": _to_logits(logits, ids, gradient, rule).to(logits.dtype)}
    routed, last = _to_logits(logits[:, :-1], ids[:, :-1], gradient[:, :-1], rule), logits[:, -1:].float()
    return {"logits": torch.cat((routed, gradient[:, -1:] * last.sigmoid() * (-last).sigmoid()), 1).to(logits.dtype)}


_route = Operator(
    "moe_route",
    RouteCall,
    outputs,
    lambda call: reference.route(call.logits, call.bias, call.rule)[::-1],
    package=__package__,
    label="moe.route",
    results=2,
    backward=Backward(_backward, saves=("logits",), saves_results=(1,), constant_results=(1,)),
)


def route(
    logits: Tensor, top_k: int, *, renormalize: bool = True, scoring: str = "softmax", bias: Tensor | None = None,
    groups: int = 1, top_groups: int | None = None, group_score: str | None = None, scale: float = 1.0,
    shared_expert: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Chooses each token's experts and weighs them, in one launch.

    Args:
        logits: [T, E] in bf16, fp16 or fp32, with any strides. E is at most 1,024.
        renormalize: whether a token's weights are divided by their sum.
        scoring: "softmax" over all experts, "sigmoid", or "top_k_softmax", which chooses by the logits and then takes
            the softmax of the chosen ones.
        bias: [E], added to the scores to choose by. It has no part in the weights, and gets no gradient.
        groups, top_groups: the experts form `groups` equal runs, and only the best `top_groups` are chosen from.
        group_score: a group's merit is its best expert's ("max"), or the sum of its best two ("top_2"). The default
            is "top_2" with a bias, as in DeepSeek-V3, and "max" without, as in DeepSeek-V2.
        scale: multiplies the weights last.
        shared_expert: logits is [T, E + 1], and every token also takes expert E, weighted by the sigmoid of that last
            logit alone. The results then have one more column, for this expert.

    Returns:
        int32 ids [T, top_k], best first, and their fp32 weights. A tie goes to the lower id. NaN counts as the
        largest value, so the ids are always distinct and valid. Gradients flow from the weights to the logits.
    """
    checks.tensors(logits=logits)
    checks.optional_tensors(bias=bias)
    top_groups = groups if top_groups is None else top_groups
    group_score = ("max" if bias is None else "top_2") if group_score is None else group_score
    for name, count in (("top_k", top_k), ("groups", groups), ("top_groups", top_groups)):
        checks.integer(name, count, 1)
    checks.option("renormalize", renormalize, (True, False))
    checks.option("shared_expert", shared_expert, (True, False))
    checks.option("scoring", scoring, reference.SCORINGS)
    checks.option("group_score", group_score, reference.GROUP_SCORES)
    checks.number("scale", scale)
    weights, expert_ids = _route(RouteCall(
        logits=logits, bias=bias.detach() if bias is not None and bias.requires_grad else bias,
        top_k=top_k, scoring=scoring, renormalize=bool(renormalize), scale=float(scale),
        groups=groups, top_groups=top_groups, group_score=group_score, shared_expert=bool(shared_expert),
    ))  # fmt: skip
    return expert_ids, weights
