"""Gemma 3: norms of 1 + w before and after each half of a block, and a RoPE for each kind of layer."""

from functools import partial
from typing import Any

from fusewright.models import layers
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import TINY, stock_layers, window

OPTIONS = dict(
    hidden_size=64, head_dim=64, query_pre_attn_scalar=40, sliding_window=5, sliding_window_pattern=2,
    rope_local_base_freq=50.0, rope_scaling=dict(rope_type="linear", factor=8.0), final_logit_softcapping=3.0,
    attention_bias=True, tie_word_embeddings=True,
)  # fmt: skip
_norm = partial(layers.Norm, offset=1.0)


def _block(model: Any, layer: Any, index: int) -> layers.Block:
    config, stock = model.config, layer.self_attn
    rope = layers.Rope(model.model.rotary_emb, config.layer_types[index])
    q_norm, k_norm = _norm(stock.q_norm), _norm(stock.k_norm)
    return layers.Block(
        layer,
        norm=_norm(layer.input_layernorm),
        mixer=layers.Attention(stock, rope, window=window(config, index), q_norm=q_norm, k_norm=k_norm),
        mixer_out_norm=_norm(layer.post_attention_layernorm),
        ffn_norm=_norm(layer.pre_feedforward_layernorm),
        ffn=layers.MLP(layer.mlp, config.hidden_activation),
        ffn_out_norm=_norm(layer.post_feedforward_layernorm),
    )


def assemble(model: Any) -> layers.Decoder:
    blocks = [_block(model, layer, index) for index, layer in enumerate(stock_layers(model))]
    cap = model.config.final_logit_softcapping
    return layers.Decoder(model, model.model, blocks, norm=_norm(model.model.norm), logit_cap=cap)


def write(config: Any) -> Settings:
    full, sliding = (config.rope_parameters[kind] for kind in ("full_attention", "sliding_attention"))
    rope = dict(rope_theta=full["rope_theta"], rope_local_base_freq=sliding["rope_theta"], rope_scaling=full)
    return rope | dict(sliding_window_pattern=[*config.layer_types, "full_attention"].index("full_attention") + 1)


def mlx_ignores(config: Any) -> Settings:
    """mlx-lm has full layers at one period, and plain RoPE in the others."""
    kinds, period = config.layer_types, write(config)["sliding_window_pattern"]
    if any((kind == "full_attention") != (place % period == 0) for place, kind in enumerate(kinds, 1)):
        return dict(layer_types=kinds)
    kind = config.rope_parameters["sliding_attention"]["rope_type"]
    return {} if kind == "default" else dict(rope_type=kind)


ARCHITECTURE = Architecture(
    "Gemma 3",
    tiny=TINY | OPTIONS,
    assemble=assemble,
    slides="by layer_types",
    fixed=dict(attn_logit_softcapping=(None,), use_bidirectional_attention=(False, None)),
    overflows_fp16=True,
    write=write,
    mlx_assumes=dict(final_logit_softcapping=None, attention_bias=False),
    mlx_ignores=mlx_ignores,
)
