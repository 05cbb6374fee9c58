"""Qwen3.5's language models for vLLM 0.26, which has them only inside its multimodal ones."""

from typing import Any

from vllm.model_executor.models import qwen3_5
from vllm.model_executor.models.interfaces import IsHybrid

_MULTIMODAL: Any = qwen3_5.Qwen3_5ForConditionalGeneration


class _Hybrid(IsHybrid):
    get_mamba_state_dtype_from_config = _MULTIMODAL.get_mamba_state_dtype_from_config
    get_mamba_state_shape_from_config = _MULTIMODAL.get_mamba_state_shape_from_config
    get_mamba_state_copy_func = _MULTIMODAL.get_mamba_state_copy_func


class Qwen3_5ForCausalLM(qwen3_5.Qwen3_5ForCausalLM, _Hybrid):
    pass


class Qwen3_5MoeForCausalLM(qwen3_5.Qwen3_5MoeForCausalLM, _Hybrid):
    pass
