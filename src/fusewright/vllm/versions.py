"""The releases of vLLM that the plugin supports, and what differs between them. Importing this is cheap."""

import dataclasses
import functools
import math
from importlib import metadata
from typing import Any

import torch

from fusewright.vllm import caches

OLDEST, NEWEST = (0, 26), (0, 36)
# The models that 0.26 lacks, and the names under which it gets ours, so that no other checkpoint finds them.
LENT = {name: f"Fusewright{name}" for name in ("Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM")}


@functools.cache
def installed() -> tuple[int, ...]:
    return tuple(int(part) for part in metadata.version("vllm").split(".")[:2])


def refusal() -> str | None:
    """The plugin subclasses vLLM's internals, which change in every release, so only tested ones will do."""
    if installed() in (OLDEST, NEWEST):
        return None
    oldest, newest = (".".join(map(str, each)) for each in (OLDEST, NEWEST))
    return (
        f"fusewright cannot serve checkpoints in vLLM {metadata.version('vllm')}; accepted: vLLM {oldest} or {newest}."
        f" Run `pip install 'vllm=={newest}.*'`"
    )


def check() -> None:
    if message := refusal():
        raise RuntimeError(message)


def complete_yarn(config: Any) -> None:
    """Outside MLA, 0.26 reads none of the settings from which transformers takes YaRN's scale, but one of its own."""
    rope = config.rope_parameters
    if installed() == OLDEST and rope.get("rope_type") == "yarn" and not hasattr(config, "kv_lora_rank"):
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        _, wanted = ROPE_INIT_FUNCTIONS["yarn"](config)
        rope["attn_factor"] = wanted / (1 + 0.1 * math.log(max(rope["factor"], 1)))


def register_models() -> None:
    if installed() != OLDEST:
        return
    from vllm.model_executor.models import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    for name, ours in LENT.items():
        ModelRegistry.register_model(ours, f"fusewright.vllm.qwen3_5:{name}")
        MODELS_CONFIG_MAP[ours] = MODELS_CONFIG_MAP["Qwen3_5ForConditionalGeneration"]


def name_model(config: Any, name: str) -> None:
    """Makes vLLM run transformers' class of this name. A text token has one position on all axes of M-RoPE."""
    if installed() == OLDEST and name in LENT:
        register_models()
        name = LENT[name]
        config.rope_parameters = {key: value for key, value in config.rope_parameters.items() if "mrope" not in key}
    config.architectures = [name]


def backend_name(name: str) -> str:
    """0.26 has a closed list of attention backends, with one place for a plugin's."""
    return "CUSTOM" if installed() == OLDEST else name


def register_backend(name: str, path: str) -> Any:
    """Returns the member of `AttentionBackendEnum` that selects the class at `path`."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    name = backend_name(name)
    register_backend(AttentionBackendEnum[name] if name in AttentionBackendEnum.__members__ else name, path)
    return AttentionBackendEnum[name]


def register_cache_dtype(name: str) -> None:
    """A cache of bytes that only our backend reads. 0.26's list of formats is closed."""
    if installed() != NEWEST:
        return
    from vllm.config import cache

    class Handler:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> Any:
            from vllm.v1.kv_cache_interface import KVQuantMode

            return KVQuantMode.CUSTOM

    if name not in cache.KV_CACHE_DTYPES:
        cache.register_kv_cache_dtype(name)(type("Handler", (Handler,), dict(name=name)))


class BackendSizes:
    """How a backend gives the size of a cached row."""

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """0.26 asks this."""
        return num_blocks, block_size, caches.row_size(cache_dtype_str, head_size)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """0.36 asks this."""
        row = caches.row_size(spec.cache_dtype_str or "auto", spec.head_size)
        return dataclasses.replace(spec, state_content_bytes=row * spec.dtype.itemsize)


class ExpertsMethodDefaults:
    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        """0.26 asks for an all-to-all kernel. With none, vLLM gathers and scatters tokens itself, as 0.36 does."""
