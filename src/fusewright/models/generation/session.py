"""Keeping a KV cache and its CUDA graph from one call of `generate` to the next."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.models.generation import fingerprint, replay
from fusewright.models.generation.loop import Loop
from fusewright.runtime import checks

MIN_TOKENS = 8192  # that a session's cache has room for by default, over all its requests


class Session:
    """Holds the KV cache and the CUDA graph of the last `generate` that it was given to.

    The next call prefills only the tokens from where each prompt departs from that call's text. The cache is used only
    if the model is unchanged, down to a checksum of its weights. A call that fails or is interrupted leaves the session
    empty. `clear`, the end of a `with` block, or dropping the session frees what it holds, which includes references to
    the model.

    Args:
        max_tokens: the room to make for each request. By default twice what the first call needs, and at least 8,192
            over all requests. A call that needs more starts again with a larger cache.
    """

    def __init__(self, max_tokens: int | None = None) -> None:
        if max_tokens is not None:
            checks.integer("max_tokens", max_tokens, 1)
        self.max_tokens = max_tokens
        self._held: dict[str, Kept] = {}

    def clear(self) -> None:
        self._held = {}  # a call that is running puts its state into the old one

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.max_tokens,)  # a copy starts empty

    def _room(self, requests: int, tokens: int, context: int | None) -> int:
        wanted = self.max_tokens if tokens <= (self.max_tokens or 0) else max(2 * tokens, MIN_TOKENS // requests)
        return max(tokens, min(wanted or 0, context or wanted or 0))

    def _borrow(self) -> tuple["Kept | None", Callable[["Kept"], None]]:
        """Empties the session, so that no other thread gets the state. Only a call that ends well gives one back."""
        held = self._held
        return held.pop("state", None), partial(held.__setitem__, "state")


def _common_length(one: Tensor, other: Tensor) -> int:
    count = min(len(one), len(other))
    differing = (one[:count] != other[:count]).nonzero()
    return int(differing[0]) if len(differing) else count


class Kept:
    """A loop over a fused decoder, with the texts in its cache and the model that they came from.

    Args:
        key: the settings of a call that its graph and cache depend on.
    """

    def __init__(self, loop: Loop, structure: fingerprint.Structure, key: Hashable) -> None:
        self.loop, self._structure, self._key, room = loop, structure, key, loop.decoder.room
        self._texts = [torch.empty(0, dtype=torch.int64, device="cpu")] * room.requests
        self._written = [0] * room.requests
        self._checksums: Callable[[], Any] = partial(fingerprint.checksums, structure.tensors)
        if loop.graph:
            self._checksums = replay.Replayed(self._checksums, room.device)
        self._expected = self._checksums()  # before the first prefill makes anything from the weights

    def fits(self, structure: fingerprint.Structure, key: Hashable, tokens: int) -> bool:
        return key == self._key and tokens <= self.loop.decoder.room.capacity and self._structure.is_same(structure)

    def resume(self, prompts: Sequence[Tensor]) -> tuple[Tensor, int] | None:
        """The logits after the prompts and the number of tokens that were reused, or None if the weights have changed.

        The host launches the prefill while the GPU reads the weights.
        """
        decoder, found, cached = self.loop.decoder, self._checksums(), []
        for request, (prompt, text) in enumerate(zip(prompts, self._texts, strict=True)):
            count = _common_length(prompt[:-1], text)
            cached.append(count if decoder.can_resume(count, self._written[request]) else 0)
        self._written = [written if count else 0 for written, count in zip(self._written, cached, strict=True)]
        logits = decoder.prefill(prompts, cached)
        return (logits, sum(cached)) if torch.equal(found, self._expected) else None

    def note(self, prompts: Sequence[Tensor], answers: Sequence[list[int]]) -> None:
        """Ends a call. An answer's last token may not be in the cache, and steps that ran past it may be."""
        if self.loop.graph:
            self.loop.decoder.capture_short_prefill()
        for request, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            self._texts[request] = torch.cat((prompt, prompt.new_tensor(answer[:-1])))
            self._written[request] = max(self._written[request], len(prompt) + self.loop.steps)
