"""Qwen3: Llama with a norm on each head's query and key."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures import qwen2
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import TINY, pre_norm_decoder, window


def assemble(model: Any) -> layers.Decoder:
    rope = layers.Rope(model.model.rotary_emb)

    def attention(stock: Any, index: int) -> layers.Attention:
        q_norm, k_norm = layers.Norm(stock.q_norm), layers.Norm(stock.k_norm)
        return layers.Attention(stock, rope, window=window(model.config, index), q_norm=q_norm, k_norm=k_norm)

    return pre_norm_decoder(model, attention)


ARCHITECTURE = Architecture(
    "Qwen3",
    tiny=TINY | qwen2.SLIDING | dict(head_dim=32, attention_bias=True, tie_word_embeddings=True),
    assemble=assemble,
    slides="by layer_types",
    mlx_assumes=dict(use_sliding_window=False, attention_bias=False),
)
