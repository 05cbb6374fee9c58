"""Each decoder's logits, against the model's forward on the whole sequence."""

import contextlib

import pytest
import torch
from support.graphs import replayed

import fusewright
from fusewright import models
from fusewright.harness import accuracy
from fusewright.models.generation.decoders import make_decoder

STEPS = 3


@pytest.fixture
def fp16_precision(device):
    """The `cpu` backend's packed products have bf16's precision. test_cpu.py has every architecture on it."""
    with fusewright.backend("reference") if device.type == "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def gap(prompts, own_logits, device):
    """The worst relative error of any request's logits, after the prompt and after each step."""

    @torch.no_grad()
    def measure(model, cache="native", replays=False, fused=True):
        decoder, capturable, obstacle = make_decoder(model, len(prompts), 32, cache, True)
        assert (obstacle is None) == fused and (capturable or not replays)
        following = torch.randint(96, (len(prompts), STEPS)).to(device)  # the same on every device
        logits, tokens = decoder.prefill(prompts).clone(), following[:, 0].clone()
        found = [logits.clone()]

        def step():
            logits.copy_(decoder.step(tokens))

        advance = replayed(step, device) if replays else step
        for column in following.T:
            tokens.copy_(column)
            advance()
            found.append(logits.clone())
        pairs = zip(prompts, following.cpu(), strict=True)
        with fusewright.backend("reference"):
            theirs = torch.stack([own_logits(model, torch.cat(pair))[-STEPS - 1 :] for pair in pairs], 1)
        return ((torch.stack(found) - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max().item()

    return measure


@pytest.mark.usefixtures("fp16_precision")
def test_replayed_steps_of_every_architecture(tiny, gap, model_type):
    assert gap(tiny(model_type), replays=True) <= accuracy.CHAIN


@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3"])
def test_on_dense_weights(tiny, gap, name):
    assert gap(tiny(name, bits=None)) <= accuracy.CHAIN


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v2"])
def test_on_the_portable_kernels(tiny, gap, prompts, name):
    pytest.importorskip("triton")
    del prompts[2:]
    with fusewright.backend("portable"):
        assert gap(tiny(name, bits=None, num_hidden_layers=1, first_k_dense_replace=1)) <= accuracy.CHAIN


@pytest.mark.parametrize(("cache", "most"), [("fp8", 0.15), ("fp8_block", 0.15), ("mxfp4", 0.6)])
def test_a_quantised_cache_costs_only_its_rounding(tiny, gap, cache, most):
    """e4m3 rounds by 3% and e2m1 by 12%, and each of two layers' softmaxes adds to that."""
    assert accuracy.CHAIN < gap(tiny("deepseek_v2"), cache, replays=True) <= most


def test_an_fp8_cache_takes_its_scale_from_the_weights(tiny, gap):
    model = tiny("deepseek_v2", bits=None)
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.weight.data *= 1000
        layer.self_attn.kv_b_proj.weight.data /= 1000
    assert gap(model, "fp8") <= 0.15


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "qwen3_next"])
def test_prefill_in_groups_and_chunks(tiny, gap, prompts, monkeypatch, name):
    monkeypatch.setattr("fusewright.models.generation.forward.PREFILL_TOKENS", 6)
    monkeypatch.setattr("fusewright.models.generation.forward.MIN_CHUNK", 4)
    monkeypatch.setattr("fusewright.models.generation.fused.CPU_CHUNK_TOKENS", 6)
    prompts.insert(1, prompts[0][:3])
    assert gap(tiny(name, bits=None)) <= accuracy.CHAIN
    if name == "qwen3_next":  # an activation that our delta net lacks takes the forward, on a padded batch
        assert gap(tiny(name, bits=None, hidden_act="gelu"), fused=False) <= accuracy.CHAIN


@pytest.mark.usefixtures("fp16_precision")
def test_replayed_steps_of_a_recurrent_models_own_forward(tiny, gap):
    assert gap(tiny("qwen3_next", hidden_act="gelu"), replays=True, fused=False) <= accuracy.CHAIN


def test_a_sliding_window_is_fused(tiny, gap):
    assert gap(tiny("mixtral", sliding_window=4), replays=True) <= accuracy.CHAIN


@pytest.mark.parametrize(
    "changes", [dict(sliding_window=4), dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=100.0))]
)
def test_what_the_fused_step_lacks_takes_the_forward_with_no_graph(tiny, gap, changes):
    model = tiny("mixtral", bits=None, **changes)
    if "sliding_window" in changes:
        model.model.layers = model.model.layers[::-1]
    assert gap(model, fused=False) <= accuracy.CHAIN
    assert not make_decoder(model, 1, 32, "native", True)[1]


def test_a_patch_that_quantises_the_cache_takes_no_static_one(tiny, gap):
    models.patch(model := tiny("deepseek_v2"), mla_cache="fp8")
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    assert accuracy.CHAIN < gap(model, fused=False) <= 0.15


@pytest.mark.usefixtures("fp16_precision")
def test_an_adapter_on_a_projection_is_called(tiny, gap):
    model = tiny("llama")
    layer = model.model.layers[0]
    layer.self_attn.v_proj = torch.nn.Sequential(layer.self_attn.v_proj, torch.nn.Tanh())
    layer.mlp.up_proj = torch.nn.Sequential(layer.mlp.up_proj, torch.nn.Tanh())
    assert gap(model) <= accuracy.CHAIN
