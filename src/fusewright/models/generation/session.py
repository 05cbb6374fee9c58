"""Keeping a KV cache and its CUDA graphs from one call of `generate` to the next."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusewright import moe
from fusewright.models.generation import decoders, fingerprint
from fusewright.models.generation.fused import ROW_TOKENS, FusedDecoder
from fusewright.models.generation.loop import Loop
from fusewright.runtime import checks
from fusewright.runtime.sizes import padded

MIN_TOKENS = 8192  # that a session's cache has room for by default, over all its requests
MIN_OWN_TOKENS = 4096  # the same for a model's own session


class Session:
    """Holds the KV cache and the CUDA graphs of the last `generate` that it was given to.

    The next call prefills only the tokens from where each prompt departs from that call's text. The cache is used only
    if the model is unchanged, down to a checksum of its weights. A call that fails or is interrupted leaves the session
    empty. `clear`, the end of a `with` block, or dropping the session frees what it holds, which includes references to
    the model's layers.

    Args:
        max_tokens: the room to make for each request. By default twice what the first call needs, and at least 8,192
            over all requests. A call that needs more starts again with a larger cache.
    """

    # How far before a prompt's end a recurrent state is saved. A chat template may drop the last few in the next turn.
    _margin = ROW_TOKENS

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

    def _capacity(self, decoder: FusedDecoder, tokens: int, context: int | None) -> int | None:
        """The room to make for each request of a call, or None if its cache is not to be kept."""
        usual = max(2 * tokens, MIN_TOKENS // decoder.room.requests)
        wanted = self.max_tokens if self.max_tokens and tokens <= self.max_tokens else usual
        return decoders.capacity_for(max(tokens, min(wanted, context or wanted)))

    def _reusable(self, kept: "Kept", prompts: Sequence[Tensor], tokens: int, context: int | None) -> list[int] | None:
        """How many tokens of each prompt to take from the cache, or None if the call needs another cache."""
        return kept.cached(prompts) if tokens <= kept.loop.decoder.room.capacity else None

    def _borrow(self) -> tuple["Kept | None", Callable[["Kept"], None]]:
        """Empties the session, so that no other thread gets the state. Only a call that ends well gives one back."""
        held = self._held
        return held.pop("state", None), partial(held.__setitem__, "state")


class OwnSession(Session):
    """What a model keeps unasked: only a small cache, and of its tokens only those of a conversation that goes on.

    Any other call gets the cache's size and the kernels that it would get as the first, and so the same bits.
    """

    _margin = 0

    @classmethod
    def of(cls, model: nn.Module) -> Session:
        if (found := vars(model).get(fingerprint.SESSION)) is None:
            found = vars(model)[fingerprint.SESSION] = cls()
        return found

    @staticmethod
    def drop(model: nn.Module) -> None:
        vars(model).pop(fingerprint.SESSION, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickle of the model needs nothing of ours

    def _capacity(self, decoder: FusedDecoder, tokens: int, context: int | None) -> int | None:
        wanted = padded(max(tokens * 3 // 2, MIN_OWN_TOKENS // decoder.room.requests))
        sizes = (decoders.capacity_for(max(tokens, min(each, context or each))) for each in (wanted, wanted // 2, 0))
        most = decoders.spare_bytes(decoder.room.device)
        return next((size for size in sizes if decoder.state_bytes(size) <= most), None)

    def _reusable(self, kept: "Kept", prompts: Sequence[Tensor], tokens: int, context: int | None) -> list[int] | None:
        if kept.is_continued_by(prompts):
            return super()._reusable(kept, prompts, tokens, context)
        decoder = kept.loop.decoder
        return [0] * len(prompts) if self._capacity(decoder, tokens, context) == decoder.room.capacity else None


def _common_length(one: Tensor, other: Tensor) -> int:
    count = min(len(one), len(other))
    differing = (one[:count] != other[:count]).nonzero()
    return int(differing[0]) if len(differing) else count


def _release(reference: Callable[[], "Kept | None"], _: object) -> None:
    if (kept := reference()) is not None:
        kept.loop = kept._structure = None


class Kept:
    """A loop over a fused decoder, with the texts in its cache and the model that they came from.

    It lets go of the loop as soon as any of the model's memory is freed, as when the model is moved or cast.

    Args:
        key: the settings of a call that its graphs and cache depend on.
        margin: as in `FusedDecoder.prefill_saving`.
    """

    def __init__(
        self, loop: Loop, modules: Sequence[nn.Module], structure: fingerprint.Structure, key: Hashable, margin: int
    ) -> None:
        self.loop: Any = loop
        self._structure: Any = structure
        self._key, self._margin, room = key, margin, loop.decoder.room
        self._texts = [torch.empty(0, dtype=torch.int64, device="cpu")] * room.requests
        self._asked, self._written = [0] * room.requests, [0] * room.requests
        # Layers may keep what they made from any weight but the experts'. Those matter only to the cache's contents.
        tables = {child for each in modules if type(each) is moe.Experts for child in each.children()}
        use_kernel, on_freed = room.has_kernels and room.device.type == "cuda", partial(_release, weakref.ref(self))
        large = [each for each in fingerprint.tensors_of(tables) if each is not None]
        places = {each.untyped_storage().data_ptr() for each in large}  # a shared expert may lie in its table's
        rest = fingerprint.tensors_of(each for each in modules if each not in tables)
        rest = [each for each in rest if each is not None and each.untyped_storage().data_ptr() not in places]
        self._memories = [fingerprint.Memory(some, room.device, use_kernel, on_freed) for some in (rest, large)]
        self._checksums: list[Tensor] = []  # of the first so many memories

    def fits(self, key: Hashable) -> bool:
        """Then its graphs are safe to replay, though they may be those of another model."""
        return self.loop is not None and key == self._key and all(each.is_in_place() for each in self._memories)

    def is_continued_by(self, prompts: Sequence[Tensor]) -> bool:
        """Whether each begins with the whole of the last call's prompt, and is longer."""
        return all(
            len(prompt) > asked and torch.equal(prompt[:asked], text[:asked])
            for prompt, text, asked in zip(prompts, self._texts, self._asked, strict=True)
        )

    def cached(self, prompts: Sequence[Tensor]) -> list[int]:
        counts = (_common_length(prompt[:-1], text) for prompt, text in zip(prompts, self._texts, strict=True))
        return [self.loop.decoder.resumable(index, count, self._written[index]) for index, count in enumerate(counts)]

    def resume(
        self, prompts: Sequence[Tensor], cached: list[int], structure: Callable[[], fingerprint.Structure]
    ) -> Tensor | None:
        """The logits after the prompts, or None if the model has changed.

        The host looks at the model while the GPU reads its weights. A replay runs none of its code, so need not wait.
        """
        decoder, earlier = self.loop.decoder, self._structure
        del self._checksums[len(self._memories) if any(cached) else 1 :]
        found = [memory.checksums() for memory in self._memories[: len(self._checksums)]]
        self._written = [written if count else 0 for written, count in zip(self._written, cached, strict=True)]
        prefill = partial(decoder.prefill_saving, prompts, cached, self._margin)
        logits = prefill() if decoder.would_replay(prompts, cached) else None
        if not earlier.is_same(structure()):
            return None
        logits = prefill() if logits is None else logits
        return logits if all(map(torch.equal, found, self._checksums)) else None

    def seal(self) -> None:
        """Takes the checksums that it lacks. It comes after the prefill, and before any code of the caller's runs."""
        if self.loop is not None:
            self._checksums += [memory.checksums() for memory in self._memories[len(self._checksums) :]]

    def note(self, prompts: Sequence[Tensor], answers: Sequence[list[int]]) -> None:
        """Ends a call. An answer's last token may not be in the cache, and steps that ran past it may be."""
        if (loop := self.loop) is None:
            return
        if loop.graph:
            loop.decoder.capture_short_prefill()
        for request, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            self._texts[request], self._asked[request] = (
                torch.cat((prompt, prompt.new_tensor(answer[:-1]))),
                len(prompt),
            )
            self._written[request] = max(self._written[request], len(prompt) + loop.steps)
