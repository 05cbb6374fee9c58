"""What several architectures share."""

from collections.abc import Callable
from typing import Any

from fusewright.models import layers
from fusewright.models.architectures._architecture import Settings

TINY = dict(
    vocab_size=96, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=1, max_position_embeddings=320, rms_norm_eps=1e-4, rope_theta=500.0,
    tie_word_embeddings=False, bos_token_id=1, eos_token_id=2, pad_token_id=None,
)  # fmt: skip
TINY_WINDOW = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
TINY_YARN = dict(type="yarn", factor=40, original_max_position_embeddings=8, beta_fast=32, beta_slow=1)
# A multimodal config may have these beside its `text_config`, and they then hold for the text model too.
OUTER = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "quantization", "quantization_config")


def window(config: Any, index: int) -> int | None:
    """The keys that a query of this layer sees, or None for all."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or kinds[index] == "sliding_attention" else None


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def stock_layers(model: Any) -> list[Any]:
    return list(model.model.layers[: model.config.num_hidden_layers])


def pre_norm_decoder(
    model: Any, mixer: Callable[[Any, int], Any], *, ffn: str = "mlp", residual_scale: str | None = None, **options: Any
) -> layers.Decoder:
    """Llama's block in every layer: a norm and attention, then a norm and an MLP or experts.

    Args:
        mixer: makes the attention from transformers' module and the layer's index.
        ffn, residual_scale: the names that transformers' layer has for them.
        options: for `layers.Decoder`.
    """
    blocks = [
        layers.Block(
            layer,
            norm=layers.Norm(layer.input_layernorm),
            mixer=mixer(layer.self_attn, index),
            ffn_norm=layers.Norm(layer.post_attention_layernorm),
            ffn=layers.feed_forward(getattr(layer, ffn), model.config.hidden_act),
            residual_scale=1.0 if residual_scale is None else getattr(layer, residual_scale),
        )
        for index, layer in enumerate(stock_layers(model))
    ]
    return layers.Decoder(model, model.model, blocks, norm=layers.Norm(model.model.norm), **options)


def text_tower(settings: Settings, *model_types: str) -> Settings:
    """The settings of a multimodal checkpoint's language model, which must have one of these types."""
    if not isinstance(text := settings.get("text_config"), dict):
        raise ValueError(f"text_config is {text!r}; accepted: an object")
    text = {"model_type": model_types[0]} | text
    if text["model_type"] not in model_types:
        raise ValueError(f"the model_type of text_config is {text['model_type']!r}; accepted: {', '.join(model_types)}")
    text |= {name: settings[name] for name in OUTER if settings.get(name) is not None}
    if "tie_word_embeddings" in settings and not text.get("tie_word_embeddings"):  # either level may say so
        text["tie_word_embeddings"] = settings["tie_word_embeddings"]
    return text
