"""Multi-head latent attention (MLA) and its latent cache."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusewright import attention, mla
from fusewright.attention.flash.config import MAX_DIM as MAX_FLASH_DIM
from fusewright.models.latent import layers as latent
from fusewright.models.latent import scales
from fusewright.models.layers import linear
from fusewright.models.layers.attention import concatenated
from fusewright.models.layers.batch import Room, Rows, Span, Spans, Unsupported
from fusewright.models.layers.norm import Norm
from fusewright.models.layers.rope import Rope

EXPANDED_TOKENS = 8192  # of the cache, that a prefill expands into keys and values at a time


class LatentAttention:
    """A `Mixer`. A step attends in absorbed form. A prefill expands the latents, a bounded number at a time.

    Args:
        style: of the RoPE, as in `mla.rope_append`.
    """

    window: int | None = None
    recurrent_size = 0

    def __init__(self, module: Any, rope: Rope, *, style: str) -> None:
        if not latent.is_latent(module):
            raise Unsupported(f"the fused step does not know the forward of its {type(module).__name__}")
        if reason := latent.unsupported_sizes(module) or latent.unsupported_parts(module):
            raise Unsupported(reason)
        widths = module.qk_nope_head_dim + module.qk_rope_head_dim, module.v_head_dim
        if any(width % 8 or width > MAX_FLASH_DIM for width in widths):
            raise Unsupported(f"the widths of its heads are not multiples of 8 up to {MAX_FLASH_DIM}")
        self.module, self.rope, self._style = module, rope, style
        self._norm = Norm(module.kv_a_layernorm)
        self._q_norm = None if module.q_lora_rank is None else Norm(module.q_a_layernorm)

    def bypassed(self) -> list[nn.Module]:
        return [self.module, *(norm.module for norm in (self._norm, self._q_norm) if norm is not None)]

    def state_bytes(self, room: Room, capacity: int) -> int:
        module = self.module
        expansion = module.num_heads * (module.qk_nope_head_dim + module.v_head_dim) * module.kv_lora_rank
        cache = room.requests * capacity * (module.kv_lora_rank + module.qk_rope_head_dim)
        return (expansion + cache) * room.dtype.itemsize

    def allocate(self, room: Room, input_norm: Norm) -> None:
        module, self._cos_sin = self.module, self.rope.table(room)
        self._expansion = latent.expansion_weight(module, room.dtype)
        query = module.q_proj if self._q_norm is None else module.q_a_proj
        self._joined = linear.joined(room, query, module.kv_a_proj_with_mqa)
        scale = scales.fp8_scale(module, input_norm.module, self._cos_sin, room.dtype) if room.format == "fp8" else None
        self._cache = latent.empty_cache(
            module, room.requests, room.capacity, room.format, room.dtype, room.device, scale
        )
        self.token_bytes = self._cache.data.shape[-1] * self._cache.data.itemsize

    def can_resume(self, position: int, written: int) -> bool:
        return True

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, compressed = self._joined(x)
        return q if self._q_norm is None else self.module.q_b_proj(self._q_norm(q)), compressed

    def step(self, x: Tensor, batch: Rows) -> Tensor:
        places = latent.Places(batch.slots, batch.lengths, None, batch.positions, self._cos_sin, batch.page_table)
        mixed = latent.attend(self.module, *self._project(x), self._expansion, self._cache, places, self._style)
        return self.module.o_proj(mixed)

    def _attend(self, q: Tensor, rows: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        """From q [1, queries, heads, D] to cache rows [keys, width]. The LSE is [1, queries, heads]."""
        module, (keys, _), heads = self.module, rows.shape, q.shape[2]
        latents, rotated = rows.split_with_sizes((module.kv_lora_rank, module.qk_rope_head_dim), 1)
        expanded = functional.linear(latents, self._expansion).view(1, keys, heads, -1)
        plain, v = expanded.split_with_sizes((module.qk_nope_head_dim, module.v_head_dim), 3)
        k = torch.cat((plain, rotated[None, :, None].expand(1, keys, heads, -1)), 3)
        out, lse = attention.attention(q, k, v, causal=causal, sm_scale=module.scaling, return_lse=True)
        return out, lse.mT

    def _attend_span(self, q: Tensor, new: Tensor, span: Span) -> Tensor:
        out, lse = self._attend(q, new, causal=True)
        base = span.request * self._cache.shape[1]
        for first in range(0, span.start, EXPANDED_TOKENS):
            slots = torch.arange(base + first, base + min(first + EXPANDED_TOKENS, span.start), device=q.device)
            part, part_lse = self._attend(q, mla.gather(self._cache, slots, q.dtype), causal=False)
            out, lse = mla.merge((out, part), (lse, part_lse))
        return out[0]

    def prefill(self, x: Tensor, batch: Spans) -> Tensor:
        """The new tokens see each other at full precision, whatever the cache's format."""
        module, tokens, (q, compressed) = self.module, x.shape[0], self._project(x)
        q, width = q.view(tokens, module.num_heads, -1), module.kv_lora_rank
        rotated = q.new_empty(tokens, module.num_heads, module.qk_rope_head_dim)
        unrotated = q[..., module.qk_nope_head_dim :]
        new = compressed.new_empty(compressed.shape)
        mla.rope_append(
            mla.LatentCache(new, "native", latent_dim=width), unrotated, compressed[:, :width], compressed[:, width:],
            batch.once("rows", lambda: torch.arange(tokens, dtype=torch.int32, device=x.device)),
            batch.positions, self._cos_sin,
            style=self._style, norm_weight=self._norm.weight, eps=self._norm.eps, q_out=rotated,
        )  # fmt: skip
        unrotated.copy_(rotated)
        mla.append(self._cache, new, batch.slots)
        outs = [self._attend_span(q[None, span.rows], new[span.rows], span) for span in batch.spans]
        return module.o_proj(concatenated(outs).flatten(1))
