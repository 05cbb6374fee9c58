"""Choosing what runs a model: our layers, its own forward on a padded batch, or on inputs that it prepares itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fusewright.models import structure
from fusewright.models.generation import support
from fusewright.models.generation.fused import FusedDecoder, check_room
from fusewright.models.layers import LatentAttention, Unsupported
from fusewright.models.layers.batch import Room
from fusewright.runtime import backends, dry_run

CAPACITY_STEP = 256  # operators plan anew for each shape of a cache
SPARE_SHARE, MIN_SPARE_BYTES = 32, 512 * 2**20


def has_kernels(device: torch.device) -> bool:
    """Whether operators launch kernels, which the interpreter and offline compilation also do for CPU tensors."""
    dry = dry_run.state.current
    return backends.target_for("models.generate", device, dry.target if dry else None) is not None


def spare_bytes(device: torch.device) -> int:
    """What joined projections may take, and so may a cache that a model keeps unasked: 1/32 of a GPU's memory."""
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return max(total // SPARE_SHARE, MIN_SPARE_BYTES)


def capacity_for(tokens: int) -> int:
    return tokens + -tokens % CAPACITY_STEP


def make_decoder(
    model: Any, requests: int, tokens: int, cache: str, graph: bool, *, lengths: tuple[int, int] | None = None,
    modules: Sequence[nn.Module] | None = None,
) -> tuple[Any, bool, str | None]:  # fmt: skip
    """An object with `prefill(prompts)` and `step(tokens)`, whether a graph may hold its step, and any obstacle.

    Args:
        tokens: the room for each request.
        lengths: of the shortest prompt, and of the longest request at its end. By default 1 and `tokens`.
        modules: all the model's, if the caller has listed them.
    """
    from fusewright.models.generation.forward import ForwardDecoder, can_pad
    from fusewright.models.generation.unpadded import UnpaddedDecoder

    capacity, (shortest, longest) = capacity_for(tokens), lengths or (1, tokens)
    check_room(requests, capacity)
    like, modules = torch.empty(0, dtype=model.dtype, device=model.device), modules or structure.all_modules(model)
    try:
        rope_rows = support.rope_rows(model.config.get_text_config(), shortest, longest)
        decoder = support.fused_decoder(model, modules, like)
    except Unsupported as error:
        obstacle = str(error)
    else:
        if cache != "native" and not any(isinstance(block.mixer, LatentAttention) for block in decoder.blocks):
            raise ValueError(f"cache is {cache!r}; accepted for this model: 'native', since it has no MLA")
        spare = spare_bytes(like.device) if (kernels := has_kernels(like.device)) else 0
        room = Room(requests, capacity, rope_rows, like.dtype, like.device, cache, kernels, spare)
        return FusedDecoder(decoder, room), graph and decoder.can_capture, None
    if cache != "native":
        raise ValueError(f"cache is {cache!r}; accepted for this model: 'native', since {obstacle}")
    if not can_pad(model):
        return UnpaddedDecoder(model, like.device), False, obstacle
    graph = graph and support.can_capture_forward(model, modules)
    return ForwardDecoder(model, requests, capacity_for(longest), like.device, graph), graph, obstacle
