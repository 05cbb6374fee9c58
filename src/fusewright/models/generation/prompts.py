"""Prompts in the forms that users hold them, as one tensor of ids on the CPU for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.runtime import checks

Prompts = Tensor | Sequence[int] | Sequence[Sequence[int]] | Sequence[Tensor]
DESCRIPTIONS = "length", "offset_mapping", "special_tokens_mask", "assistant_masks"  # that a tokenizer adds if asked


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


def _opened(encoding: Mapping[str, Any], attention_mask: Prompts | None) -> tuple[Prompts, Prompts | None]:
    """A tokenizer's output. Token types of 0 say nothing; any other input, such as an image, would be lost."""
    if "input_ids" not in encoding:
        raise ValueError(f"prompts has the keys {list(encoding)}; accepted: a tokenizer's output, with input_ids")
    for name, value in encoding.items():
        if name.endswith("token_type_ids") and not any(row.any() for row in _rows(name, value)):
            continue
        if name not in ("input_ids", "attention_mask", *DESCRIPTIONS):
            raise ValueError(f"prompts also has {name}, which generate cannot give to a model; accepted: text only")
    if attention_mask is not None and "attention_mask" in encoding:
        raise ValueError("attention_mask is given twice; accepted: as an argument or in prompts")
    return encoding["input_ids"], encoding.get("attention_mask", attention_mask)


def unpadded(prompts: Prompts | Mapping[str, Any], attention_mask: Prompts | None, vocabulary: int) -> list[Tensor]:
    if isinstance(prompts, Mapping):
        prompts, attention_mask = _opened(prompts, attention_mask)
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
