"""Tiny models with peaked softmaxes. They share their sizes, so that a GPU compiles few kernels."""

import copy
import functools

import pytest
import torch

from fusewright import moe
from fusewright.models.checkpoints.api import build

COMMON = dict(
    vocab_size=96, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=32, max_position_embeddings=512, eos_token_id=None, pad_token_id=0,
)  # fmt: skip
QWEN = dict(num_experts=4, num_experts_per_tok=4, moe_intermediate_size=128)
MIXTRAL = dict(num_local_experts=4, num_experts_per_tok=4)
DEEPSEEK = dict(
    n_routed_experts=4, num_experts_per_tok=4, moe_intermediate_size=128, n_shared_experts=1, first_k_dense_replace=1,
    kv_lora_rank=256, qk_nope_head_dim=32, qk_rope_head_dim=32, v_head_dim=32, num_key_value_heads=4, n_group=1,
    topk_group=1, routed_scaling_factor=1.5,
    rope_parameters=dict(
        rope_type="yarn", factor=8.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=0.7,
        rope_theta=100.0,
    ),
)  # fmt: skip
# Every token takes every expert, by its own weights: a near tie in a choice would hide any error of rounding's size.
SETTINGS = {
    "llama": dict(attention_bias=True, mlp_bias=True),
    "qwen3": dict(tie_word_embeddings=True),
    "qwen3_moe": QWEN | dict(mlp_only_layers=[0]),
    "qwen3_next": QWEN | dict(
        full_attention_interval=2, shared_expert_intermediate_size=128, linear_num_value_heads=4,
        linear_num_key_heads=2, linear_key_head_dim=32, linear_value_head_dim=32,
    ),
    "mixtral": MIXTRAL,
    "granitemoe": MIXTRAL | dict(
        logits_scaling=6.0, attention_multiplier=0.1, embedding_multiplier=12.0, residual_multiplier=0.6
    ),
    "deepseek_v2": DEEPSEEK | dict(q_lora_rank=None),
    "deepseek_v3": DEEPSEEK | dict(q_lora_rank=128),
}  # fmt: skip
SLIDING = dict(sliding_window=70, layer_types=["sliding_attention", "full_attention"])
OTHERS = {
    "gemma3_text": SLIDING | dict(query_pre_attn_scalar=200),
    "gemma4_text": SLIDING | dict(
        num_hidden_layers=4, layer_types=2 * SLIDING["layer_types"], num_kv_shared_layers=2, global_head_dim=512,
        hidden_size_per_layer_input=32, vocab_size_per_layer_input=96, attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "gpt_oss": SLIDING | MIXTRAL,
    "qwen3_5_moe_text": SETTINGS["qwen3_next"],
}  # fmt: skip


@pytest.fixture(params=SETTINGS)
def model_type(request):
    return request.param


@pytest.fixture
def tiny(device):
    transformers = pytest.importorskip("transformers")

    def fill(bits, slot):
        dense = torch.randn(slot.shape)
        dense = 1 + dense / 8 if dense.dim() == 1 and "bias" not in slot.name else dense / slot.shape[-1] ** 0.5
        dense = dense.to(slot.dtype)
        return moe.PackedWeight.quantize(dense, bits) if bits and slot.packable else dense

    def make(name, bits=4, dtype=torch.float16, **changes):
        settings = copy.deepcopy((SETTINGS | OTHERS)[name])
        config = transformers.AutoConfig.for_model(name, **COMMON | settings | changes)
        return build(config, functools.partial(fill, bits), device=device, dtype=dtype)

    return make


@pytest.fixture
def prompts():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(1, 96, (length,), generator=generator) for length in (9, 1, 14)]


@pytest.fixture
def own_logits():
    """From the model's forward on one whole sequence, with no cache."""
    return torch.no_grad()(lambda model, ids: model(ids[None].to(model.device), use_cache=False).logits[0].float())


@pytest.fixture
def assert_greedy(prompts, own_logits):
    """Each token must be the forward's likeliest, or tie with it within rounding."""

    def check(model, result, count):
        for prompt, tokens in zip(prompts, result.tokens, strict=True):
            logits = own_logits(model, torch.cat([prompt, torch.tensor(tokens[:-1], dtype=torch.int64)]))[-count:]
            shortfall = logits.amax(1) - logits[range(count), tokens]
            assert len(tokens) == count and (shortfall <= 0.02 * logits.std(1)).all()

    return check
