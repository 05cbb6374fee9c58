"""The routing kernel. Importing this needs Triton.

One warp serves a token, so there is no shared memory and no barrier. Merits become integers of the same order,
because a warp finds the largest integer in one instruction.
"""

import triton
import triton.language as tl

from fusewright.device.pdl import pdl_launch_dependents, pdl_wait
from fusewright.moe.route import reference
from fusewright.moe.route.api import RouteCall
from fusewright.runtime.plan import Plan
from fusewright.runtime.sizes import padded
from fusewright.runtime.target import Target

ABSENT = tl.constexpr(-(2**31))  # below the key of -inf
PLACES = tl.constexpr(0xFFF)  # bits that are spare in the key of a 16-bit float
MIN_TOTAL = tl.constexpr(reference.MIN_TOTAL)


@triton.jit
def keys_of(merits):
    """NaN is the largest, and the two zeros are equal."""
    bits = tl.where(merits == 0.0, 0, merits.to(tl.int32, bitcast=True))
    return tl.where(merits != merits, 0x7FFFFFFF, bits ^ ((bits >> 31) & 0x7FFFFFFF))


@triton.jit
def merits_of(keys):
    return (keys ^ ((keys >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def keep_best_groups(keys, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_SCORE: tl.constexpr):
    """keys [padded groups, padded size]. Those outside the best groups become ABSENT."""
    groups = tl.arange(0, keys.shape[0])
    scores = tl.max(keys, 1)
    if GROUP_SCORE == "top_2":
        leads = keys == scores[:, None]
        seconds = tl.where(tl.sum(leads.to(tl.int32), 1) > 1, scores, tl.max(tl.where(leads, ABSENT, keys), 1))
        scores = tl.where(groups < GROUPS, keys_of(merits_of(scores) + merits_of(seconds)), ABSENT)
    if GROUPS <= 32:
        earlier = (scores[None, :] == scores[:, None]) & (groups[None, :] < groups[:, None])
        kept = tl.sum(((scores[None, :] > scores[:, None]) | earlier).to(tl.int32), 1) < TOP_GROUPS
    else:
        for _ in range(TOP_GROUPS):
            scores = tl.where(groups == tl.min(tl.where(scores == tl.max(scores), groups, GROUPS)), ABSENT, scores)
        kept = scores == ABSENT
    return tl.where(kept[:, None], keys, ABSENT)


@triton.jit(do_not_specialize=["scale"])
def route_tokens(
    logits, bias, weights, ids, token_stride, expert_stride, bias_stride, scale,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, SCORING: tl.constexpr, RENORMALIZE: tl.constexpr,
    RANKS_SCORES: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, ALL_GROUPS: tl.constexpr, SPAN: tl.constexpr,
    TOP_GROUPS: tl.constexpr, GROUP_SCORE: tl.constexpr, SHARED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """There are GROUPS groups of SIZE experts, in ALL_GROUPS by SPAN places. SHARED is 1 if another follows them."""
    pdl_launch_dependents(PDL)
    token = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, ALL_GROUPS * SPAN)
    if GROUPS == 1 or SIZE == SPAN:
        experts, present = places, places < GROUPS * SIZE
    else:
        experts, present = places // SPAN * SIZE + places % SPAN, (places // SPAN < GROUPS) & (places % SPAN < SIZE)
    row = logits + token * token_stride
    pdl_wait(PDL)

    merits = tl.load(row + experts.to(tl.int64) * expert_stride, present, other=float("-inf")).to(tl.float32)
    if SCORING == "softmax" and (RANKS_SCORES or not RENORMALIZE):
        peak = merits_of(tl.max(keys_of(merits)))
        powers = tl.exp(merits - peak)
        total = tl.sum(powers)
    if RANKS_SCORES:
        merits = 1.0 / (1.0 + tl.exp(-merits)) if SCORING == "sigmoid" else powers / total
    if bias is not None:
        merits += tl.load(bias + experts.to(tl.int64) * bias_stride, present).to(tl.float32)
    keys = tl.where(present, keys_of(merits), ABSENT)
    if TOP_GROUPS < GROUPS:
        keys = keep_best_groups(tl.reshape(keys, [ALL_GROUPS, SPAN]), GROUPS, TOP_GROUPS, GROUP_SCORE)
        keys = tl.reshape(keys, [ALL_GROUPS * SPAN])

    choices = tl.arange(0, CHOICES)
    chosen = choices * 0
    if logits.dtype.element_ty.primitive_bitwidth == 16 and bias is None and not RANKS_SCORES:
        # With the expert in its spare bits a key is unique, and one reduction finds both.
        keys = (keys | PLACES) - experts
        for choice in range(TOP_K):
            best = tl.max(keys)
            chosen = tl.where(choices == choice, PLACES - (best & PLACES), chosen)
            keys = tl.where(keys == best, ABSENT, keys)
    else:
        for choice in range(TOP_K):
            best = tl.min(tl.where(keys == tl.max(keys), experts, PLACES))
            chosen = tl.where(choices == choice, best, chosen)
            keys = tl.where(experts == best, ABSENT, keys)

    taken, results = choices < TOP_K + SHARED, token * (TOP_K + SHARED) + choices
    if SHARED:
        chosen = tl.where(choices < TOP_K, chosen, GROUPS * SIZE)
    tl.store(ids + results, chosen, taken)
    found = tl.load(row + chosen.to(tl.int64) * expert_stride, taken, other=float("-inf")).to(tl.float32)
    shares = tl.where(choices < TOP_K, found, float("-inf")) if SHARED else found
    if SCORING == "sigmoid":
        shares = 1.0 / (1.0 + tl.exp(-shares))
        if RENORMALIZE:
            shares /= tl.sum(shares) + MIN_TOTAL
    elif RENORMALIZE:
        shares = tl.exp(shares - tl.max(shares))
        shares /= tl.sum(shares)
    else:
        shares = tl.exp(shares - peak) / total
    shares *= scale
    if SHARED:
        shares = tl.where(choices < TOP_K, shares, 1.0 / (1.0 + tl.exp(-found)))
    tl.store(weights + results, shares, taken)


def unsupported(call: RouteCall, target: Target) -> str | None:
    return None


def choose(call: RouteCall, target: Target) -> None:
    return None


def build(plan: Plan, call: RouteCall, config: None) -> None:
    logits, bias, rule, (weights, ids), pdl = call.logits, call.bias, call.rule, plan.outputs, plan.target.has_pdl
    groups, top_groups = (rule.groups, rule.top_groups) if rule.top_groups < rule.groups else (1, 1)
    size = (logits.shape[1] - rule.shared_expert) // groups
    plan.launch(
        route_tokens, (len(logits),), num_warps=1, pdl=pdl, PDL=pdl, logits=logits, bias=bias, weights=weights, ids=ids,
        token_stride=logits.stride(0), expert_stride=logits.stride(1),
        bias_stride=0 if bias is None else bias.stride(0),
        TOP_K=rule.top_k, SHARED=int(rule.shared_expert), CHOICES=padded(ids.shape[1]), scale=rule.scale,
        SCORING=rule.scoring, RENORMALIZE=rule.sums_to_scale, RANKS_SCORES=rule.ranks_scores(bias is not None),
        GROUPS=groups, SIZE=size, ALL_GROUPS=padded(groups), SPAN=padded(size),
        TOP_GROUPS=top_groups, GROUP_SCORE=rule.group_score,
    )  # fmt: skip
