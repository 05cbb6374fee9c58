"""Models that the fused step does not know, against their own forward on each whole text."""

import pytest
import torch

from fusewright import models

transformers = pytest.importorskip("transformers")

SIZES = dict(
    vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=2, initializer_range=0.3, pad_token_id=0, bos_token_id=1, eos_token_id=None,
    tie_word_embeddings=False,
)  # fmt: skip
LONG_ROPE = dict(rope_type="longrope", rope_theta=100.0, short_factor=[1.0] * 16, long_factor=[6.0] * 16)
# The prompts have 9, 1 and 14 tokens, so one crosses the switch at 11, and the others stay on either side of it.
MODELS = {
    "mamba": dict(state_size=4),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "rwkv": {},
    "xlstm": dict(hidden_size=128, num_heads=2, qk_dim_factor=1.0),
    "recurrent_gemma": dict(num_hidden_layers=3, lru_width=64),
    "bart": dict(decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=64, init_std=0.3),
    "roberta": dict(is_decoder=True),
    "gpt_neox": dict(is_decoder=False),
    "bloom": {},
    "mistral": dict(sliding_window=4),
    "llama4_text": dict(head_dim=16, attention_chunk_size=6, num_local_experts=2, intermediate_size_mlp=32),
    "phi3": dict(max_position_embeddings=66, original_max_position_embeddings=11, rope_parameters=LONG_ROPE),
    "llama": dict(max_position_embeddings=66, rope_parameters=LONG_ROPE | dict(original_max_position_embeddings=11)),
}  # fmt: skip


def build(name, device, **settings):
    config = transformers.AutoConfig.for_model(name, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


@pytest.mark.parametrize("name", MODELS)
def test_each_request_gets_the_tokens_of_its_own_text(prompts, own_logits, device, name):
    model = build(name, device, **MODELS[name])
    prompts.append(prompts[0].flip(0))
    for prompt, tokens in zip(prompts, models.generate(model, prompts, max_new_tokens=5).tokens, strict=True):
        for count, token in enumerate(tokens):
            logits = own_logits(model, torch.tensor([*prompt.tolist(), *tokens[:count]]))[-1]
            assert len(tokens) == 5 and logits.max() - logits[token] <= 1e-3 * logits.std()


@pytest.mark.parametrize(
    ("name", "settings"), [("xlnet", dict(d_model=64, n_head=2, d_head=32, d_inner=64)), ("xlm", dict(init_std=0.3))]
)
def test_models_that_predict_at_an_added_token(prompts, device, name, settings):
    model = build(name, device, **settings)
    alone = [model.generate(prompt[None].to(device), max_new_tokens=6)[0, -6:].tolist() for prompt in prompts]
    assert models.generate(model, prompts, max_new_tokens=6, stop_tokens=()).tokens == alone


@pytest.mark.parametrize("name", ["bert", "roberta", "electra", "roformer"])
def test_an_encoder_is_refused(prompts, device, name):
    with pytest.raises(ValueError, match="is not causal.*is_decoder=True"):
        models.generate(build(name, device), prompts, max_new_tokens=2)


def test_a_dynamic_rope_follows_each_requests_length(prompts, device):
    def fresh():
        torch.manual_seed(0)
        rope = dict(rope_type="dynamic", factor=8.0, rope_theta=100.0)
        return build("llama", device, max_position_embeddings=4, rope_parameters=rope)

    alone = [fresh().generate(prompt[None].to(device), max_new_tokens=6)[0, -6:].tolist() for prompt in prompts]
    assert models.generate(fresh(), prompts, max_new_tokens=6).tokens == alone


@pytest.mark.parametrize(
    ("name", "setting", "reason"),
    [
        ("llama", dict(attention_chunk_size=4), "attention_chunk_size"),
        ("deepseek_v3", dict(sliding_window=4), "window of 4"),
        ("llama", dict(is_causal=False), "is_causal"),
    ],
)
def test_settings_that_the_fused_step_lacks(tiny, prompts, device, name, setting, reason):
    model = tiny(name, bits=None, **setting)
    result = models.generate(model, prompts[2], max_new_tokens=4)
    assert reason in result.obstacle and not result.graphed
    assert result.tokens == model.generate(prompts[2][None].to(device), max_new_tokens=4)[:, -4:].tolist()
