"""The model loader: it builds vLLM's model, fills it from a checkpoint, and puts our kernels in."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor import model_loader
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.utils import extract_layer_index

import fusewright
from fusewright.vllm import caches, config, experts, grouped, latent, linear, placing, warming
from fusewright.vllm.fusing import grouped as fused_grouped
from fusewright.vllm.fusing import latent as fused_latent
from fusewright.vllm.fusing import norms, operators, routers
from fusewright.vllm.source import OPTIONS, Source

LOAD_FORMATS = ("auto", "hf", "safetensors")
logger = init_logger(f"vllm.{__name__}")


def _may_take_attention(vllm_config: Any) -> bool:
    """Not if the user named a backend, or wants what only vLLM's can do."""
    parallel, speculation = vllm_config.parallel_config, vllm_config.speculative_config
    return (
        vllm_config.attention_config.backend is None
        and not vllm_config.attention_config.backend_per_kind
        and parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
        and not getattr(speculation, "enable_adaptive_verification", False)
    )


def _check(vllm_config: Any, model_config: Any, mla_backend: Any) -> None:
    if model_config.is_multimodal_model:
        raise ValueError(
            f"{model_config.model} is multimodal, and fusewright quantises only text models as they load;"
            " write its text model with `fusewright quantize`, and serve that"
        )
    if model_config.runner_type == "pooling":
        raise ValueError(
            f"vLLM would run {model_config.model} for embeddings or scores, and fusewright serves only generation;"
            " accepted for --runner: generate"
        )
    if vllm_config.cache_config.cache_dtype == caches.MXFP4 and mla_backend is None:
        raise ValueError(
            f"--kv-cache-dtype {caches.MXFP4} needs fusewright's MLA backend, and so an MLA model in float16 or"
            " bfloat16, with no --attention-backend and no context parallelism"
        )


@contextlib.contextmanager
def _selecting(attention_config: Any, backend: Any) -> Iterator[None]:
    """Only while this model is built, since a draft model shares the config."""
    previous = attention_config.backend
    attention_config.backend = backend or previous
    try:
        yield
    finally:
        attention_config.backend = previous


def _fuse_attention(model: Any, vllm_config: Any) -> str:
    warm = warming.OnFirstStep(vllm_config)
    layers = [module for module in model.modules() if type(module) is Attention]
    served = sum(grouped.take_over(layer, warm) for layer in layers)
    served += sum(isinstance(getattr(module, "impl", None), latent.Impl) for module in model.modules())
    fused = sum(fused_grouped.fuse(module) or fused_latent.fuse(module, warm) for module in list(model.modules()))
    operators.cut_graphs(vllm_config.compilation_config)
    return f"{served} attention layers, {fused} of them fused with RoPE"


def _fuse_norms(model: Any, vllm_config: Any, runners: list[Any]) -> list[Any]:
    """vLLM fuses a norm with the all-reduce before it, and with the sum of shared and routed experts. Those stay."""
    if vllm_config.parallel_config.tensor_parallel_size > 1:
        return []
    names: tuple[str, ...] = ("post_attention_layernorm",)
    names += () if any(runner.shared_experts is not None for runner in runners) else ("input_layernorm",)
    return [module for name, module in model.named_modules() if name.endswith(names) and norms.fuse(module)]


def _key_compiled_graphs(model: Any, vllm_config: Any) -> None:
    """vLLM's cache of compiled graphs knows a model by its path, but the files there may be quantised anew."""
    traced = [(type(module).__mro__[:2], linear.formats(module)) for module in model.modules()]
    digest = hashlib.sha256(repr((fusewright.__version__, traced)).encode()).hexdigest()
    vllm_config.additional_config[config.NAME] = vllm_config.additional_config.get(config.NAME, "") + digest


def _put_kernels_in(model: Any, vllm_config: Any, routing: dict[str, Any] | None, like: torch.Tensor) -> None:
    """Those beside the products, and then compiles all. `like` has the activations' dtype and device."""
    runners = [module for module in model.modules() if isinstance(module, MoERunner)]
    routes = [experts.take_over_routing(runner, routing) for runner in runners]
    with_dense_router = [runner for runner in runners if routing is not None and routers.fuse(runner, like.dtype)]
    summary = _fuse_attention(model, vllm_config) if _may_take_attention(vllm_config) else "no attention layer"
    fused_norms = _fuse_norms(model, vllm_config, runners)
    _key_compiled_graphs(model, vllm_config)
    logger.info("fusewright runs the linear layers, %d layers of experts and %s", len(runners), summary)

    sizes = warming.sizes_up_to(vllm_config.scheduler_config.max_num_batched_tokens)
    gathered = warming.sizes_up_to(sizes[0] * vllm_config.parallel_config.data_parallel_size)
    work = linear.work(model, like, sizes) + experts.work(runners, routes, like, gathered)
    warming.warm(work + routers.work(with_dense_router, like) + norms.work(fused_norms, like, sizes))


class Loader(BaseModelLoader):
    def open(self, model_config: Any, device: torch.device) -> Source:
        options = self.load_config.model_loader_extra_config
        return Source.open(model_config.model, model_config.revision, model_config.dtype, device, options)

    def download_model(self, model_config: Any) -> None:
        """Opening the checkpoint does."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        backend = latent.select(vllm_config, model_config) if _may_take_attention(vllm_config) else None
        _check(vllm_config, model_config, backend)
        self._device = torch.device(self.load_config.device or vllm_config.device_config.device)
        self._source = self.open(model_config, self._device)
        self._source.complete(model_config.hf_config)
        with _selecting(vllm_config.attention_config, backend):
            model = super().load_model(vllm_config, model_config, prefix)
        routing = self._source.routing(model_config.hf_config)
        del self._source
        _put_kernels_in(model, vllm_config, routing, torch.empty(0, dtype=model_config.dtype, device=self._device))
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        if not hasattr(self, "_source"):
            raise NotImplementedError("fusewright cannot reload weights in place; start the engine again")
        placing.load(model, self._source.weights, model_config.dtype, self._device)
        for layer in model.modules():
            if isinstance(layer, experts.RoutedExperts):
                experts.fill(layer, functools.partial(self._source.experts, extract_layer_index(layer.layer_name)))


def _choosing(stock: type) -> type:
    """`stock` for every model but ours."""

    class Choosing(stock):
        stands_for = stock

        def __init__(self, load_config: Any) -> None:
            options = load_config.model_loader_extra_config
            theirs = {name: value for name, value in options.items() if name not in OPTIONS}
            super().__init__(dataclasses.replace(load_config, model_loader_extra_config=theirs))
            self._ours = Loader(load_config)

        def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
            loader: Any = self._ours if model_config.quantization == config.NAME else super()
            return loader.load_model(vllm_config, model_config, prefix)

    return Choosing


def install() -> None:
    """vLLM picks a loader by `--load-format` alone, so ours steps in front of the usual one."""
    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    for name in LOAD_FORMATS:
        if not hasattr(loaders[name], "stands_for"):
            loaders[name] = _choosing(loaders[name])
