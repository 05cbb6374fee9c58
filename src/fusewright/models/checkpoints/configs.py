"""`config.json`: as transformers' config, and back in a form that both transformers and mlx-lm read."""

import json
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusewright.models.checkpoints.architectures import architecture_of
from fusewright.models.checkpoints.sources import Packing

FP8_BLOCK = (128, 128)
NOT_KEPT = ("quantization", "quantization_config", "auto_map", "model_file", "_name_or_path")


def parse(settings: Mapping[str, Any], file: Path) -> Any:
    """transformers' own class for the `model_type`, whatever code the checkpoint brings."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import CONFIG_MAPPING

    try:
        architecture_of(settings.get("model_type"))
        kept = {key: value for key, value in settings.items() if key not in NOT_KEPT}
        return CONFIG_MAPPING[settings["model_type"]].from_dict(kept)
    except (StrictDataclassError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from error


def fp8_block(settings: Mapping[str, Any], file: Path) -> tuple[int, int]:
    """The rows and columns that share a scale. Raises for other tools' ways to quantise."""
    scheme = {} if settings.get("quantization") else settings.get("quantization_config") or {}
    if (method := scheme.get("quant_method", "fp8")) != "fp8":
        raise ValueError(f"{file}: quant_method is {method!r}; accepted: 16-bit weights, block FP8, or MLX's formats")
    rows, columns = scheme.get("weight_block_size") or FP8_BLOCK
    return rows, columns


def _rope_settings(config: Any) -> dict[str, Any]:
    """mlx-lm knows only the keys of transformers 4, and would take its defaults without a word."""
    scaling = dict(config.rope_parameters)
    settings = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if scaling["rope_type"] == "default" and config.model_type == "deepseek_v2":  # mlx-lm has only YaRN for it
        scaling = dict(rope_type="yarn", factor=1.0, original_max_position_embeddings=config.max_position_embeddings)
    if not getattr(config, "rope_interleave", True):
        warnings.warn("mlx-lm ignores rope_interleave=False, and will run this checkpoint wrongly", stacklevel=2)
    is_scaled = scaling["rope_type"] != "default"
    return settings | {"rope_scaling": scaling | {"type": scaling["rope_type"]} if is_scaled else None}


def _quantization(packings: Mapping[str, Packing], sizes: Mapping[str, int]) -> dict[str, Any]:
    """The packing of most weights, and an entry for each module that has another."""
    totals: Counter[Packing] = Counter()
    for name, packing in packings.items():
        totals[packing] += sizes[name]
    usual = totals.most_common(1)[0][0]
    return usual._asdict() | {name: packing._asdict() for name, packing in packings.items() if packing != usual}


def stored_settings(config: Any, packings: Mapping[str, Packing], sizes: Mapping[str, int]) -> dict[str, Any]:
    """`packings` and `sizes`, in weights, are those of the packed modules, by MLX's names."""
    every = json.loads(config.to_json_string(use_diff=False))
    settings = {key: value for key, value in every.items() if key not in (*NOT_KEPT, "rope_parameters")}
    settings |= _rope_settings(config) | {"torch_dtype": settings.get("dtype")}
    settings["tie_word_embeddings"] = config.tie_word_embeddings and architecture_of(config.model_type).can_tie
    if config.model_type == "qwen3_moe":
        settings["num_experts"] = settings.pop("num_local_experts", config.num_experts)
        settings["head_dim"] = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.model_type == "qwen3_next":
        settings["full_attention_interval"] = [*config.layer_types, "full_attention"].index("full_attention") + 1
    if packings:
        settings["quantization"] = settings["quantization_config"] = _quantization(packings, sizes)
    return settings
