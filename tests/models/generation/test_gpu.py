"""Two layers of the benchmark's models at full width, so that the kernels are those that it compiles."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fusewright
from fusewright import models

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def script():
    pytest.importorskip("transformers")
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "generation.py")))


def sharpen(model):
    """With even attention, the history would hardly show in the logits."""
    for attention in (layer.self_attn for layer in model.model.layers):
        if hasattr(attention, "q_norm"):
            attention.q_norm.weight.data *= 3
        else:
            (attention.q_proj.factors if hasattr(attention.q_proj, "factors") else attention.q_proj.weight.data).mul_(4)
    return model


@pytest.fixture(scope="module", params=["qwen3-30b", "v2-lite", "v2-lite-batch"])
def case(request, script):
    torch.manual_seed(0)
    row = script.two_layers(script.ROWS[request.param])
    ids = torch.randint(1, row.sizes["vocab_size"], (row.batch, row.context), device="cuda")
    return sharpen(script.packed_model(row, ids.device)), row, ids


def test_a_replayed_step_agrees_with_the_forward(script, case):
    figures = script.examine(*case, False)
    assert figures["logit_gap"] <= min(script.MAX_GAP, figures["logit_gap_to_another_history"] / 4), figures


@pytest.mark.parametrize(
    "options",
    [{}, dict(temperature=0.8, top_k=500, top_p=0.9, seed=1), dict(min_p=0.05, repetition_penalty=1.3, seed=1)],
)
def test_a_graph_gives_the_tokens_of_plain_launches(case, options):
    model, row, ids = case
    options = options | dict(max_new_tokens=12, cache=row.cache)
    graphed, plain = (models.generate(model, ids, graph=graph, **options) for graph in (True, False))
    assert graphed.graphed and not plain.graphed and graphed.tokens == plain.tokens
    stop = plain.tokens[0][6]
    stopped = models.generate(model, ids, stop_tokens=stop, **options).tokens[0]
    assert stopped == plain.tokens[0][: plain.tokens[0].index(stop) + 1]


def test_the_models_own_forward_in_a_graph(tiny, prompts, assert_greedy):
    model = tiny("qwen3_next", bits=None, hidden_act="gelu")
    result = models.generate(model, prompts, max_new_tokens=6)
    assert result.graphed and result.obstacle
    assert_greedy(model, result, 6)


def test_a_patched_layer_with_left_padding(script, monkeypatch):
    monkeypatch.setattr("fusewright.models.patching.thresholds.MIN_CACHED_TOKENS", 0)
    row = script.ROWS["v2-lite"]
    stock = sharpen(script.stock_model(row._replace(sizes=row.sizes | dict(num_hidden_layers=1)), "cuda"))
    models.patch(patched := copy.deepcopy(stock))
    ids = torch.randint(1, 1000, (2, 80), device="cuda")
    mask = (torch.arange(80) >= torch.tensor([[0], [70]])).long().cuda()
    options = dict(attention_mask=mask, max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    options |= dict(prefix_allowed_tokens_fn=lambda row, so_far: [5])  # or a near tie could part the two runs
    with fusewright.trace() as calls:
        ours, theirs = (model.generate(ids, **options).logits[1] for model in (patched, stock))
    assert [call.operator for call in calls].count("mla.decode") == 1
    assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() <= 2e-2  # each side has bf16's error
