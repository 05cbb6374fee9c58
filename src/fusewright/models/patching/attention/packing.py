"""Documents and shared prompts in a model's arguments, as the rows that see each key."""

from typing import Any, NamedTuple

import torch
from transformers.utils.import_utils import is_tracing

from fusewright.attention.masks import ranges
from fusewright.runtime import checks


class Packing(NamedTuple):
    """Only the rows [start, end) see a key. All are [B, S]."""

    start: torch.Tensor
    end: torch.Tensor
    positions: torch.Tensor | None = None  # with shared prompts, where windows count positions and not rows


def runs(numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For ascending numbers, where each one's run of equals starts and ends."""
    numbers = numbers.contiguous()
    return torch.searchsorted(numbers, numbers), torch.searchsorted(numbers, numbers, right=True)


def _restarts(positions: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    """Where a position is 0 or falls. A jump ahead is no restart: some training skips positions within a document."""
    if real is None:
        return (positions[:, 1:] < positions[:, :-1]) | (positions[:, 1:] == 0)
    last = torch.arange(real.shape[1], device=real.device).where(real, -1).cummax(-1).values[:, :-1]
    falls = (positions[:, 1:] < positions.gather(1, last.clamp(min=0))) | (positions[:, 1:] == 0)
    return falls & real[:, 1:] & (last >= 0)


def _shared_prompts(arguments: dict[str, Any], request: dict[str, Any], whole: bool) -> Packing:
    end, positions = arguments["seen_until"], arguments.get("position_ids")
    if not whole or positions is None or request.get("attention_mask") is None or request.get("use_vmap"):
        raise ValueError(
            "seen_until came with a filled or static cache, a custom mask, or without position_ids or attention_mask; "
            "accepted: a causal model with the whole batch of a PreferenceCollator"
        )
    checks.tensors(seen_until=end)
    for name, tensor in ("seen_until", end), ("position_ids", positions):
        checks.shape(name, tensor, request["batch_size"], request["q_length"])
    end = end.to(request["device"])
    return Packing(torch.zeros_like(end), end, positions.to(end.device))


def find(arguments: dict[str, Any], request: dict[str, Any], causal: bool) -> Packing | None:
    """None if each row of the batch is one document. To know that, it waits for the GPU, unless it is traced."""
    batch, tokens, device = request["batch_size"], request["q_length"], request["device"]
    whole = request["kv_length"] == tokens and request.get("kv_offset", 0) == 0
    if "seen_until" in arguments:
        return _shared_prompts(arguments, request, whole and causal)
    # A vision tower or cross-attention may be handed the text's arguments.
    encodes_text = "input_ids" in arguments and "encoder_hidden_states" not in arguments
    if not whole or tokens == 1 or not (causal or encodes_text):
        return None
    offsets, positions = arguments.get("cu_seq_lens_q"), arguments.get("position_ids")
    if offsets is not None:
        checks.tensors(cu_seq_lens_q=offsets)
        checks.shape("cu_seq_lens_q", offsets, "documents + 1")
        offsets = ranges.ascending("cu_seq_lens_q", offsets, device)
        restarts = ranges.documents(offsets, batch * tokens).number.view(batch, tokens).diff() != 0
    elif causal and positions is not None and positions.shape in ((1, tokens), (batch, tokens)):
        real = request.get("attention_mask")
        restarts = _restarts(positions.to(device).expand(batch, -1), None if real is None else real[:, :tokens])
    else:
        return None
    if not is_tracing(restarts) and not restarts.any():
        return None
    return Packing(*runs(torch.nn.functional.pad(restarts.cumsum(-1), (1, 0))))


def restricted(request: dict[str, Any], packing: Packing) -> dict[str, Any]:
    """The request for a stock mask that honours the packing."""
    pattern, (start, end, positions) = request["mask_function"], packing

    def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        inside = (query >= start[batch, key]) & (query < end[batch, key])
        if positions is None:
            return inside & pattern(batch, head, query, key)
        return inside & (key <= query) & pattern(batch, head, positions[batch, query], positions[batch, key])

    return {**request, "mask_function": visible, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
