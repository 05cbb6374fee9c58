"""SmolLM3: Llama with no RoPE in some layers, which may then slide."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures._architecture import Architecture
from fusewright.models.architectures._parts import TINY, pre_norm_decoder, window

OPTIONS = dict(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=5, attention_bias=True, mlp_bias=True)


def assemble(model: Any) -> layers.Decoder:
    rope = layers.Rope(model.model.rotary_emb)

    def attention(stock: Any, index: int) -> layers.Attention:
        return layers.Attention(stock, rope if stock.use_rope else None, window=window(model.config, index))

    return pre_norm_decoder(model, attention)


ARCHITECTURE = Architecture(
    "SmolLM3",
    tiny=TINY | OPTIONS | dict(layer_types=["full_attention", "sliding_attention"]),
    assemble=assemble,
    slides="by layer_types",
    reads_traditional=True,
)
