"""vLLM's CPU platform, without the compiled operators that it needs, and with short cuts for tiny models."""

import functools
import gc
import os

import torch
from vllm.platforms.cpu import CpuPlatform


@functools.cache
def _save_time():
    """vLLM's sampler runs in Triton's interpreter, which our patches speed up. Its collections take seconds."""
    from triton.runtime.interpreter import GridExecutor

    from fusewright.runtime.interpreter import exact_floats

    GridExecutor.__call__ = exact_floats()(GridExecutor.__call__)
    gc.collect = lambda *generation: 0


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from plain_delta_net import delta_net
        from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

        gdn_attention.register_cpu_gdn_attention_ops()
        torch.ops.vllm.cpu_gdn_attention_core = delta_net
        # vLLM's own MLA on a CPU cannot continue a prompt. Ours can, so these settings are put back.
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        kept = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = kept
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # or each rank imports vLLM again

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        _save_time()
        return selected_backend.get_path() if attn_selector_config.use_mla else "plain_attention.Backend"
