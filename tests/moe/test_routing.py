import pytest
import torch

from fusewright import moe
from fusewright.harness import accuracy, checking
from fusewright.harness.families.moe.trials import Router
from fusewright.moe.route import reference
from fusewright.moe.route.reference import Rule

pytestmark = pytest.mark.usefixtures("poisoned")
DEEPSEEK = dict(n_routed_experts=24, n_group=4, topk_group=2, routed_scaling_factor=2.5)
GROUPED = dict(groups=4, top_groups=2, scale=2.5)
MODELS = [
    ("qwen3_moe.Qwen3MoeTopKRouter", dict(num_experts=24, norm_topk_prob=True), {}),
    ("qwen3_moe.Qwen3MoeTopKRouter", dict(num_experts=24, norm_topk_prob=False), dict(renormalize=False)),
    ("granitemoe.GraniteMoeTopKRouter", dict(num_local_experts=24), dict(scoring="top_k_softmax")),
    ("gpt_oss.GptOssTopKRouter", dict(num_local_experts=24), dict(scoring="top_k_softmax", renormalize=False)),
    ("deepseek_v2.DeepseekV2TopkRouter", dict(DEEPSEEK, topk_method="greedy"), dict(renormalize=False, scale=2.5)),
    (
        "deepseek_v2.DeepseekV2TopkRouter",
        dict(DEEPSEEK, topk_method="group_limited_greedy"),
        dict(GROUPED, renormalize=False),
    ),
    ("deepseek_v3.DeepseekV3TopkRouter", dict(DEEPSEEK, norm_topk_prob=True), dict(GROUPED, scoring="sigmoid")),
]


@pytest.mark.parametrize("name, settings, options", MODELS, ids=[name.split(".")[0] for name, *_ in MODELS])
def test_it_routes_as_transformers_does(single_kernel_backend, device, name, settings, options):
    family, router = name.split(".")
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = getattr(module, router[: router.index("Top")] + "Config")(
        hidden_size=128, num_experts_per_tok=4, **settings
    )
    theirs = getattr(module, router)(config).requires_grad_(False)
    for tensor in *theirs.parameters(), *theirs.buffers():
        tensor.normal_(std=0.15)
    results = theirs.to(device)(torch.randn(5, 128, device=device))
    logits, weights, ids = results if results[0].is_floating_point() else results[::-1]  # Granite, in 5.17

    our_ids, our_weights = moe.route(logits, 4, bias=getattr(theirs, "e_score_correction_bias", None), **options)
    ours, wanted = (
        torch.zeros_like(logits).scatter(1, i.long(), w) for i, w in [(our_ids, our_weights), (ids, weights)]
    )
    assert accuracy.relative_error(ours, wanted).max() <= accuracy.SINGLE_PRECISION


ROUTERS = {
    "one": Router(1, Rule(1)),
    "all": Router(7, Rule(7, "sigmoid", False), torch.float16),
    "most": Router(1024, Rule(3, "softmax", False)),
    "biased-softmax": Router(33, Rule(3), torch.float16, biased=True),
    "biased-logits": Router(33, Rule(3, "top_k_softmax"), biased=True),
    "odd-groups": Router(15, Rule(6, "softmax", True, 5, 2)),
    "odd-pairs": Router(15, Rule(4, "softmax", True, 3, 2, "top_2")),
    "shared": Router(16, Rule(4, "softmax", False, 5, 2, scale=2.5, shared_expert=True)),
    "many-groups": Router(66, Rule(3, "sigmoid", True, 33, 2, "top_2"), torch.float32, biased=True),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_options_and_odd_sizes(single_kernel_backend, inputs, name):
    assert checking.attempt(ROUTERS[name](inputs))[1].problem is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("groups", [{}, dict(groups=3, top_groups=2)], ids=["plain", "grouped"])
def test_ties_and_bad_rows(single_kernel_backend, device, dtype, groups):
    logits = torch.tensor([[-0.0, 0.0] * 3, [torch.nan] * 6, [-torch.inf] * 6, [1, 2, -3, -3, 2, -torch.nan]])
    ids, weights = moe.route(logits.to(device, dtype), 3, **groups)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [0, 1, 2], [5, 1, 4]]
    torch.testing.assert_close(weights[0], torch.full_like(weights[0], 1 / 3))
    assert weights[1:].isnan().all()


def test_a_nan_row_under_deepseek_v3s_rule(single_kernel_backend, device):
    logits, bias = torch.full((1, 12), torch.nan, device=device), torch.randn(12, device=device)
    assert moe.route(logits, 5, scoring="sigmoid", bias=bias, groups=4, top_groups=2)[0].tolist() == [[0, 1, 2, 3, 4]]


def test_large_logits_keep_their_order(single_kernel_backend, device):
    ids, weights = moe.route(torch.tensor([[200.0, -300, 400, 30]], device=device), 3, scoring="sigmoid")
    assert ids.tolist() == [[2, 0, 3]] and weights.isfinite().all()


def test_views_and_no_tokens(single_kernel_backend, inputs):
    logits, bias = inputs.normal(9, 4).T[::2], inputs.normal(18)[::2]
    for found, wanted in zip(
        *(moe.route(x, 2, bias=b) for x, b in [(logits, bias), (logits.clone(), bias.clone())]), strict=True
    ):
        assert torch.equal(found, wanted) and found.is_contiguous()
    assert [result.shape for result in moe.route(logits[:0], 2)] == [(0, 2), (0, 2)]


@pytest.mark.parametrize("scoring", reference.SCORINGS)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_gradient(inputs, scoring, renormalize, shared):
    rule, upstream = Rule(3, scoring, renormalize, 2, 1, scale=2.5, shared_expert=shared), inputs.normal(4, 3 + shared)
    logits, bias = inputs.normal(4, 10 + shared).requires_grad_(), inputs.normal(10).requires_grad_()
    moe.route(logits, bias=bias, **rule._asdict())[1].backward(upstream)
    exact = logits.detach().double().requires_grad_()
    reference.route(exact, bias, rule)[1].backward(upstream.double())
    assert accuracy.relative_error(logits.grad, exact.grad).max() <= accuracy.SINGLE_PRECISION and bias.grad is None


@pytest.mark.parametrize(
    "shape, top_k, options, error, message",
    [
        ((8,), 2, {}, ValueError, "logits has shape"),
        ((1, 1025), 2, {}, ValueError, "experts in logits is 1025"),
        ((1, 8), 9, {}, ValueError, "top_k is 9; accepted: 1 to 8"),
        ((1, 8), 0, {}, ValueError, "top_k is 0"),
        ((1, 8), 2.0, {}, TypeError, "top_k is a float"),
        ((1, 8), 3, dict(groups=4, top_groups=1), ValueError, "top_k is 3; accepted: 1 to 2"),
        ((1, 8), 2, dict(groups=3), ValueError, "groups is 3"),
        ((1, 8), 2, dict(groups=2, top_groups=3), ValueError, "top_groups is 3"),
        ((1, 8), 2, dict(groups=8, top_groups=4, group_score="top_2"), ValueError, "a group has one expert"),
        ((1, 8), 2, dict(scoring="tanh"), ValueError, "scoring is 'tanh'"),
        ((1, 8), 2, dict(scale="2"), TypeError, "scale is a str"),
        ((1, 8), 2, dict(bias=torch.zeros(7)), ValueError, "bias has shape"),
    ],
)
def test_bad_input_is_named(shape, top_k, options, error, message):
    with pytest.raises(error, match=message):
        moe.route(torch.zeros(shape), top_k, **options)
