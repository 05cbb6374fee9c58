"""A layer of transformers' cache that keeps its tokens in an `mla.LatentCache`. Importing this needs transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from fusewright import mla
from fusewright.formats import fp8

GROWTH = 256  # tokens. `mla.decode` plans anew for each capacity
HEADROOM = 8  # of an FP8 cache, over the largest magnitude that it is first given


class LatentHistory(DynamicLayer):
    """To the stock layer it is a `DynamicLayer`, whose keys are the latents and whose values are the rotated keys.

    Args:
        rows: [requests, capacity, width], with no tokens yet. It is replaced by a larger one when it is full.
        dtype: of the model's activations.
        calibrates: whether the first tokens set the scale of an "fp8" cache.
    """

    def __init__(self, rows: mla.LatentCache, dtype: torch.dtype, calibrates: bool = True) -> None:
        self.rows, self.length, self.calibrates = rows, 0, calibrates
        self.dtype, self.device, self.is_initialized = dtype, rows.device, True

    def _slots(self, start: int, end: int) -> Tensor:
        requests, capacity, _ = self.rows.shape
        firsts = torch.arange(0, requests * capacity, capacity, device=self.device)
        return (firsts[:, None] + torch.arange(start, end, device=self.device)).flatten()

    def _held(self) -> Tensor:
        """[requests, 1, length, width]."""
        if self.rows.format == "native":
            return self.rows.data[:, None, : self.length]
        held = mla.gather(self.rows, self._slots(0, self.length), self.dtype)
        return held.view(self.rows.shape[0], 1, self.length, self.rows.width)

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return self._held()[..., : self.rows.latent_dim]

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._held()[..., self.rows.latent_dim :]

    def _reallocate(self, requests: int, tokens: int) -> None:
        old, capacity = self.rows, (tokens * 9 // 8 // GROWTH + 1) * GROWTH
        scale = old.scale.clone() if old.format == "fp8" and old.scale is not None else None
        shape = requests, capacity, old.width
        self.rows = mla.LatentCache.empty(shape, old.format, scale, self.device, old.latent_dim, self.dtype)
        if self.length:
            self.rows.data[:, : self.length] = old.data[:, : self.length]
            if old.format == "mxfp4" and old.scale is not None and self.rows.scale is not None:
                self.rows.scale[:, : self.length] = old.scale[:, : self.length]

    def reserve(self, requests: int, count: int) -> None:
        """Makes room for `count` more tokens of each request."""
        held, capacity, _ = self.rows.shape
        if self.length and requests != held:
            raise ValueError(f"the batch has {requests} requests; accepted: {held}, as in the cache")
        is_frozen = self.rows.data.is_inference() and not torch.is_inference_mode_enabled()
        if self.length + count > capacity or requests != held or is_frozen:
            self._reallocate(requests, self.length + count)

    def update(self, key_states: Tensor, value_states: Tensor, *others: Any, **named: Any) -> tuple[Tensor, Tensor]:
        """The new tokens are returned as they came, so a prompt attends to itself at full precision."""
        requests, _, count, latent = key_states.shape
        self.reserve(requests, count)
        new = torch.cat((key_states, value_states), -1)
        if self.calibrates and self.rows.format == "fp8" and self.rows.scale is not None:
            # With a power of two, how a request's values round does not depend on its neighbours.
            self.rows.scale.copy_((fp8.tensor_scale(new.detach()) * HEADROOM).log2().ceil().exp2())
        mla.append(self.rows, new.flatten(0, 2), self._slots(self.length, self.length + count))
        if self.length:
            whole = torch.cat((self._held(), new), 2)
            key_states, value_states = whole[..., :latent], whole[..., latent:]
        self.length, self.calibrates = self.length + count, False
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length, self.calibrates = 0, True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; accepted: minus the number of tokens")
        self.length = max(0, self.length + int(tokens_to_remove))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.rows = self.rows[torch.as_tensor(indices, device=self.device)]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.rows.shape[0]).repeat_interleave(repeats))
