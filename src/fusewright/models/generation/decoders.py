"""Choosing what runs a model: our layers, its own forward on a padded batch, or on inputs that it prepares itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fusewright.models import structure
from fusewright.models.generation import support
from fusewright.models.generation.fused import FusedDecoder
from fusewright.models.layers import LatentAttention, Unsupported
from fusewright.models.layers.batch import Room
from fusewright.runtime import backends, checks, dry_run

CAPACITY_STEP = 256  # operators plan anew for each shape of a cache
MAX_CACHED_TOKENS = 2**30
COPIED_SHARE, MIN_COPIED_BYTES = 32, 512 * 2**20  # joined projections may take 1/32 of a GPU's memory


def has_kernels(device: torch.device) -> bool:
    """Whether operators launch kernels, which the interpreter and offline compilation also do for CPU tensors."""
    dry = dry_run.state.current
    return backends.target_for("models.generate", device, dry.target if dry else None) is not None


def _spare_bytes(device: torch.device) -> int:
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return max(total // COPIED_SHARE, MIN_COPIED_BYTES)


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

    capacity, (shortest, longest) = tokens + -tokens % CAPACITY_STEP, lengths or (1, tokens)
    checks.integer("the number of prompts times the tokens of the longest", requests * capacity, 1, MAX_CACHED_TOKENS)
    like, modules = torch.empty(0, dtype=model.dtype, device=model.device), modules or structure.all_modules(model)
    try:
        rope_rows = support.rope_rows(model.config.get_text_config(), shortest, longest)
        decoder = support.fused_decoder(model, modules, like)
    except Unsupported as error:
        obstacle = str(error)
    else:
        if cache != "native" and not any(isinstance(block.mixer, LatentAttention) for block in decoder.blocks):
            raise ValueError(f"cache is {cache!r}; accepted for this model: 'native', since it has no MLA")
        spare_bytes = _spare_bytes(like.device) if (kernels := has_kernels(like.device)) else 0
        room = Room(requests, capacity, rope_rows or capacity, like.dtype, like.device, cache, kernels, spare_bytes)
        return FusedDecoder(decoder, room), graph and decoder.can_capture, None
    if cache != "native":
        raise ValueError(f"cache is {cache!r}; accepted for this model: 'native', since {obstacle}")
    if not can_pad(model):
        return UnpaddedDecoder(model, like.device), False, obstacle
    graph = graph and support.can_capture_forward(model, modules)
    return ForwardDecoder(model, requests, longest + -longest % CAPACITY_STEP, like.device, graph), graph, obstacle
