"""Qwen3-Next: gated delta nets with some gated attention, norms of 1 + w, and experts beside a gated shared one."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures import qwen3_moe
from fusewright.models.architectures._architecture import Architecture, Settings
from fusewright.models.architectures._parts import stock_layers

LINEAR = dict(
    full_attention_interval=2, linear_num_value_heads=4, linear_num_key_heads=2, linear_key_head_dim=32,
    linear_value_head_dim=32, linear_conv_kernel_dim=4,
)  # fmt: skip
OPTIONS = dict(norm_topk_prob=False, mlp_only_layers=[], partial_rotary_factor=0.25, shared_expert_intermediate_size=64)


def _norm(module: Any) -> layers.Norm:
    return layers.Norm(module, offset=1.0)


def assemble(model: Any, has_axes: bool = False) -> layers.Decoder:
    rope = layers.Rope(model.model.rotary_emb, has_axes=has_axes)

    def block(layer: Any, kind: str) -> layers.Block:
        if kind == "linear_attention":
            mixer: Any = layers.DeltaNet(layer.linear_attn)
        else:
            stock = layer.self_attn
            mixer = layers.Attention(stock, rope, q_norm=_norm(stock.q_norm), k_norm=_norm(stock.k_norm), gated=True)
        norm, ffn_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        ffn = layers.feed_forward(layer.mlp, model.config.hidden_act)
        return layers.Block(layer, norm=norm, mixer=mixer, ffn_norm=ffn_norm, ffn=ffn)

    blocks = list(map(block, stock_layers(model), model.config.layer_types))
    return layers.Decoder(model, model.model, blocks, norm=_norm(model.model.norm))


def _interval(config: Any) -> int:
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def write(config: Any) -> Settings:
    return dict(full_attention_interval=_interval(config))


def mlx_ignores(config: Any) -> Settings:
    """mlx-lm has attention at one interval."""
    kinds, interval = config.layer_types, _interval(config)
    is_regular = all((kind == "full_attention") == (n % interval == 0) for n, kind in enumerate(kinds, 1))
    return {} if is_regular else dict(layer_types=kinds)


ARCHITECTURE = Architecture(
    "Qwen3-Next",
    tiny=qwen3_moe.SIZES | LINEAR | OPTIONS,
    assemble=assemble,
    layer_types=("linear_attention",),
    experts=qwen3_moe.EXPERTS,
    write=write,
    mlx_ignores=mlx_ignores,
    offset_norms=("_layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight"),
)
