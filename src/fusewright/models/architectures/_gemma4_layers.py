"""The fused step's layers for Gemma 4, which has more optional parts than fit its own file."""

from typing import Any

from fusewright.models import layers
from fusewright.models.architectures._parts import stock_layers, window
from fusewright.models.layers import Norm


def _attention(model: Any, stock: Any, index: int, earlier: dict[str, layers.Attention]) -> layers.Attention:
    """The last layers may have only queries. They read the cache of the last earlier layer of their kind."""
    kind = model.config.layer_types[index]
    rope, size, q_norm = layers.Rope(model.model.rotary_emb, kind), window(model.config, index), Norm(stock.q_norm)
    if stock.is_kv_shared_layer:
        if kind not in earlier:
            raise layers.Unsupported(f"its layer {index} has no earlier layer whose cache it could read")
        return layers.Attention(stock, rope, window=size, q_norm=q_norm, shares=earlier[kind])
    k_norm, v_norm = Norm(stock.k_norm), Norm(stock.v_norm)
    earlier[kind] = layers.Attention(stock, rope, window=size, q_norm=q_norm, k_norm=k_norm, v_norm=v_norm)
    return earlier[kind]


def _feed_forward(layer: Any, config: Any) -> Any:
    mlp = layers.MLP(layer.mlp, config.hidden_activation)
    if not layer.enable_moe_block:
        return mlp
    return layers.MLPAndExperts(
        mlp=mlp,
        mlp_out_norm=Norm(layer.post_feedforward_layernorm_1),
        router=layer.router,
        top_k=config.top_k_experts,
        experts_norm=Norm(layer.pre_feedforward_layernorm_2),
        experts=layer.experts,
        experts_out_norm=Norm(layer.post_feedforward_layernorm_2),
    )


def _gate(layer: Any) -> layers.PerLayerGate | None:
    if not layer.hidden_size_per_layer_input:
        return None
    norm = Norm(layer.post_per_layer_input_norm)
    return layers.PerLayerGate(layer.per_layer_input_gate, layer.act_fn, layer.per_layer_projection, norm=norm)


def _inputs(trunk: Any) -> layers.PerLayerInputs | None:
    if not trunk.hidden_size_per_layer_input:
        return None
    return layers.PerLayerInputs(
        trunk.embed_tokens_per_layer,
        trunk.per_layer_model_projection,
        trunk.per_layer_model_projection_scale,
        norm=Norm(trunk.per_layer_projection_norm),
        scale=trunk.per_layer_input_scale,
    )


def assemble(model: Any) -> layers.Decoder:
    config, trunk = model.config, model.model
    earlier: dict[str, layers.Attention] = {}
    blocks = [
        layers.Block(
            layer,
            norm=Norm(layer.input_layernorm),
            mixer=_attention(model, layer.self_attn, index, earlier),
            mixer_out_norm=Norm(layer.post_attention_layernorm),
            ffn_norm=Norm(layer.pre_feedforward_layernorm),
            ffn=_feed_forward(layer, config),
            ffn_out_norm=Norm(layer.post_feedforward_layernorm),
            per_layer=_gate(layer),
            output_scale=layer.layer_scalar,
        )
        for index, layer in enumerate(stock_layers(model))
    ]
    cap = config.final_logit_softcapping
    return layers.Decoder(model, trunk, blocks, norm=Norm(trunk.norm), logit_cap=cap, per_layer=_inputs(trunk))
