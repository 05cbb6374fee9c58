"""The attention backend for MLA: `mla.decode` for new tokens, and vLLM's own attention for prompts."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

from fusewright import mla
from fusewright.runtime import checks
from fusewright.vllm import caches, versions, warming

NAME = "FUSEWRIGHT_MLA"
PAGE_SIZE = 64


class Builder(common.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = common.QueryLenSupport.UNIFORM


class Impl(common.MLACommonImpl):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.supports_quant_query_input = False  # queries keep 16 bits, whatever the cache has

    def cache(self, data: Tensor, scale: Tensor) -> mla.LatentCache:
        return caches.latent_cache(data, self.kv_cache_dtype, scale, self.kv_lora_rank, self.head_size)

    def decode(self, q: Tensor, cache: mla.LatentCache, lengths: Tensor, table: Tensor) -> Tensor:
        """q [tokens, heads, width], equally many for each request, to [tokens, heads, latent width]."""
        q = q.unflatten(0, (len(lengths), -1))
        return mla.decode(q, cache, lengths, sm_scale=self.scale, page_table=table).flatten(0, 1)

    def do_kv_cache_update(
        self, latent: Tensor, key: Tensor, data: Tensor, slots: Tensor, dtype: str, scale: Tensor, *rest: Any
    ) -> None:
        if data.numel():
            rows = torch.cat([latent, key.flatten(1)], 1)[: len(slots)]
            mla.append(self.cache(data, scale), rows, slots)

    def forward_mqa(self, q: Any, data: Tensor, metadata: Any, layer: Any) -> tuple[Tensor, None]:
        q, step = q if isinstance(q, Tensor) else torch.cat(q, -1), metadata.decode
        return self.decode(q, self.cache(data, layer._k_scale), step.seq_lens, step.block_table), None

    def _compute_prefill_context(self, q: Tensor, data: Tensor, metadata: Any, scale: Tensor) -> Any:
        """Attention from a prompt's new tokens to its cached ones, and its LSE. vLLM cannot read rows in MXFP4."""
        if self.kv_cache_dtype != caches.MXFP4:
            return super()._compute_prefill_context(q, data, metadata, scale)
        prompts, page_size, totals = metadata.prefill, data.shape[1], None
        for chunk in prompts.chunked_context.chunks:
            requests = chunk.token_to_seq[: chunk.num_context_tokens].long()
            places = torch.arange(len(requests), device=q.device) - chunk.cu_seq_lens[requests] + chunk.starts[requests]
            pages = prompts.block_table[chunk.request_slice][requests, places // page_size].long()
            rows = mla.gather(self.cache(data, scale), pages * page_size + places % page_size, q.dtype)
            expanded = self.kv_b_proj(rows[:, : self.kv_lora_rank])[0].unflatten(1, (self.num_heads, -1))
            k, v = expanded.split([self.qk_nope_head_dim, self.v_head_dim], -1)
            k = self._concat_k_nope_k_pe(k, rows[:, None, self.kv_lora_rank :])
            found = prompts.prefill_backend.run_prefill_context_chunk(chunk=chunk, q=q[chunk.token_slice], k=k, v=v)
            totals = totals or common.init_mla_context_partial(prompts.chunked_context, *found, num_tokens=len(q))
            common.accumulate_mla_context_chunk(chunk, *found, *totals)
        return totals

    def decoding_work(
        self, vllm_config: Any, cache: mla.LatentCache, table: Tensor, dtype: torch.dtype
    ) -> warming.Work:
        def step(tokens: int, requests: int) -> None:
            q = table.new_empty(requests * tokens, self.num_heads, self.head_size, dtype=dtype)
            pages = table.new_empty_strided((requests, table.shape[1]), table.stride())
            self.decode(q, cache, table.new_zeros(requests), pages)

        batches = range(vllm_config.scheduler_config.max_num_seqs, 0, -1)
        return [(functools.partial(step, 1 + more), batches) for more in range(warming.longest_query(vllm_config))]


class Backend(versions.BackendSizes, common.MLACommonBackend):
    supported_dtypes = list(checks.HALF_DTYPES)
    supported_kv_cache_dtypes = list(caches.FORMATS)

    @staticmethod
    def get_name() -> str:
        return versions.backend_name(NAME)

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(*spec: object, **named: object) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE


def select(vllm_config: Any, model_config: Any) -> Any:
    """The member of vLLM's list of backends that means this one, or None if it does not serve the model."""
    is_served = (
        model_config.use_mla
        and not hasattr(model_config.hf_text_config, "index_topk")
        and model_config.dtype in checks.HALF_DTYPES
        and vllm_config.cache_config.cache_dtype in caches.FORMATS
    )
    return versions.register_backend(NAME, f"{__name__}.Backend") if is_served else None
