"""Ministral 3: Mistral whose queries grow with the logarithm of their position."""

from typing import Any

from torch import Tensor

from fusewright.models import layers
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY, TINY_YARN, pre_norm_decoder, window

ROPE = TINY_YARN | dict(rope_theta=500.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)


def assemble(model: Any) -> layers.Decoder:
    rope, settings = layers.Rope(model.model.rotary_emb), model.config.rope_parameters

    def query_scale(positions: Tensor) -> Tensor:
        spans = positions // settings["original_max_position_embeddings"]
        return 1 + settings["llama_4_scaling_beta"] * spans.float().log1p()

    def attention(stock: Any, index: int) -> layers.Attention:
        return layers.Attention(stock, rope, window=window(model.config, index), query_scale=query_scale)

    return pre_norm_decoder(model, attention)


def read(settings: Settings) -> Settings:
    """transformers has defaults for the queries' scale only if RoPE has no settings, and else fails in the forward."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters")
    for name in ("llama_4_scaling_beta", "original_max_position_embeddings"):
        if isinstance(rope, dict) and rope.get(name) is None:
            raise ValueError(f"RoPE's settings lack {name}; accepted: a number")
    return settings


ARCHITECTURE = Architecture(
    "Ministral 3",
    tiny=TINY | dict(head_dim=32, sliding_window=5, rope_parameters=ROPE, tie_word_embeddings=True),
    assemble=assemble,
    slides="all",
    read=read,
    write=lambda config: dict(rope_parameters=config.rope_parameters),
    mlx_assumes=dict(sliding_window=None),
)
