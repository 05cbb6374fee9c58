"""Generation with PEFT's adapters on a packed model, against that model's own forward."""

import pytest
import torch

import fusewright
from fusewright import models
from fusewright.models.generation.decoders import make_decoder


@pytest.fixture
def adapted(tiny):
    peft = pytest.importorskip("peft", "0.22")

    def make(name, target_modules="all-linear", **settings):
        torch.manual_seed(0)
        model = peft.get_peft_model(tiny(name), peft.LoraConfig(r=4, target_modules=target_modules, **settings))
        for path, weight in model.named_parameters():
            if "lora_B" in path:
                assert weight.dtype == torch.float32
                weight.data.normal_(std=0.1)
        return model.eval()

    return make


@pytest.mark.parametrize(
    "name, settings",
    [
        ("llama", dict(lora_dropout=0.5)),
        ("llama", dict(use_dora=True)),
        ("qwen3_next", {}),
        ("deepseek_v2", {}),
    ],
)
def test_the_fused_step_takes_an_fp32_adapter(adapted, prompts, assert_greedy, name, settings):
    model = adapted(name, **settings)
    result = models.generate(model.train(), prompts, max_new_tokens=4)
    assert result.obstacle is None
    assert_greedy(model.eval(), result, 4)
    with model.disable_adapter():
        plain = models.generate(model, prompts, max_new_tokens=4)
        assert plain.obstacle is None and plain.tokens != result.tokens
        assert_greedy(model, plain, 4)


def test_projections_stay_joined(adapted, prompts, own_logits, monkeypatch, device):
    """Also where only some of them have an adapter."""
    monkeypatch.setattr("fusewright.models.generation.decoders.has_kernels", lambda device: True)
    model = adapted("llama", ["q_proj", "v_proj", "up_proj"])
    with torch.no_grad(), fusewright.trace() as calls:
        found = make_decoder(model.get_base_model(), 1, 16, "native", False)[0].prefill([prompts[0]])
    assert sum(call.operator == "moe.linear" for call in calls) == 2 * 4 + 1
    expected = own_logits(model, prompts[0])[-1]
    assert (found[0] - expected).norm() <= 1e-2 * expected.norm()


def test_dora_is_not_absorbed_into_latent_attention(adapted, prompts, assert_greedy):
    result = models.generate(model := adapted("deepseek_v2", ["kv_b_proj"], use_dora=True), prompts, max_new_tokens=2)
    assert "kv_b_proj has an adapter" in result.obstacle
    assert_greedy(model, result, 2)


def test_a_session_sees_an_adapter_change(adapted, prompts):
    model, session = adapted("llama"), models.Session()
    layer = model.base_model.model.model.layers[0].mlp.up_proj

    def reused():
        result = models.generate(model, prompts[2], max_new_tokens=3, session=session)
        assert result.tokens == models.generate(model, prompts[2], max_new_tokens=3, session=False).tokens
        return result.reused_tokens

    reused()
    for change in lambda: layer.scale_layer(9), lambda: layer.lora_B.default.weight.data.neg_(), layer.merge:
        assert reused()
        change()
        assert not reused()
