"""`experts` and `indexed_mlp`: their results and gradients."""

import pytest
import torch

import fusewright
from fusewright import moe
from fusewright.harness import accuracy, checking
from fusewright.harness.families.moe.trials import MXFP4, Format, Layer
from fusewright.moe.gemm import problem, reference

pytestmark = pytest.mark.usefixtures("poisoned")
MIXED = Format(2, 32), MXFP4, Format(5, 32, torch.float16)
SMALL = dict(tokens=4, experts=2, hidden=64)


@pytest.mark.parametrize(
    "case",
    [
        Layer(MIXED, experts=2, inner=96, dtype=torch.float16, activation="gelu", biased=True, mapped=True),
        Layer(top_k=None, activation="clamped_swiglu", biased=True, **SMALL),
        Layer(tokens=2, experts=16, hidden=64, mapped=True),
        Layer(tokens=1, top_k=3, hidden=64, activation="gelu_tanh"),
    ],
    ids=["mixed", "indexed_mlp", "ungrouped", "one-token"],
)
def test_results(backend, inputs, case):
    assert checking.attempt(case(inputs))[1].problem is None


@pytest.mark.parametrize(
    "case",
    [
        Layer(MIXED, dtype=torch.float16, biased=True, mapped=True, backward=True, **SMALL),
        Layer(top_k=None, backward=True, **SMALL),
    ],
    ids=["experts", "indexed_mlp"],
)
def test_gradients(backend, inputs, case):
    assert checking.attempt(case(inputs))[1].problem is None


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_each_activations_gradient_in_fp32(inputs, activation):
    case = Layer(dtype=torch.float32, activation=activation, biased=True, mapped=True, backward=True)
    assert checking.attempt(case(inputs))[1].problem is None


def test_the_reference_matches_transformers():
    transformers = pytest.importorskip("transformers")
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    sizes = dict(hidden_size=64, intermediate_size=32, num_local_experts=3, experts_implementation="eager")
    theirs = GptOssExperts(transformers.GptOssConfig(**sizes)).requires_grad_(False)
    gate, up, down = (moe.PackedWeight.quantize(torch.randn(3, *s), 4, 32) for s in ((32, 64), (32, 64), (64, 32)))
    theirs.gate_up_proj.copy_(torch.stack([gate.dequantize().mT, up.dequantize().mT], -1).flatten(-2))
    theirs.down_proj.copy_(down.dequantize().mT)
    both, down_bias = theirs.gate_up_proj_bias.normal_(), theirs.down_proj_bias.normal_()
    x, ids, weights = torch.randn(6, 64), torch.rand(6, 3).topk(2).indices, torch.rand(6, 2)
    biases = dict(gate_bias=both[:, ::2], up_bias=both[:, 1::2], down_bias=down_bias)
    ours = moe.experts(x, gate, up, down, ids, weights, activation="clamped_swiglu", **biases)
    assert accuracy.relative_error(ours, theirs(x, ids, weights)).max() <= accuracy.SINGLE_PRECISION


@pytest.mark.parametrize("tokens", [1, 3])
def test_sentinels_add_nothing_and_repeats_count_twice(backend, make_layer, tokens):
    layer = make_layer(hidden=64)
    x, ids, weights = layer.batch(tokens, 5)
    ids[:], weights[:, [0, 2, 4]] = torch.tensor([3, 1, -1, 1, 2**32]), torch.nan
    ids[2:] = -1
    out = moe.experts(x, *layer.matrices, ids, weights)
    layer.assert_right(out[:2], x[:2], ids[:2, 1:2], weights[:2, 1:2] + weights[:2, 3:4])
    assert not out[2:].any()


def test_one_bad_token_leaves_the_others(backend, make_layer):
    layer = make_layer(experts=1, hidden=64)
    x, ids, weights = layer.batch(4)
    x[0, 3], weights[2, 0] = torch.nan, torch.inf
    out = moe.experts(x, *layer.matrices, ids, weights, activation="clamped_swiglu")
    clean = moe.experts(x.nan_to_num(), *layer.matrices, ids, weights.clamp(max=1), activation="clamped_swiglu")
    assert out[0].isnan().all() and torch.equal(out[1::2], clean[1::2])


def test_fp16_survives_large_inner_values_and_a_late_weight(backend, make_layer):
    layer = make_layer(experts=1, hidden=64)
    x, ids, weights = layer.batch(2, 1, torch.float16)
    x, weights = x * 400, weights * 0.01
    assert layer.exact(x, ids, weights).abs().max() > 1e3
    layer.assert_right(moe.experts(x, *layer.matrices, ids, weights), x, ids, weights)


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_keep_fp16_gives_fp16s_precision(backend, make_layer, tokens):
    """With bf16 between the kernels, the error is about 3e-3. The CPU's kernel has no other precision."""
    layer = make_layer(experts=2)
    x, ids, weights = layer.batch(tokens, 2, torch.float16)
    out = moe.Experts(*layer.matrices, keep_fp16=True)(x, ids, weights)
    limit = accuracy.CHAIN if backend == "cpu" else 2 * torch.finfo(torch.float16).eps
    assert accuracy.relative_error(out, layer.exact(x, ids, weights)).max() <= limit


def test_views_give_the_bits_of_their_copies(backend, make_layer):
    layer = make_layer(experts=1, hidden=64)
    x, ids, weights = layer.batch(3)
    bias, expert_map = layer.inputs.normal(1, 128)[:, ::2], ids.new_zeros(1).expand(4)
    out = moe.experts(x, *layer.matrices, ids, weights, up_bias=bias.contiguous())
    unaligned = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    strided = ids.T.contiguous().T, weights.repeat_interleave(2, 1)[:, ::2]
    for view in x.T.contiguous().T, unaligned, torch.cat([x, x[:, :3]], 1)[:, :64]:
        assert torch.equal(moe.experts(view, *layer.matrices, *strided, up_bias=bias, expert_map=expert_map), out)
    expanded = x[:1].expand(3, -1)
    layer.assert_right(moe.experts(expanded, *layer.matrices, ids, weights), expanded, ids, weights)


@pytest.mark.parametrize("tokens, top_k", [(0, 2), (3, 0), (1, 0)])
def test_nothing_to_do(backend, layer, tokens, top_k):
    x, ids, weights = layer.batch(tokens, top_k)
    out = moe.experts(x.requires_grad_(), *layer.matrices, ids, weights.requires_grad_())
    out.sum().backward()
    assert out.shape == x.shape and not out.any() and not x.grad.any() and weights.grad.shape == ids.shape


def test_shards_add_up_to_the_layer(backend, make_layer):
    layer = make_layer(experts=2, hidden=64)
    x, ids, weights = layer.batch(3)
    maps = torch.tensor([[0, -1], [-1, 0]], device=x.device)
    shards = [[matrix[rank : rank + 1] for matrix in layer.matrices] for rank in range(2)]
    outs = [moe.experts(x, *shard, ids, weights, expert_map=own) for shard, own in zip(shards, maps, strict=True)]
    layer.assert_right(outs[0] + outs[1], x, ids, weights)


def test_grouping_is_skipped_where_it_would_not_pay():
    def schedule(tokens, top_k, experts):
        return problem.choose_schedule(problem.Routing(tokens, top_k, experts, True, experts))

    assert schedule(1, 2, 8) == schedule(4, 8, 128) == "per_pair"
    assert schedule(2, 2, 8) == schedule(5, 8, 512) == "grouped"


def test_a_low_rank_adapter_learns_through_router_and_experts(make_layer):
    layer = make_layer(experts=4, hidden=64)
    x, router = layer.inputs.normal(64, 64), layer.inputs.normal(4, 64, std=0.1)

    def model(left, right):
        hidden = x + x @ left @ right
        return moe.experts(hidden, *layer.matrices, *moe.route(hidden @ router.T, 4))

    left, right = layer.inputs.normal(64, 2, std=0.1), x.new_zeros(2, 64, requires_grad=True)
    target, optimizer, losses = model(left, layer.inputs.normal(2, 64, std=0.2)), torch.optim.Adam([right], 0.05), []
    with fusewright.trace() as calls:
        for _ in range(20):
            losses.append((model(left, right) - target).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0] / 10 and {"moe.route", "moe.experts"} <= {call.operator for call in calls}
