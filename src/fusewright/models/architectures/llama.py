"""Llama: grouped attention with RoPE over the whole head, and a gated MLP."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY, pre_norm_decoder, window
from fusewright.runtime import checks

# Where transformers' defaults for a Ministral differ.
DEFAULTS = dict(intermediate_size=11008, max_position_embeddings=2048, num_key_value_heads=None, sliding_window=None)
LLAMA3 = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)


def assemble(model: Any, **options: Any) -> layers.Decoder:
    rope = layers.Rope(model.model.rotary_emb)

    def attention(stock: Any, index: int) -> layers.Attention:
        return layers.Attention(stock, rope, window=window(model.config, index))

    return pre_norm_decoder(model, attention, **options)


def read(settings: Settings) -> Settings:
    """mlx-lm's Llama may have sliding layers. transformers calls that model Ministral."""
    if "sliding_attention" not in (settings.get("layer_types") or ()):
        return settings
    for name in ("attention_bias", "mlp_bias"):
        checks.option(f"with sliding layer_types, {name}", settings.get(name, False), (False,))
    return DEFAULTS | settings | dict(model_type="ministral")


ARCHITECTURE = Architecture(
    "Llama 2 and 3, SmolLM2",
    tiny=TINY | dict(attention_bias=True, mlp_bias=True, rope_scaling=LLAMA3),
    assemble=assemble,
    read=read,
    reads_traditional=True,
)
