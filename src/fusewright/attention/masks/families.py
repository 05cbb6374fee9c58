"""The twelve families of masks in the FlashMask paper.

Lengths are lists or tensors, for one sequence or with a batch dimension in front; zeros may pad them. `seqlen` is
their longest total unless it is given, as it must be with lengths on a GPU. Later tokens see nothing and are not seen.
"""

import random

import torch

from fusewright.attention.masks import ranges, reference
from fusewright.attention.masks.interval import IntervalMask, hidden_from, seen_by
from fusewright.attention.masks.ranges import OPEN, Device, Integers, Window
from fusewright.runtime import checks


def _keys(seqlen: int, device: Device) -> torch.Tensor:
    ranges.check_length("seqlen", seqlen)
    return torch.arange(seqlen, device=device)[None]


def band(
    seqlen: int, window: Window, *, causal: bool = False, seqlen_q: int | None = None, device: Device = None
) -> IntervalMask:
    """A query sees window[0] keys before its own and window[1] after; None is no limit. `seqlen` counts the keys."""
    start = torch.zeros_like(_keys(seqlen, device))
    seqlen_q = seqlen if seqlen_q is None else seqlen_q
    ranges.check_length("seqlen_q", seqlen_q)
    own_rows = reference.own_rows(seqlen_q, seqlen, start.device)
    return seen_by(*ranges.narrowed(start, start + seqlen_q, own_rows, window), causal, seqlen_q)


def full(seqlen: int, *, seqlen_q: int | None = None, device: Device = None) -> IntervalMask:
    """Every query sees every key."""
    return band(seqlen, OPEN, seqlen_q=seqlen_q, device=device)


def causal(seqlen: int, *, seqlen_q: int | None = None, device: Device = None) -> IntervalMask:
    """The last query sees every key, and each earlier one a key fewer."""
    return band(seqlen, OPEN, causal=True, seqlen_q=seqlen_q, device=device)


def sliding_window(seqlen: int, size: int, *, seqlen_q: int | None = None, device: Device = None) -> IntervalMask:
    """Causal. A query sees `size` keys, its own among them."""
    checks.integer("size", size, 1)
    return band(seqlen, (size - 1, None), causal=True, seqlen_q=seqlen_q, device=device)


def global_sliding_window(seqlen: int, global_tokens: int, reach: int, *, device: Device = None) -> IntervalMask:
    """Not causal. The first tokens see all and are seen by all; the others see `reach` keys either way."""
    checks.integer("global_tokens", global_tokens, 0)
    checks.integer("reach", reach, 0)
    keys = _keys(seqlen, device)
    reach, first_local = min(reach, seqlen), torch.full_like(keys, min(global_tokens, seqlen))
    end = (keys >= first_local) * seqlen
    return hidden_from(keys + reach + 1, end, first_local, keys - reach, causal=False, seqlen_q=seqlen)


def causal_document(lengths: Integers, seqlen: int | None = None, *, device: Device = None) -> IntervalMask:
    """A query sees its own document, up to itself."""
    return IntervalMask.from_lengths(lengths, seqlen, causal=True, device=device)


def document(lengths: Integers, seqlen: int | None = None, *, device: Device = None) -> IntervalMask:
    """A query sees all of its own document."""
    return IntervalMask.from_lengths(lengths, seqlen, causal=False, device=device)


def shared_question(lengths: Integers, seqlen: int | None = None, *, device: Device = None) -> IntervalMask:
    """Causal documents, each a question and its answers. An answer sees the question and itself.

    `lengths` is [documents, 1 + answers], with the question first. Documents may differ in their number of answers.
    """
    seqlen = ranges.total_length(lengths, seqlen, "documents", "1 + answers")
    parts = ranges.batched("lengths", lengths, device, "documents", "1 + answers")
    checks.integer("the number of parts of a document", parts.shape[2], 1)
    part = ranges.documents(ranges.offsets_of(parts.flatten(1)), seqlen)
    whole = ranges.documents(ranges.offsets_of(parts.sum(2)), seqlen)
    return seen_by(part.start, torch.where(part.number % parts.shape[2] == 0, whole.end, part.end), True, seqlen)


def causal_blockwise(lengths: Integers, seqlen: int | None = None, *, device: Device = None) -> IntervalMask:
    """Causal documents, but the last one also sees all the earlier ones."""
    seqlen = ranges.total_length(lengths, seqlen, "documents")
    offsets = ranges.offsets_of(ranges.batched("lengths", lengths, device, "documents"))
    total = offsets[:, -1:]
    last_start = (offsets * (offsets < total)).amax(1, keepdim=True)
    end = ranges.documents(offsets, seqlen).end
    return hidden_from(end, last_start, total, torch.full_like(total, seqlen), causal=True, seqlen_q=seqlen)


def prefix_lm_document(
    lengths: Integers, prefixes: Integers, seqlen: int | None = None, *, device: Device = None
) -> IntervalMask:
    """Causal documents, whose first `prefixes` tokens also see each other."""
    seqlen = ranges.total_length(lengths, seqlen, "documents")
    lengths = ranges.batched("lengths", lengths, device, "documents")
    prefixes = ranges.batched("prefixes", prefixes, lengths.device, "documents")
    checks.shape("prefixes", prefixes, *lengths.shape)
    keys, (number, start, end) = _keys(seqlen, lengths.device), ranges.documents(ranges.offsets_of(lengths), seqlen)
    prefix = torch.nn.functional.pad(prefixes, (0, 1)).gather(1, number.clamp(min=0))
    return seen_by(torch.where(keys < start + prefix, start, keys), end, False, seqlen)


def prefix_lm_causal(seqlen: int, prefix: int | Integers, *, device: Device = None) -> IntervalMask:
    """Causal, but the first `prefix` tokens also see each other. That is one number, or one for each sequence."""
    prefixes = ranges.batched("prefix", prefix, device)[:, None]
    keys = _keys(seqlen, prefixes.device)
    return seen_by(keys * (keys >= prefixes), torch.full_like(keys, seqlen), False, seqlen)


def qk_sparse(seqlen: int, spans: Integers, *, device: Device = None) -> IntervalMask:
    """Causal, but a row within a span sees no key of that span. `spans` is [spans, 2]: each one's start and end."""
    spans = torch.nn.functional.pad(ranges.batched("spans", spans, device, "spans", 2), (0, 0, 0, 1))
    keys, starts, ends = _keys(seqlen, spans.device), spans[..., :1], spans[..., 1:]
    end = (ends * (starts <= keys)).amax(1)
    zero = torch.zeros_like(end)
    return hidden_from(zero, end, zero, zero, causal=True, seqlen_q=seqlen)


def random_eviction(seqlen: int, first_row: int, *, seed: int, device: Device = None) -> IntervalMask:
    """Causal. From `first_row` on, each row drops one earlier key for good. A seed gives the same mask everywhere."""
    ranges.check_length("seqlen", seqlen)
    checks.integer("first_row", first_row, 1)
    checks.integer("seed", seed, 0)
    draw, kept, ends = random.Random(int(seed)).random, list(range(min(first_row, seqlen))), [seqlen] * seqlen
    for row in range(first_row, seqlen):
        place = int(draw() * first_row)
        ends[kept[place]], kept[place] = row, row
    end = ranges.moved(torch.tensor([ends], dtype=torch.int64), device)
    return seen_by(torch.zeros_like(end), end, True, seqlen)
