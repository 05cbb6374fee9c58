"""Recognising MLX's checkpoints, and the quantisation method "fusewright".

vLLM imports this for every model, so it imports little.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils import config as vllm_configs

from fusewright.vllm import caches, versions

NAME = "fusewright"


def is_mlx(settings: Mapping[str, Any]) -> bool:
    """Whether `config.json` says that MLX quantised the weights. Its entry is the one that names no method."""
    entry = settings.get("quantization") or settings.get("quantization_config")
    return isinstance(entry, dict) and not entry.get("quant_method") and {"bits", "group_size"} <= entry.keys()


class FusewrightConfig(QuantizationConfig):
    """It holds no settings, since each matrix's width is read from its shapes.

    Making one, or unpickling one in a worker, is what turns the plugin on in a process.
    """

    def __init__(self) -> None:
        versions.check()
        super().__init__()
        from fusewright.vllm import loader

        loader.install()
        versions.register_models()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), vars(self)

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FusewrightConfig":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Lets `--quantization fusewright` take a checkpoint that names another method, such as FP8 or GPTQ."""
        return NAME if user_quant == NAME else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from fusewright.vllm import experts, linear

        if isinstance(layer, experts.RoutedExperts):
            return experts.ExpertsMethod(layer.moe_config)
        return linear.LinearMethod() if isinstance(layer, linear.LAYERS) else None


def _text_config(model: str | Path, settings: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The config that `models.load` makes: of the text model, and with no code from the checkpoint."""
    versions.check()
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from fusewright.models.checkpoints import configs

    config = configs.parse(settings, Path(model, "config.json"))
    versions.name_model(config, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type])
    config.name_or_path = str(model)
    return dict(quantization_config=dict(quant_method=NAME)), config


def _recognising(stock: type) -> type:
    """`stock` for every checkpoint but MLX's."""

    class Recognising(stock):
        stands_for = stock

        def parse(self, model: str | Path, trust_remote_code: bool, revision: str | None = None, **named: Any) -> Any:
            if is_mlx(settings := vllm_configs.get_hf_file_to_dict("config.json", model, revision) or {}):
                return _text_config(model, settings)
            return super().parse(model, trust_remote_code=trust_remote_code, revision=revision, **named)

    return Recognising


def register() -> None:
    versions.register_cache_dtype(caches.MXFP4)
    register_quantization_config(NAME)(FusewrightConfig)
    parsers = vllm_configs._CONFIG_FORMAT_TO_CONFIG_PARSER  # vLLM's own way to replace one warns at every start
    if not hasattr(parsers["hf"], "stands_for"):
        parsers["hf"] = _recognising(parsers["hf"])
