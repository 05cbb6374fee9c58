"""gpt-oss: attention with sinks, sliding in every other layer, and experts with biases and a clamped SwiGLU."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures._architecture import Architecture, Experts, Fused
from fusewright.models.architectures._parts import TINY, TINY_WINDOW, TINY_YARN, pre_norm_decoder, window

SIZES = dict(head_dim=64, num_local_experts=8, num_experts_per_tok=2, intermediate_size=64, rope_scaling=TINY_YARN)


def assemble(model: Any) -> layers.Decoder:
    rope = layers.Rope(model.model.rotary_emb, doubled=False)

    def attention(stock: Any, index: int) -> layers.Attention:
        return layers.Attention(stock, rope, window=window(model.config, index), sinks=stock.sinks)

    return pre_norm_decoder(model, attention)


ARCHITECTURE = Architecture(
    "gpt-oss",
    tiny=TINY | TINY_WINDOW | SIZES,
    assemble=assemble,
    slides="by layer_types",
    fixed=dict(swiglu_limit=(7.0, 7), swiglu_alpha=(1.702,)),
    renames=((".gate.", ".router."),),
    layouts=(Fused(transposed=True, interleaved=True),),
    experts=Experts(
        lambda config: dict(scoring="top_k_softmax"),
        router="router",
        activation="clamped_swiglu",
        returns_routing=True,
        mlx_renames=((".switch_mlp.", ".experts."),),
    ),
    write=lambda config: dict(rope_parameters=config.rope_parameters),  # or transformers takes plain RoPE for YaRN
    mlx_ropes=("linear", "yarn", "llama3"),
    can_tie=False,
)
