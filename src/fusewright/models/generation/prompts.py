"""Prompts in the forms that users hold them, as one tensor of ids on the CPU for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime import checks

Prompts = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Tensor]


def _rows(name: str, given: Any) -> list[Tensor]:
    accepted = "accepted: token ids [S] or [B, S], or a list of B lists; a tokenizer makes them from text"
    if isinstance(given, str) or not (isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0):
        raise TypeError(f"{name} is a {type(given).__name__}; {accepted}")
    is_single = len(given) == 0 or not (isinstance(given[0], Sequence) or getattr(given[0], "ndim", 0) > 0)
    try:
        rows = [torch.as_tensor(row, device="cpu") for row in ([given] if is_single else given)]
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} holds something other than integers; {accepted}") from error
    for index, row in enumerate(rows):
        checks.shape(f"{name}[{index}]", row, "tokens")
    return rows


def unpadded(prompts: Prompts, attention_mask: Prompts | None, vocabulary: int) -> list[Tensor]:
    rows = _rows("prompts", prompts)
    if attention_mask is not None:
        masks = _rows("attention_mask", attention_mask)
        if (theirs := list(map(len, masks))) != (ours := list(map(len, rows))):
            raise ValueError(f"attention_mask has rows of {theirs} tokens; accepted: {ours}, as prompts has")
        rows = [row[mask != 0] for row, mask in zip(rows, masks, strict=True)]
    for index, row in enumerate(rows):
        if len(row) == 0:
            raise ValueError(f"prompts[{index}] is empty; accepted: one token or more")
        checks.dtype(f"prompts[{index}]", row, checks.INDEX_DTYPES)
        checks.within(f"prompts[{index}]", row, 0, vocabulary - 1)
    return [row.long() for row in rows]
