"""The attention backend for grouped-query models.

It extends the backend that vLLM chose for a layer, and takes the steps in which every request has equally few new
tokens: decoding, and checking speculated tokens. Prompts and the cache's layout stay that backend's.
"""

import functools
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionType

from fusewright import attention
from fusewright.vllm import warming

EXTENDED = ("FLASH_ATTN", "TRITON_ATTN")  # these have one layout, and the same names in their metadata
MAX_QUERY_TOKENS = 8


def keys_and_values(cache: Tensor) -> tuple[Tensor, Tensor]:
    """vLLM's [pages, KV heads, page size, 2 × D] as two of [pages, page size, KV heads, D]."""
    keys, values = cache.transpose(1, 2).chunk(2, -1)
    return keys, values


def longest_query(vllm_config: Any) -> int:
    return min(warming.longest_query(vllm_config), MAX_QUERY_TOKENS)


class Builder:
    """Adds `is_decode` to the metadata."""

    vllm_config: Any

    @classmethod
    def get_cudagraph_support(cls, *arguments: Any, **named: Any) -> Any:
        """A graph that was captured on our kernel cannot be replayed for a batch with a prompt in it."""
        support = super().get_cudagraph_support(*arguments, **named)  # type: ignore[misc]
        return AttentionCGSupport.UNIFORM_BATCH if support == AttentionCGSupport.ALWAYS else support

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        step = common_attn_metadata
        is_decode = (
            step.max_query_len <= longest_query(self.vllm_config)
            and step.num_reqs * step.max_query_len == step.num_actual_tokens
            and step.causal is True
            and not common_prefix_len
            and _is_uniform(step)
        )
        # A fast build leaves out FlashAttention's schedule, which takes three launches.
        metadata = super().build(common_prefix_len, step, fast_build or is_decode)  # type: ignore[misc]
        metadata.is_decode = is_decode
        return metadata


def _is_uniform(step: Any) -> bool:
    """Whether all requests have equally many tokens, but for padding, which comes last and has none."""
    if step.max_query_len == 1:
        return True
    lengths = step.query_start_loc_cpu[: step.num_reqs + 1].diff().tolist()
    return not any(lengths[lengths.count(step.max_query_len) :])


class Impl(AttentionImpl):
    scale: float
    sinks: Tensor | None
    logits_soft_cap: float | None
    warm: warming.OnFirstStep

    def _decode(self, layer: Any, q: Tensor, cache: Tensor, lengths: Tensor, table: Tensor, out: Tensor) -> None:
        attention.decode(
            q.unflatten(0, (len(lengths), -1)), *keys_and_values(cache), lengths, page_table=table,
            sm_scale=self.scale, window=layer.sliding_window, sinks=self.sinks, soft_cap=self.logits_soft_cap or None,
            out=out.unflatten(0, (len(lengths), -1)),
        )  # fmt: skip

    def _work(self, layer: Any, q: Tensor, cache: Tensor, table: Tensor) -> warming.Work:
        def step(tokens: int, requests: int) -> None:
            like = q.new_empty_strided((requests * tokens, *q.shape[1:]), q.stride())
            pages = table.new_empty_strided((requests, table.shape[1]), table.stride())
            self._decode(layer, like, cache, table.new_zeros(requests), pages, q.new_empty(like.shape))

        batches = range(self.warm.vllm_config.scheduler_config.max_num_seqs, 0, -1)
        return [(functools.partial(step, 1 + more), batches) for more in range(longest_query(self.warm.vllm_config))]

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, attn_metadata: Any,
        output: Tensor, **named: Any,
    ) -> Tensor:  # fmt: skip
        step = attn_metadata
        if step is not None:
            self.warm(
                self, query, lambda: [query[0], kv_cache[0], step.block_table[0], layer.sliding_window, self.sinks],
                lambda: self._work(layer, query, kv_cache, step.block_table),
            )  # fmt: skip
        if step is None or not step.is_decode:
            return super().forward(layer, query, key, value, kv_cache, step, output=output, **named)
        tokens = step.num_actual_tokens
        requests = tokens // step.max_query_len
        lengths, table = step.seq_lens[:requests], step.block_table[:requests]
        self._decode(layer, query[:tokens], kv_cache, lengths, table, output[:tokens])
        return output


@functools.cache
def extended(mixin: type, stock: type) -> type:
    return type(stock)(f"Fusewright{stock.__name__}", (mixin, stock), {})


@functools.cache
def _backend(stock: Any) -> type:
    impl, builder = extended(Impl, stock.get_impl_cls()), extended(Builder, stock.get_builder_cls())
    methods = dict(get_impl_cls=staticmethod(lambda: impl), get_builder_cls=staticmethod(lambda: builder))
    return type(stock)(f"Fusewright{stock.__name__}", (stock,), methods)


def take_over(layer: Any, warm: warming.OnFirstStep) -> bool:
    """Gives an `Attention` layer this backend, unless it has a setting that only vLLM's serve."""
    is_served = (
        layer.attn_backend.get_name() in EXTENDED
        and type(layer.impl) is layer.attn_backend.get_impl_cls()
        and layer.attn_type == AttentionType.DECODER
        and layer.kv_cache_torch_dtype == layer.dtype
        and layer.head_size == layer.head_size_v
        and layer.impl.alibi_slopes is None
        and getattr(layer.impl, "chunk_lookback", -1) < 0
    )
    if is_served:
        layer.attn_backend = _backend(layer.attn_backend)
        layer.impl.__class__ = layer.attn_backend.get_impl_cls()
        layer.impl.warm = warm
    return is_served
