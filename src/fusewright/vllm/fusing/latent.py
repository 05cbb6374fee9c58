"""MLA: the latent's norm, RoPE and the write to the cache in one launch, and a decode step in three more."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.mla_attention import unified_mla_attention_with_output
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, RotaryEmbedding
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name

from fusewright import mla
from fusewright.mla.absorb.api import absorb
from fusewright.vllm import latent, linear, warming
from fusewright.vllm.fusing import operators

PLAIN_ROPES = RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native
MAX_ABSORBED = 64  # tokens; `absorb` is made for few, and cuBLAS takes more


def _by_head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """x [T, H, K] times each head's weight [H, K, N], into out [T, H, N]."""
    if len(x) <= MAX_ABSORBED:
        absorb(x, weight.mT, out)
    else:
        torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))


def _append(
    layer: Any, cache: mla.LatentCache, q: Tensor, compressed: Tensor, slots: Tensor, positions: Tensor, **named: Any
) -> None:
    new_latent, key = compressed.split_with_sizes((layer.kv_lora_rank, layer.qk_rope_head_dim), 1)
    q_rope = q[..., layer.qk_nope_head_dim :]
    mla.rope_append(cache, q_rope, new_latent, key, slots, positions, **layer.append_options, **named)


def _decode(
    layer: Any, cache: mla.LatentCache, q: Tensor, compressed: Tensor, slots: Tensor, positions: Tensor,
    lengths: Tensor, table: Tensor, output: Tensor,
) -> None:  # fmt: skip
    absorbed = q.new_empty(len(q), layer.num_heads, layer.head_size)
    absorbed_latent, absorbed_rope = absorbed.split_with_sizes((layer.kv_lora_rank, layer.qk_rope_head_dim), 2)
    _append(layer, cache, q, compressed, slots, positions, q_out=absorbed_rope)
    _by_head(q[..., : layer.qk_nope_head_dim], layer.W_UK_T, absorbed_latent)
    mixed = layer.impl.decode(absorbed, cache, lengths, table)
    _by_head(mixed, layer.W_UV, output.unflatten(1, (layer.num_heads, -1)))


def _with_prompts(
    layer: Any, cache: mla.LatentCache, q: Tensor, compressed: Tensor, slots: Tensor, positions: Tensor
) -> Tensor:
    """Rotates q in place, and returns the new rows as the cache holds them."""
    _append(layer, cache, q, compressed, slots, positions)
    return mla.gather(cache, slots, q.dtype)


def _work(layer: Any, cache: mla.LatentCache, q: Tensor, compressed: Tensor, table: Tensor) -> warming.Work:
    def inputs(count: int) -> list[Tensor]:
        rows = [each.new_empty_strided((count, *each.shape[1:]), each.stride()) for each in (q, compressed)]
        return [*rows, *(q.new_empty(count, dtype=torch.int64) for _ in range(2))]

    def decode(count: int) -> None:
        output = q.new_empty(count, layer.num_heads * layer.v_head_dim)
        pages = table.new_empty_strided((count, table.shape[1]), table.stride())
        _decode(layer, cache, *inputs(count), table.new_zeros(count), pages, output)  # type: ignore[call-arg]

    config = layer.warm.vllm_config
    decoded = warming.sizes_up_to(config.scheduler_config.max_num_seqs * warming.longest_query(config))
    prompts = warming.sizes_up_to(config.scheduler_config.max_num_batched_tokens)
    work = layer.impl.decoding_work(config, cache, table, q.dtype)
    return [*work, (decode, decoded), (lambda count: _with_prompts(layer, cache, *inputs(count)), prompts)]


def latent_attention(
    q: Tensor, compressed: Tensor, positions: Tensor, output: Tensor, layer_name: LayerNameType
) -> None:
    metadata, layer, data, slots = get_attention_context(_resolve_layer_name(layer_name))
    if metadata is None:  # vLLM is measuring its memory, or capturing the graphs between attentions
        unified_mla_attention_with_output(q, compressed, compressed, output, layer_name)
        return
    cache, tokens = layer.impl.cache(data, layer._k_scale), metadata.num_actual_tokens
    table = (metadata.decode or metadata.prefill).block_table
    layer.warm(layer, q, lambda: [q[0], data[0], table[0]], lambda: _work(layer, cache, q, compressed, table))
    if tokens < len(q):
        q, compressed, positions, output = (each[:tokens] for each in (q, compressed, positions, output))
    if metadata.num_prefills == 0:
        _decode(layer, cache, q, compressed, slots[:tokens], positions, metadata.decode.seq_lens, table, output)
    else:
        rows = _with_prompts(layer, cache, q, compressed, slots[:tokens], positions)
        new_latent, key = rows.split_with_sizes((layer.kv_lora_rank, layer.qk_rope_head_dim), 1)
        unified_mla_attention_with_output(q, new_latent, key[:, None], output, layer_name)


operators.register(latent_attention, "q", "output")


class Fused(MultiHeadLatentAttentionWrapper):
    def forward(self, positions: Tensor, hidden_states: Tensor, *others: Any, **named: Any) -> Tensor:
        if any(each is not None for each in (*others, *named.values())):
            return super().forward(positions, hidden_states, *others, **named)
        if self.joined is not None:
            q, compressed = self.joined(hidden_states)
        elif self.q_lora_rank is None:
            q, compressed = self.q_proj(hidden_states)[0], self.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            both = self.fused_qkv_a_proj(hidden_states)[0]
            q = self.q_b_proj(self.q_a_layernorm(both[:, : self.q_lora_rank]))[0]
            compressed = both[:, self.q_lora_rank :]
        output = q.new_empty(q.shape[0], self.num_heads * self.v_head_dim)
        q, name = q.view(-1, self.num_heads, self.qk_head_dim), _encode_layer_name(self.mla_attn.layer_name)
        torch.ops.fusewright_vllm.latent_attention(q, compressed, positions, output, name)
        return self.o_proj(output)[0]


def fuse(module: Any, warm: warming.OnFirstStep) -> bool:
    """If the module is vLLM's MLA block, on our backend. Returns whether it was."""
    if type(module) is not MultiHeadLatentAttentionWrapper or not isinstance(module.mla_attn.impl, latent.Impl):
        return False
    rope, norm = module.rotary_emb, module.kv_a_layernorm
    if getattr(type(rope), "forward_native", None) not in PLAIN_ROPES or getattr(module, "g_proj", None) is not None:
        return False
    may_join = module.q_lora_rank is None and warm.vllm_config.lora_config is None
    module.joined = linear.Joined.of(module.q_proj, module.kv_a_proj_with_mqa) if may_join else None
    for weight in module.mla_attn.W_UK_T, module.mla_attn.W_UV:  # `absorb` reads fastest along the summed axis
        weight.data = weight.data.mT.contiguous().mT
    module.mla_attn.warm = warm
    module.mla_attn.append_options = dict(
        cos_sin=rope.cos_sin_cache, style="halves" if rope.is_neox_style else "interleaved",
        norm_weight=norm.weight.data, eps=norm.variance_epsilon,
    )  # fmt: skip
    module.__class__ = Fused
    return True
