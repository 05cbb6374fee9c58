"""Whole models at their published sizes, with random weights."""

import copy
import math
from typing import Any

import torch
import transformers
from torch import Tensor

from fusewright import moe
from fusewright.models.checkpoints.api import build
from fusewright.models.checkpoints.skeleton import Slot
from fusewright.moe import layout

QWEN3_30B = dict(
    model_type="qwen3_moe", vocab_size=151_936, hidden_size=2048, intermediate_size=6144, num_hidden_layers=48,
    num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8,
    moe_intermediate_size=768, norm_topk_prob=True, max_position_embeddings=40_960, rope_theta=1e6,
)  # fmt: skip
YARN = dict(type="yarn", factor=40.0, original_max_position_embeddings=4096, mscale=0.707, mscale_all_dim=0.707)
V2_LITE = dict(
    model_type="deepseek_v2", vocab_size=102_400, hidden_size=2048, intermediate_size=10_944, num_hidden_layers=27,
    num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128,
    qk_rope_head_dim=64, v_head_dim=128, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
    moe_intermediate_size=1408, first_k_dense_replace=1, max_position_embeddings=163_840, rope_scaling=YARN,
)  # fmt: skip
LLAMA_8B = dict(
    model_type="llama", vocab_size=128_256, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=131_072, rope_theta=5e5,
)  # fmt: skip
GPT_OSS_20B = dict(
    model_type="gpt_oss", vocab_size=201_088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=24,
    num_attention_heads=64, num_key_value_heads=8, head_dim=64, num_local_experts=32, num_experts_per_tok=4,
    sliding_window=128, max_position_embeddings=131_072,
)  # fmt: skip
GEMMA3_27B = dict(
    model_type="gemma3_text", vocab_size=262_208, hidden_size=5376, intermediate_size=21_504, num_hidden_layers=62,
    num_attention_heads=32, num_key_value_heads=16, head_dim=128, query_pre_attn_scalar=168, sliding_window=1024,
    max_position_embeddings=131_072,
)  # fmt: skip
GLM_FLASH = dict(
    model_type="glm4_moe_lite", vocab_size=154_880, hidden_size=2048, intermediate_size=10_240, num_hidden_layers=47,
    num_attention_heads=20, num_key_value_heads=20, q_lora_rank=768, kv_lora_rank=512, qk_nope_head_dim=192,
    qk_rope_head_dim=64, v_head_dim=256, n_routed_experts=64, n_shared_experts=1, num_experts_per_tok=4,
    moe_intermediate_size=1536, max_position_embeddings=202_752,
)  # fmt: skip
DELTA_NET = dict(
    linear_num_key_heads=16, linear_key_head_dim=128, linear_value_head_dim=128, head_dim=256,
    max_position_embeddings=262_144, rope_theta=1e7,
)  # fmt: skip
QWEN3_NEXT = DELTA_NET | dict(
    model_type="qwen3_next", vocab_size=151_936, hidden_size=2048, num_hidden_layers=48, num_attention_heads=16,
    num_key_value_heads=2, linear_num_value_heads=32, num_experts=512, num_experts_per_tok=10,
    moe_intermediate_size=512, shared_expert_intermediate_size=512,
)  # fmt: skip
QWEN35_35B = QWEN3_NEXT | dict(
    model_type="qwen3_5_moe_text", vocab_size=248_320, num_hidden_layers=40, num_experts=256, num_experts_per_tok=8
)
QWEN35_27B = DELTA_NET | dict(
    model_type="qwen3_5_text", vocab_size=248_320, hidden_size=5120, intermediate_size=17_408, num_hidden_layers=64,
    num_attention_heads=24, num_key_value_heads=4, linear_num_value_heads=48,
)  # fmt: skip
SMALL = dict(
    vocab_size=128, hidden_size=128, intermediate_size=64, moe_intermediate_size=64, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=4, full_attention_interval=2,
)  # fmt: skip
MXFP4_EXPERTS = ("gpt_oss",)  # as published
OFFSET_NORMS = ("gemma3_text", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")  # which multiply by 1 + w


def config_of(sizes: dict[str, Any]) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(sizes), eos_token_id=None, pad_token_id=0)


def _gates(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    """A delta net's decays and its convolution, as flash-linear-attention draws them. None for any other weight."""
    if name.endswith("A_log"):
        return torch.empty(shape, device=device).uniform_(1, 16).log()
    if name.endswith("dt_bias"):
        return torch.empty(shape, device=device).uniform_(math.log(1e-3), math.log(0.1))
    return torch.empty(shape, device=device).uniform_(-0.5, 0.5) if name.endswith("conv1d.weight") else None


def packed(sizes: dict[str, Any], device: torch.device) -> Any:
    """At 4 bits, with routers at 8. Codes are uniform.

    Embeddings outweigh what layers add to them, so that different tokens route differently.
    """
    config = config_of(sizes)

    def fill(slot: Slot) -> moe.PackedWeight | Tensor:
        if not slot.packable:
            if (gates := _gates(slot.name, slot.shape, device)) is not None:
                return gates
            gain = 0 if config.model_type in OFFSET_NORMS and "linear_attn" not in slot.name else 1
            dense = torch.full(slot.shape, gain, dtype=slot.dtype, device=device)
            return dense if dense.dim() == 1 and "bias" not in slot.name else dense.normal_(std=0.02)
        bits, is_mxfp4 = 8 if slot.name.endswith("gate.weight") else 4, config.model_type in MXFP4_EXPERTS
        group, dtype = (32, torch.uint8) if is_mxfp4 and len(slot.shape) == 3 else (64, slot.dtype)
        codes, factors = layout.allocate(*(1, *slot.shape)[-3:], bits, group, dtype, device)
        codes.random_(-(2**31), 2**31)
        if dtype == torch.uint8:
            factors.fill_(127 - 7)  # a deviation of 0.023
        else:
            is_embedding = "embed_tokens" in slot.name and not config.tie_word_embeddings
            scale = (4 if is_embedding else 1 / 16) / 2**bits  # a deviation of 1.15, or of 0.018
            factors[..., 0], factors[..., 1] = scale, -scale * (2**bits - 1) / 2
        if rest := slot.shape[-1] % layout.STEP:
            factors[:, -1, :, :, rest // group :] = 0
        return moe.PackedWeight(codes, factors, slot.shape)

    return build(config, fill, device=device)


def stock(sizes: dict[str, Any], device: torch.device) -> Any:
    """transformers' own, in bf16."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(sizes), dtype=torch.bfloat16)
    model.to_empty(device=device).requires_grad_(False)
    for name, weight in model.named_parameters():
        if (gates := _gates(name, weight.shape, device)) is not None:
            weight.copy_(gates)
            continue
        weight.fill_(1) if weight.dim() == 1 else weight.normal_(std=1 if "embed_tokens" in name else 0.02)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.eval()
