"""A decode step over a model's modules, at about ten launches a layer. Importing this needs transformers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from fusewright.attention.append.api import append
from fusewright.attention.decode.api import decode
from fusewright.models import structure
from fusewright.models.checkpoints.layers import dense_weight
from fusewright.models.generation import forward, projections, support
from fusewright.models.generation.projections import Joiner
from fusewright.models.latent import layers as latent
from fusewright.models.latent import scales
from fusewright.models.latent.history import LatentHistory
from fusewright.norm.add_rms.api import add_rms


class _History(DynamicLayer):
    """A layer of transformers' cache that fills given tensors [requests, KV heads, capacity, D] from their start."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self._stores = keys, values

    def update(self, key_states: Tensor, value_states: Tensor, *others: Any, **named: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        keys, values = (store[:, :, : start + key_states.shape[2]] for store in self._stores)
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values


class GroupedAttention:
    def __init__(self, layer: Any, join: Joiner, requests: int, capacity: int, like: Tensor) -> None:
        self._layer, self._project = layer, join(layer.q_proj, layer.k_proj, layer.v_proj)
        shape = requests, layer.config.num_key_value_heads, capacity, layer.head_dim
        self._cache = like.new_zeros(shape), like.new_zeros(shape)

    def history(self, requests: slice) -> DynamicLayer:
        """Where the model's own forward writes these requests' prompts."""
        return _History(*(each[requests] for each in self._cache))

    def __call__(self, x: Tensor, places: latent.Places) -> Tensor:
        layer, is_normed = self._layer, hasattr(self._layer, "q_norm")
        q, k, v = (each.unflatten(1, (-1, layer.head_dim)) for each in self._project(x))
        q_weight, k_weight = (layer.q_norm.weight, layer.k_norm.weight) if is_normed else (None, None)
        eps = layer.q_norm.variance_epsilon if is_normed else 0.0
        q = append(q, k, v, q_weight, k_weight, *self._cache, places.positions, places.cos_sin, eps)
        return layer.o_proj(decode(q, *self._cache, places.lengths, layer.scaling).flatten(1))


class LatentAttention:
    def __init__(
        self, layer: Any, join: Joiner, requests: int, capacity: int, like: Tensor, format: str, input_norm: Any,
        cos_sin: Tensor,
    ) -> None:  # fmt: skip
        self._layer, self._expansion = layer, dense_weight(layer.kv_b_proj, like.dtype)
        self._project = join(layer.q_proj if layer.q_lora_rank is None else layer.q_a_proj, layer.kv_a_proj_with_mqa)
        scale = scales.fp8_scale(layer, input_norm, cos_sin, like.dtype) if format == "fp8" else None
        self._cache = latent.empty_cache(layer, requests, capacity, format, like.dtype, like.device, scale)

    def history(self, requests: slice) -> DynamicLayer:
        return LatentHistory(self._cache[requests], self._expansion.dtype, is_borrowed=True)

    def __call__(self, x: Tensor, places: latent.Places) -> Tensor:
        layer, (q, compressed) = self._layer, self._project(x)
        if layer.q_lora_rank is not None:
            norm = layer.q_a_layernorm
            q = layer.q_b_proj(add_rms(None, q, None, norm.weight, norm.variance_epsilon)[1])
        return layer.o_proj(latent.attend(layer, q, compressed, self._expansion, self._cache, places, latent.rope_style(layer)))


def _groups(lengths: Sequence[int]) -> Iterator[slice]:
    """Runs of requests that fit one forward when they are padded to their longest. A long one goes alone."""
    start, longest = 0, 0
    for index, length in enumerate(lengths):
        longest = max(longest, length)
        if index > start and (index + 1 - start) * longest > forward.PREFILL_TOKENS:
            yield slice(start, index)
            start, longest = index, length
    yield slice(start, len(lengths))


class FusedDecoder:
    """Each request's tokens lie at the start of its part of the cache. All that a step changes is on the device.

    Args:
        like: a tensor with the dtype and device of the activations.
        format: of an MLA model's cache.
    """

    def __init__(self, model: Any, requests: int, capacity: int, like: Tensor, format: str) -> None:
        self._model, self._trunk, device = model, model.model, like.device
        self._layers = list(self._trunk.layers[: model.config.num_hidden_layers])
        ones = torch.ones(requests, 1, dtype=torch.float32, device=device)
        cos_sin = structure.angle_table(self._trunk.rotary_emb(ones, torch.arange(capacity, device=device)[None]))
        join, sizes = Joiner(), (requests, capacity, like)
        self._attentions = [
            LatentAttention(layer.self_attn, join, *sizes, format, layer.input_layernorm, cos_sin)
            if latent.is_latent(layer.self_attn)
            else GroupedAttention(layer.self_attn, join, *sizes)
            for layer in self._layers
        ]
        only_expert = torch.zeros_like(ones, dtype=torch.int32), ones
        self._blocks = [projections.feed_forward(support.feed_forward(layer), only_expert) for layer in self._layers]
        # One tensor, so that one launch advances all three. Its rows start at multiples of 16 bytes.
        self._counters = torch.zeros(3, requests + -requests % 4, dtype=torch.int32, device=device)
        slots, lengths, positions = self._counters[:, :requests]
        self._places, self._capacity = latent.Places(slots, lengths, None, positions, cos_sin), capacity

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.lm_head(hidden)
        return logits / self._model.config.logits_scaling if hasattr(self._model, "logits_scaling") else logits

    def _last_states(self, prompts: Sequence[Tensor], requests: slice) -> list[Tensor]:
        """Padding is on the right, where no token sees it and decoding overwrites it. So no mask is needed."""
        ids = pad_sequence(list(prompts), batch_first=True).to(self._counters.device)
        layers: list[Any] = [attention.history(requests) for attention in self._attentions]
        cache, states = {forward.cache_keyword(self._trunk): Cache(layers=layers)}, {}
        for start in range(0, ids.shape[1], size := forward.PREFILL_TOKENS):
            hidden = self._trunk(input_ids=ids[:, start : start + size], use_cache=True, **cache)[0]
            for index, prompt in enumerate(prompts):
                if start < len(prompt) <= start + size:
                    states[index] = hidden[index, len(prompt) - 1 - start].clone()
        return [states[index] for index in range(len(prompts))]

    def prefill(self, prompts: Sequence[Tensor]) -> Tensor:
        """Caches the prompts, and returns the logits [B, V] that follow them."""
        lengths = list(map(len, prompts))
        counts = [(index * self._capacity + length, length + 1, length) for index, length in enumerate(lengths)]
        self._counters[:, : len(prompts)] = torch.tensor(counts, dtype=torch.int32).T
        states = [state for group in _groups(lengths) for state in self._last_states(prompts[group], group)]
        return self._logits(torch.stack(states))

    def step(self, tokens: Tensor) -> Tensor:
        """Caches one more token of each request, and returns the logits that follow it."""

        def add_norm(norm: Any, update: Tensor, extra: Tensor | None = None) -> tuple[Tensor, Tensor]:
            return add_rms(residual, update, extra, norm.weight, norm.variance_epsilon, multiplier)

        residual: Tensor | None = None
        update, extra = self._trunk.embed_tokens(tokens), None
        multiplier = getattr(self._trunk, "embedding_multiplier", 1.0)
        for layer, attention, block in zip(self._layers, self._attentions, self._blocks, strict=True):
            residual, x = add_norm(layer.input_layernorm, update, extra)
            multiplier = getattr(layer, "residual_multiplier", 1.0)
            residual, x = add_norm(layer.post_attention_layernorm, attention(x, self._places))
            update, extra = block(x)
        logits = self._logits(add_norm(self._trunk.norm, update, extra)[1])
        self._counters += 1
        return logits
