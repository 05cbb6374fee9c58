"""Checks of the values in `config.json` that transformers would take, and then fail on or run wrongly."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from fusewright.models.architectures import Architecture
from fusewright.runtime import checks

MAX_LAYERS = 1024  # transformers builds every layer before a weight is looked at
DTYPES = ("bfloat16", "float16", "float32", "float64", "float", "half", "float8_e4m3fn", None)
SIZES = (
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "max_position_embeddings", "kv_lora_rank", "q_lora_rank", "v_head_dim", "decoder_sparse_step",
    "full_attention_interval", "linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim",
    "global_head_dim", "num_global_key_value_heads", "top_k_experts", "sliding_window_pattern",
    "no_rope_layer_interval", "rotary_dim",
)  # fmt: skip
COUNTS = (
    "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "n_routed_experts", "num_experts",
    "num_local_experts", "n_shared_experts", "first_k_dense_replace", "qk_nope_head_dim", "qk_rope_head_dim",
    "hidden_size_per_layer_input", "num_kv_shared_layers",
)  # fmt: skip
POSITIVE = (
    "rms_norm_eps", "logits_scaling", "rope_theta", "factor", "original_max_position_embeddings",
    "rope_local_base_freq", "query_pre_attn_scalar", "final_logit_softcapping", "dim_model_base",
)  # fmt: skip
# transformers reads these for every model. Only one that a model's own config declares may have other values.
CHOICES = dict(
    is_causal=(True, False, None), is_encoder_decoder=(False, None), num_kv_shared_layers=(0, None),
    rope_traditional=(True, False, None),
)  # fmt: skip


def _require(holds: bool, name: str, value: object, accepted: str) -> None:
    if not holds:
        raise ValueError(f"{name} is {value!r}; accepted: {accepted}")


def _check_numbers(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if isinstance(value, float):
            _require(math.isfinite(value), name, value, "a finite number")
        if name in POSITIVE and value is not None:
            _require(type(value) in (int, float) and value > 0, name, value, "a number above 0")


def check_tokens(settings: Mapping[str, Any]) -> None:
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if (value := settings.get(name)) is not None:
            ids = value if isinstance(value, list) else [value]
            _require(all(type(each) is int for each in ids), name, value, "a token's id, or a list of them")


def ropes(rope: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A model has one set of RoPE's settings, or one for each kind of layer."""
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def check_sizes(settings: Mapping[str, Any]) -> None:
    """Before an architecture reads them."""
    _check_numbers(settings)
    check_tokens(settings)
    for name in SIZES:
        if (value := settings.get(name)) is not None:
            _require(type(value) is int and value > 0, name, value, "a whole number above 0")
    for name in COUNTS:
        if (value := settings.get(name)) is not None:
            _require(type(value) is int and value >= 0, name, value, "a whole number, 0 or more")
    layers = settings.get("num_hidden_layers") or 0
    _require(layers <= MAX_LAYERS, "num_hidden_layers", layers, f"up to {MAX_LAYERS}")


def check_settings(settings: Mapping[str, Any], architecture: Architecture, fields: Collection[str]) -> None:
    """Before transformers sees them. `fields` are those that its config's class declares."""
    from transformers.activations import ACT2FN
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    for name in ("dtype", "torch_dtype"):
        checks.option(name, settings.get(name), DTYPES)
    for name in ("hidden_act", "hidden_activation"):
        checks.option(name, settings.get(name, "silu"), tuple(ACT2FN))
    for name, accepted in CHOICES.items():
        if name not in fields:
            checks.option(name, settings.get(name), accepted)
    if (states := settings.get("output_hidden_states")) is not None:
        is_known = all(isinstance(each, int) for each in (states if isinstance(states, list) else [states]))
        _require(is_known, "output_hidden_states", states, "true, false, or indices of layers")
    for name, values in architecture.fixed.items():
        checks.option(name, settings.get(name, values[0]), values)
    for name in ("rope_scaling", "rope_parameters"):
        rope = settings.get(name) or {}
        _require(isinstance(rope, dict), name, rope, "an object")
        for each in ropes(rope):
            kind = each.get("rope_type", each.get("type", "default"))
            checks.option(f"the type of {name}", kind, ("default", *ROPE_INIT_FUNCTIONS))
            _check_numbers(each)


def check_config(config: Any, architecture: Architecture) -> None:
    """Once transformers has filled in its defaults."""
    words, pad = config.vocab_size, config.pad_token_id
    _require(pad is None or -words <= pad < words, "pad_token_id", pad, f"an id below vocab_size, {words}")
    for rope in ropes(config.rope_parameters):
        _require(rope.get("rope_theta") is not None, "rope_theta", None, "a number")
        share = rope.get("partial_rotary_factor") or 0
        _require(0 <= share <= 1, "the share of a head that RoPE turns (partial_rotary_factor)", share, "0 to 1")
    if getattr(config, "enable_moe_block", False):
        count, most = config.top_k_experts, config.num_experts or 0
        _require(count in range(1, most + 1), "top_k_experts", count, f"1 to num_experts, {most}")
    for kind in getattr(config, "mlp_layer_types", None) or ():
        checks.option("an entry of mlp_layer_types", kind, ("dense", "sparse"))
    if (turned := getattr(config, "no_rope_layers", None)) is not None:
        _require(len(turned) >= config.num_hidden_layers, "no_rope_layers", turned, "an entry for each layer")
    for name in ("first_k_dense_replace", "v_head_dim"):
        _require(getattr(config, name, 0) is not None, name, None, "a number")
    heads, shared = config.num_attention_heads, vars(config).get("num_key_value_heads")  # some layers may have others
    if shared and not hasattr(config, "kv_lora_rank"):
        _require(heads % shared == 0, "num_key_value_heads", shared, f"a divisor of num_attention_heads, {heads}")
    for kind in (kinds := getattr(config, "layer_types", None) or ()):
        checks.option("an entry of layer_types", kind, architecture.attention_types())
    for name, kind in ("sliding_window", "sliding_attention"), ("attention_chunk_size", "chunked_attention"):
        size = getattr(config, name, None)
        if kind in kinds or (size is not None and not kinds):  # without layer_types, it holds for every layer
            _require(type(size) is int and size > 0, name, size, "a whole number above 0")


def check_routing(experts: int, top_k: Any, groups: Any = 1, top_groups: Any = 1, **others: object) -> None:
    """Takes the options of `moe.route`, and names them as a config does."""
    _require(bool(groups) and groups > 0 and experts % groups == 0, "n_group", groups, f"a divisor of {experts}")
    _require(top_groups in range(1, groups + 1), "topk_group", top_groups, f"1 to n_group, {groups}")
    most = experts // groups * top_groups
    _require(top_k in range(1, most + 1), "num_experts_per_tok", top_k, f"1 to {most}")
