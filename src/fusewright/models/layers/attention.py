"""Grouped-query attention (GQA) and its KV cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewright import attention, gdn
from fusewright.attention.flash.config import MAX_DIM as MAX_FLASH_DIM
from fusewright.models.layers import linear
from fusewright.models.layers.batch import MAX_STEP_TOKENS, Batch, Room, Rows, Span, Spans, Unsupported
from fusewright.models.layers.norm import Norm
from fusewright.models.layers.rope import Rope

MAX_HEAD_DIM = 512  # of `attention.decode`


class Attention:
    """A `Mixer`. With a window, its cache is a ring that holds the window and the tokens of one step.

    Args:
        module: has `head_dim`, `scaling`, `o_proj`, and `qkv_proj` or `q_proj`, `k_proj` and `v_proj`. If `v_proj` is
            None, the values are the keys' projection.
        rope: None for a layer without RoPE.
        q_norm, k_norm, v_norm: over each head, or over all heads if the weight is that wide.
        sinks: [heads].
        query_scale: from positions [T] to what multiplies their queries [T].
        shares: the earlier layer whose keys and values this one reads. It then projects only queries.
        gated: in `q_proj`, each head's query is followed by a gate, whose sigmoid multiplies that head's output.
    """

    recurrent_size = 0
    _cache: tuple[Tensor, Tensor]  # keys and values [requests, size, KV heads, D]
    _size: int
    _is_ring: bool

    def __init__(
        self, module: Any, rope: Rope | None, *, window: int | None = None, q_norm: Norm | None = None,
        k_norm: Norm | None = None, v_norm: Norm | None = None, sinks: Tensor | None = None,
        soft_cap: float | None = None, query_scale: Callable[[Tensor], Tensor] | None = None,
        shares: "Attention | None" = None, gated: bool = False,
    ) -> None:  # fmt: skip
        self.module, self.rope, self.window, self.shares = module, rope, window, shares
        self._dim, self._query_scale, self._is_shared = module.head_dim, query_scale, False
        self._norms, self._is_gated = [q_norm, k_norm, v_norm], gated
        self._softmax: dict[str, Any] = dict(sm_scale=module.scaling, sinks=sinks, soft_cap=soft_cap)
        if self._dim > MAX_HEAD_DIM:
            raise Unsupported(f"its heads are wider than {MAX_HEAD_DIM}")
        if shares is not None:
            if shares.window != window or shares.shares is not None:
                raise Unsupported("one of its layers reads the KV cache of a layer of another kind")
            shares._is_shared = True

    def bypassed(self) -> list[nn.Module]:
        return [self.module, *(norm.module for norm in self._norms if norm is not None)]

    def _heads(self, room: Room) -> tuple[int, int]:
        config = self.module.config
        heads = room.once(("heads", id(config)), lambda: config.num_attention_heads)
        return heads, heads // self.module.num_key_value_groups

    def _slots(self, capacity: int) -> int:
        """Of each request."""
        if self.window is None:
            return capacity
        return min(capacity, (-(-self.window // MAX_STEP_TOKENS) + 1) * MAX_STEP_TOKENS)

    def state_bytes(self, room: Room, capacity: int) -> int:
        if self.shares is not None:
            return 0
        return 2 * room.requests * self._slots(capacity) * self._heads(room)[1] * self._dim * room.dtype.itemsize

    def allocate(self, room: Room, input_norm: Norm) -> None:
        module, self._out = self.module, self.module.o_proj
        self._options = self._append_options(room)
        if self.shares is not None:
            self._project = linear.joined(room, module.q_proj)
            self._cache, self._size, self._is_ring = self.shares._cache, self.shares._size, self.shares._is_ring
            self.token_bytes: int = self.shares.token_bytes
            return
        (heads, kv_heads), whole = self._heads(room), module._modules.get("qkv_proj")
        if whole is not None:
            sizes = [count * self._dim for count in (heads, kv_heads, kv_heads)]
            self._project = lambda x: whole(x).split_with_sizes(sizes, 1)
        else:
            parts = module.q_proj, module.k_proj, module.v_proj
            self._project = linear.joined(room, *(part for part in parts if part is not None))
        self._size = self._slots(room.capacity)
        self._is_ring = self._size < room.capacity
        shape = 2, room.requests, kv_heads, self._size, self._dim
        keys, values = torch.zeros(shape, dtype=room.dtype, device=room.device).transpose(2, 3).unbind()
        self._cache = keys, values
        self.token_bytes = 2 * kv_heads * self._dim * room.dtype.itemsize

    def _append_options(self, room: Room) -> dict[str, Any]:
        """`attention.append` takes the norms of single heads. Any others stay in `_apart`, and run before it."""
        options: dict[str, Any] = {}
        if self.rope is not None:
            options["cos_sin"] = self.rope.table(room)
        if (scale := self._query_scale) is not None:
            options["q_scales"] = scale(torch.arange(room.capacity, device=room.device)).float()
        self._apart, first = {}, None
        for place, norm in enumerate(self._norms):
            if norm is None:
                continue
            fits = norm.weight is None if place == 2 else norm.weight is not None and len(norm.weight) == self._dim
            if not (fits and norm.is_like(first := first or norm)):
                self._apart[place] = norm
                continue
            options |= dict(norm_v=True) if place == 2 else {"qk"[place] + "_weight": norm.weight}
            options |= dict(eps=norm.eps, weight_offset=norm.offset)
        return options

    def can_resume(self, position: int, written: int) -> bool:
        return max(position + 1 - (self.window or position + 1), 0) >= written - self._size

    def _projected(self, x: Tensor) -> tuple[Sequence[Tensor], Tensor | None]:
        """q with any k and v, and any gate [T, heads, D]."""
        if not self._is_gated:
            return self._project(x), None
        both, *kv = self._project(x)
        q, gate = both.unflatten(1, (-1, 2, self._dim)).unbind(2)
        return (q, *kv), gate

    def _output(self, out: Tensor, gate: Tensor | None) -> Tensor:
        """From [T, heads, D]."""
        return self._out((out if gate is None else gdn.gated_norm(out, gate, None, gate="sigmoid")).flatten(1))

    def _append(self, projected: Sequence[Tensor], batch: Batch, slots: Tensor, return_kv: bool = False) -> Any:
        """Normalises and rotates, writes to the cache, and returns q [T, heads, D]."""
        parts, tokens = list(projected), batch.tokens.shape[0]
        if len(parts) == 2:
            parts.append(parts[1])
        for place, norm in self._apart.items():
            width = self._dim if norm.weight is None else len(norm.weight)
            parts[place] = norm(parts[place].reshape(-1, width))
        q, *kv = [part.view(tokens, -1, self._dim) for part in parts]
        if self.shares is not None:
            return attention.append(q, None, None, None, None, None, batch.positions, **self._options)
        return attention.append(
            q, kv[0], kv[1], *self._cache, slots, batch.positions,
            ring=self._is_ring, return_kv=return_kv, **self._options,
        )  # fmt: skip

    def _rings(self, batch: Batch) -> Tensor:
        """The first slot of each token's ring, or −1."""
        return batch.once(("rings", self._size), lambda: (batch.requests * self._size).clamp(min=-1))

    def step(self, x: Tensor, batch: Rows) -> Tensor:
        parts, gate = self._projected(x)
        q = self._append(parts, batch, self._rings(batch) if self._is_ring else batch.slots)
        out = attention.decode(
            q.view(batch.lengths.shape[0], -1, *q.shape[1:]), *self._cache, batch.lengths,
            page_table=batch.page_table, window=self.window, ring=self._is_ring, **self._softmax,
        )  # fmt: skip
        return self._output(out.view(q.shape), gate)

    def _last_rings(self, batch: Spans) -> Tensor:
        """`_rings` for the tokens that no later one of their span would overwrite."""
        rings = self._rings(batch).clone()
        for span in batch.spans:
            if span.end - span.start > self._size:
                rings[span.rows.start : span.rows.stop - self._size] = -1
        return rings

    def _before(self, span: Span, batch: Spans) -> list[list[Tensor]]:
        """Copies of the ring's keys and values that the span's first token sees, oldest first."""
        assert self.window is not None
        if (first := max(span.start - self.window + 1, 0)) == span.start:
            return [[], []]
        device, key = batch.slots.device, ("places", first, span.start, self._size)
        places = batch.once(key, lambda: torch.arange(first, span.start, device=device) % self._size)
        return [[each[span.request].index_select(0, places)] for each in self._cache]

    def _append_spans(self, parts: Sequence[Tensor], batch: Spans) -> tuple[Tensor, list[Any]]:
        """q, and for each span the keys and values [keys, KV heads, D] that it may see, its own last."""
        if not self._is_ring:
            q = self._append(parts, batch, batch.slots)
            firsts = [max(span.start + 1 - (self.window or span.end), 0) for span in batch.spans]
            pairs = zip(batch.spans, firsts, strict=True)
            return q, [[each[span.request, first : span.end] for each in self._cache] for span, first in pairs]
        if self.shares is not None:
            return self._append(parts, batch, batch.slots), batch.once(self.shares, list)
        earlier = [self._before(span, batch) for span in batch.spans]
        q, *new = self._append(parts, batch, batch.once(("last", self._size), lambda: self._last_rings(batch)), True)
        seen = [
            [concatenated([*old, each[span.rows]]) for old, each in zip(olds, new, strict=True)]
            for span, olds in zip(batch.spans, earlier, strict=True)
        ]
        return q, batch.once(self, lambda: seen) if self._is_shared else seen

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Spans) -> Tensor:
        """Causal attention for one span, all [1, tokens, heads, D]."""
        queries, keys, window, mask = q.shape[1], k.shape[1], self.window, None
        if self._dim > MAX_FLASH_DIM or self._dim % 8:
            lengths = batch.once(("length", keys), lambda: batch.slots.new_full((1,), keys))
            return attention.decode(q, k, v, lengths, window=window, **self._softmax)
        if window is not None and window < keys:
            mask = batch.once(
                ("mask", queries, keys, window),
                lambda: attention.masks.sliding_window(keys, window, seqlen_q=queries, device=q.device),
            )
        return attention.attention(q, k, v, mask, causal=True, **self._softmax)

    def prefill(self, x: Tensor, batch: Spans) -> Tensor:
        parts, gate = self._projected(x)
        q, seen = self._append_spans(parts, batch)
        pairs = zip(batch.spans, seen, strict=True)
        outs = [self._attend(q[None, span.rows], k[None], v[None], batch)[0] for span, (k, v) in pairs]
        return self._output(concatenated(outs), gate)


def concatenated(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
