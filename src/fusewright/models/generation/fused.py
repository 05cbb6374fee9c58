"""Prefill and decode steps on our own layers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.models.generation import replay
from fusewright.models.layers import Decoder
from fusewright.models.layers.batch import MAX_STEP_TOKENS, Batch, Room, Rows, Span, Spans
from fusewright.runtime import checks

CHUNK_TOKENS, CPU_CHUNK_TOKENS = 8192, 1024  # that a prefill takes at a time
ROW_TOKENS = 8  # the most query tokens that the decode kernels are tuned for
SHORT_TOKENS = MAX_STEP_TOKENS // 2, MAX_STEP_TOKENS  # a short prefill is padded to one of these, and each has a graph
MAX_CACHED_TOKENS = 2**30


def check_room(requests: int, capacity: int) -> None:
    checks.integer("the number of prompts times the tokens of the longest", requests * capacity, 1, MAX_CACHED_TOKENS)


def _chunks(parts: Sequence[tuple[int, int, int]], size: int, multiple: int) -> Iterator[list[Span]]:
    """Lays (request, start, end) out in chunks of up to `size` tokens.

    With a `multiple` above 1, each is padded to it on the left and never cut.
    """
    spans: list[Span] = []
    for request, start, end in parts:
        padding = (start - end) % multiple
        while start < end:
            used = spans[-1].rows.stop if spans else 0
            if spans and used + (padding + end - start if multiple > 1 else 1) > size:
                yield spans
                spans, used = [], 0
            count = end - start if multiple > 1 else min(end - start, size - used)
            spans.append(Span(request, start, start + count, slice(used + padding, used + padding + count)))
            start += count
    if spans:
        yield spans


def _batch(table: Tensor, count: int, spans: list[Span] | None) -> Batch:
    tokens, positions, requests, slots = table[:4, :count]
    if spans is not None:
        return Spans(tokens.long(), positions, requests, slots, spans)
    lengths, owners = table[4:6, : count // ROW_TOKENS]
    return Rows(tokens.long(), positions, requests, slots, lengths, owners[:, None])


def _short_logits(decoder: Decoder, table: Tensor, requests: int, room: Room | None = None) -> Tensor:
    """A whole prefill, for which the host need not know what the table holds."""
    states = decoder.states(_batch(table, table.shape[1], None), room)
    return decoder.logits(states.index_select(0, table[6, :requests]))


def _quickly(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A CPU's step is many small PyTorch calls, each of which costs less in inference mode."""

    @functools.wraps(method)
    def run(self: "FusedDecoder", *arguments: Any) -> Tensor:
        with torch.no_grad() if self.room.has_kernels else torch.inference_mode():
            return method(self, *arguments)

    return run


class FusedDecoder:
    """Each request's tokens lie at the start of its part of the cache. All that a step changes is on the device."""

    def __init__(self, decoder: Decoder, room: Room) -> None:
        self.decoder, self.room, self._is_allocated = decoder, room, False
        self._graphs: dict[int, tuple[Tensor, replay.Replayed]] = {}  # of short prefills, each with its table
        # One tensor, so that one launch advances the first three rows. They start at multiples of 16 bytes.
        self._counters = torch.zeros(4, room.requests + -room.requests % 4, dtype=torch.int32, device=room.device)
        self._advancing, unused = self._counters[:3], self._counters[0]
        positions, slots, lengths, requests = self._counters[:, : room.requests]
        self._step = Rows(unused, positions, requests, slots, lengths, None)
        size = sum(block.mixer.recurrent_size for block in decoder.blocks)
        self._recurrent = room.recurrent = torch.zeros(room.requests, size, dtype=torch.float32, device=room.device)
        self._saved, self._saved_lengths = self._recurrent[:0], [0] * room.requests

    def state_bytes(self, capacity: int) -> int:
        """In a session, which has the recurrent states twice."""
        caches = sum(block.mixer.state_bytes(self.room, capacity) for block in self.decoder.blocks)
        return caches + 2 * self._recurrent.nbytes

    def enlarge(self, capacity: int) -> None:
        """Before the first prefill."""
        check_room(self.room.requests, capacity)
        self.room.capacity = capacity

    def _table(self, prompts: Sequence[Tensor], spans: list[Span], count: int) -> Tensor:
        """All that the layers are told of `count` tokens, so that it reaches the device in one copy."""
        table = torch.zeros(7, count + -count % 4, dtype=torch.int32, device="cpu")
        tokens, positions, requests, slots, lengths, owners, last_rows = table.numpy()
        requests[:] = slots[:] = -1
        for request, start, end, rows in spans:
            tokens[rows], positions[rows], requests[rows] = prompts[request][start:end], range(start, end), request
            slots[rows] = positions[rows] + request * self.room.capacity
        if spans:
            lasts, row_count = slice(ROW_TOKENS - 1, spans[-1].rows.stop, ROW_TOKENS), spans[-1].rows.stop // ROW_TOKENS
            lengths[:row_count], owners[:row_count] = positions[lasts] + 1, requests[lasts]
            last_rows[: len(spans)] = [span.rows.stop - 1 for span in spans]
        return table

    def _unallocated(self) -> Room | None:
        room, self._is_allocated = None if self._is_allocated else self.room, True
        return room

    def _states(self, prompts: Sequence[Tensor], spans: list[Span], as_rows: bool) -> Tensor:
        count = spans[-1].rows.stop
        table = self._table(prompts, spans, count).to(self.room.device, non_blocking=True)
        return self.decoder.states(_batch(table, count, None if as_rows else spans), self._unallocated())

    def _short_count(self, prompts: Sequence[Tensor], cached: Sequence[int]) -> int | None:
        """The rows of a short prefill of these prompts, if they fit one. A GPU pads alike with and without a graph."""
        new = (len(prompt) - count for prompt, count in zip(prompts, cached, strict=True))
        rows = sum(count + -count % ROW_TOKENS for count in new)
        if not self.room.has_kernels or rows > SHORT_TOKENS[-1]:
            return None
        is_padded = self._graphs or self.room.device.type == "cuda"
        return next(count for count in SHORT_TOKENS if rows <= count) if is_padded else rows

    def _short_prefill(self, table: Tensor) -> Tensor:
        if table.shape[1] not in self._graphs:
            table = table.to(self.room.device, non_blocking=True)
            return _short_logits(self.decoder, table, self.room.requests, self._unallocated())
        captured, replayed = self._graphs[table.shape[1]]
        captured.copy_(table, non_blocking=True)
        return replayed()

    def capture_short_prefill(self) -> None:
        """From now on, up to `MAX_STEP_TOKENS` new tokens are one replay. Launching them takes longer than they do."""
        for count in SHORT_TOKENS:
            if self.room.has_kernels and count not in self._graphs and self.room.requests * ROW_TOKENS <= count:
                table = self._table([], [], count).to(self.room.device)
                logits = functools.partial(_short_logits, self.decoder, table, self.room.requests)
                replayed = replay.Replayed(logits, table.device)
                replayed()  # on padding alone, which changes no state
                self._graphs[count] = table, replayed

    def would_replay(self, prompts: Sequence[Tensor], cached: Sequence[int]) -> bool:
        return self._short_count(prompts, cached) in self._graphs

    def _layout(self, parts: list[tuple[int, int, int]]) -> Iterator[tuple[list[Span], bool]]:
        """On a GPU, requests with few new tokens take the step's kernels, all in the same launches."""
        most, size = (MAX_STEP_TOKENS, CHUNK_TOKENS) if self.room.has_kernels else (0, CPU_CHUNK_TOKENS)
        for spans in _chunks([part for part in parts if part[2] - part[1] > most], size, 1):
            yield spans, False
        for spans in _chunks([part for part in parts if part[2] - part[1] <= most], size, ROW_TOKENS):
            yield spans, True

    def _forget(self, cached: Sequence[int]) -> None:
        """Clears the recurrent states of the requests that start anew."""
        if self._is_allocated and self._recurrent.shape[1]:
            fresh = [request for request, count in enumerate(cached) if not count]
            for rows in fresh if any(cached) else [slice(None)]:
                self._recurrent[rows] = 0

    @_quickly
    def prefill(self, prompts: Sequence[Tensor], cached: Sequence[int] | None = None) -> Tensor:
        """Caches the prompts, but for the first `cached` tokens of each, and returns the logits [B, V] that follow."""
        ends, capacity = list(map(len, prompts)), self.room.capacity
        lasts: dict[int, Tensor] = {}
        counts = [(end, request * capacity + end, end + 1, request) for request, end in enumerate(ends)]
        self._counters[:, : len(ends)].copy_(torch.tensor(counts, dtype=torch.int32, device="cpu").T, non_blocking=True)
        parts = list(zip(range(len(ends)), cached := cached or [0] * len(ends), ends, strict=True))
        self._forget(cached)
        if count := self._short_count(prompts, cached):
            return self._short_prefill(self._table(prompts, next(_chunks(parts, count, ROW_TOKENS)), count))
        for spans, as_rows in self._layout(parts):
            states = self._states(prompts, spans, as_rows)
            if ending := [span for span in spans if span.end == ends[span.request]]:
                rows = torch.stack([states[span.rows.stop - 1] for span in ending])
                lasts.update(zip((span.request for span in ending), rows, strict=True))
            del states
        return self.decoder.logits(torch.stack([lasts[request] for request in range(len(ends))]))

    @_quickly
    def step(self, tokens: Tensor) -> Tensor:
        """Caches one more token of each request, and returns the logits that follow it."""
        self._step.tokens = tokens
        logits = self.decoder.logits(self.decoder.states(self._step))
        self._advancing += 1
        return logits

    def resumable(self, request: int, position: int, written: int) -> int:
        """Where `prefill_saving` can go on from, at most `position`, after the request has taken `written` tokens."""
        if self._recurrent.shape[1]:
            position = saved if (saved := self._saved_lengths[request]) <= position else 0
        return position if all(block.mixer.can_resume(position, written) for block in self.decoder.blocks) else 0

    @_quickly
    def prefill_saving(self, prompts: Sequence[Tensor], cached: Sequence[int], margin: int) -> Tensor:
        """`prefill` for a session. A recurrent state cannot be cut back, so it goes on from a copy, and leaves one.

        That is taken `margin` tokens before the ends of the prompts, or as near to there as the shortest allows.
        """
        if not self._recurrent.shape[1]:
            return self.prefill(prompts, cached)
        if any(cached):
            self._recurrent.copy_(self._saved)
        new = [len(prompt) - count for prompt, count in zip(prompts, cached, strict=True)]
        if max(new) <= margin:
            self._saved_lengths = list(cached)
            return self.prefill(prompts, cached)
        margin = min(margin, min(new) - 1)
        self._saved_lengths = [len(prompt) - margin for prompt in prompts]
        logits = self.prefill([prompt[: len(prompt) - margin] for prompt in prompts], cached)
        self._saved = self._saved.copy_(self._recurrent) if len(self._saved) else self._recurrent.clone()
        return self.prefill(prompts, self._saved_lengths) if margin else logits
