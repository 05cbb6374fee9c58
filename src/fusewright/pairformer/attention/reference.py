"""Triangle attention in plain PyTorch, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fusewright.pairformer.attention.call import Call, Forward, Gradients, as_given, as_stored

MAX_SCORES = 2**26  # that are held at once


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scores(call: Call) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, their scores, and which of their keys are valid. A row with no valid key scores 0 everywhere."""
    (batch, rows, *_), keys = call.q.shape, call.k.shape[3]
    mask = call.q.new_ones((), dtype=torch.bool) if call.mask is None else call.mask != 0
    mask, step = mask.expand(batch, rows, 1, 1, keys), max(1, MAX_SCORES // max(1, call.bias.numel()))
    for start in range(0, rows, step):
        part = slice(start, start + step)
        q, k, valid = _wide(call.q[:, part]), _wide(call.k[:, part]), mask[:, part]
        hidden = torch.where(valid.any(-1, keepdim=True), -torch.inf, 0).to(q.dtype)
        yield part, torch.where(valid, call.scale * q @ k.mT + call.bias.to(q.dtype), hidden), valid


def _new(like: Tensor, by_columns: bool) -> tuple[Tensor, Tensor]:
    """A result as it is stored, and a view of it with the shape of `like`."""
    stored = like.new_empty(as_stored(like, by_columns).shape)
    return stored, as_given(stored, by_columns)


def forward(call: Forward) -> list[Tensor]:
    stored, out = _new(call.q, call.by_columns)
    lse = call.q.new_empty(call.q.shape[:4], dtype=torch.promote_types(call.q.dtype, torch.float32))
    with torch.autocast(call.q.device.type, enabled=False):
        for part, scores, _ in _scores(call):
            out[:, part], lse[:, part] = scores.softmax(-1) @ _wide(call.v[:, part]), scores.logsumexp(-1)
    return [stored, lse]


def backward(call: Gradients) -> list[Tensor]:
    stored, (dq, dk, dv) = zip(*[_new(t, call.by_columns) for t in (call.q, call.k, call.v)], strict=True)
    d_bias = call.lse.new_zeros(call.bias.shape)
    with torch.autocast(call.q.device.type, enabled=False):
        for part, scores, valid in _scores(call):
            q, k, v, d_out = (
                _wide(t[:, part]) for t in (call.q, call.k, call.v, as_given(call.d_out, call.by_columns))
            )
            p, dp = scores.softmax(-1), d_out @ v.mT
            d_scores = torch.where(valid, p * (dp - (p * dp).sum(-1, keepdim=True)), 0)
            dq[:, part], dk[:, part] = call.scale * d_scores @ k, call.scale * d_scores.mT @ q
            dv[:, part] = p.mT @ d_out
            d_bias += d_scores.sum(1, keepdim=True)
    return [*stored, d_bias.to(call.bias.dtype)]
