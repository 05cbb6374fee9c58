"""Paged causal attention in plain PyTorch, with the name, the layout and the metadata of vLLM's Triton backend."""

from types import SimpleNamespace

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        step = common_attn_metadata
        names = "num_actual_tokens", "max_query_len", "query_start_loc", "seq_lens"
        return SimpleNamespace(block_table=step.block_table_tensor, **{name: getattr(step, name) for name in names})


class Impl(AttentionImpl):
    def __init__(self, heads, head_size, scale, kv_heads, alibi_slopes, window, dtype, soft_cap, *rest, sinks=None):
        self.scale, self.alibi_slopes, self.logits_soft_cap, self.sinks = scale, alibi_slopes, soft_cap, sinks

    def do_kv_cache_update(self, layer, key, value, cache, slots):
        if cache.numel():  # [pages, KV heads, page size, 2 × head size]
            size, live = cache.shape[2], slots >= 0
            cache[slots[live] // size, :, slots[live] % size] = torch.cat([key, value], -1)[: len(slots)][live]

    def _attend(self, q, k, v, window):
        k, v = (each.repeat_interleave(len(q) // len(k), 0).float() for each in (k, v))
        scores = q.float() @ k.mT * self.scale
        if self.logits_soft_cap:
            scores = (scores / self.logits_soft_cap).tanh() * self.logits_soft_cap
        distances = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        hidden = (distances < 0) | (distances >= (window or k.shape[1]))
        scores = scores.masked_fill(hidden, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if self.sinks is None else total.logaddexp(self.sinks.float()[:, None, None])
        return (scores - total).exp() @ v.masked_fill(hidden.all(0)[:, None], 0)

    def forward(self, layer, query, key, value, cache, step, output, **named):
        if step is None:
            return output.zero_()
        starts = step.query_start_loc.tolist()
        for first, last, length, pages in zip(starts, starts[1:], step.seq_lens.tolist(), step.block_table):  # noqa: B905
            k, v = cache[pages[: -(-length // cache.shape[2])]].transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, -1)
            mixed = self._attend(query[first:last].transpose(0, 1), k, v, layer.sliding_window)
            output[first:last] = mixed.transpose(0, 1)
        return output


class Backend(AttentionBackend):
    supported_dtypes = [torch.float32, torch.float16, torch.bfloat16]
    forward_includes_kv_cache_update = False
    get_name = staticmethod(lambda: "TRITON_ATTN")
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: Builder)
