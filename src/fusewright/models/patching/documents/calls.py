"""The forward of a patched text model. Importing this needs transformers.

It finds a call's documents, and hands them on as arguments: to the mask function in `attention_mask`, and to recurrent
layers in `seq_idx`. Nothing is kept on the model or the thread. Afterwards it checks that both arrived.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, StaticCache
from transformers.utils.import_utils import is_tracing

from fusewright.models.patching.attention import stock
from fusewright.models.patching.attention.packing import CarrierMask, Packing, runs
from fusewright.models.patching.documents import mixers, starts, token_ids
from fusewright.models.patching.documents.text_models import TRAITS, Traits
from fusewright.runtime import checks, internals

PACKED = "_fusewright_packed"  # on a cache that holds several documents in a row
NOT_PATCHED = "its attention is not patched, or was set again since; see models.patch's report"


class _Call:
    """A model's arguments, by name."""

    def __init__(self, model: nn.Module, traits: Traits, given: dict[str, Any], tokens: Tensor) -> None:
        self.model, self.traits, self.given, self.tokens = model, traits, given, tokens
        self.positions, mask = given.get("position_ids"), given.get("attention_mask")
        self.cache = ([given[name] for name in mixers.CACHES if given.get(name) is not None] or [None])[0]
        self.padding = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None
        self.has_own_mask = mask is not None and self.padding is None  # 4D, or one for each kind of layer

    def is_found_by_stock(self) -> bool:
        """Whether transformers itself looks for documents in the positions."""
        if self.given.get("attention_mask") is not None or self.cache is not None or self.positions is None:
            return False
        use_cache = self.given.get("use_cache")
        use_cache = getattr(self.traits.config, "use_cache", False) if use_cache is None else use_cache
        drops_cache = self.model.training and getattr(self.model, "gradient_checkpointing", False)
        return self.traits.stock_reads_positions and self.positions.dim() == 2 and (drops_cache or not use_cache)

    def starts(self) -> Tensor | None:
        given, traits = self.given, self.traits
        if self.tokens.shape[1] < 2:
            return None
        if given.get("cu_seq_lens_q") is not None:
            return starts.from_offsets(given["cu_seq_lens_q"], self.tokens)
        if given.get("seq_idx") is not None:
            return starts.from_numbers(given["seq_idx"], self.tokens)
        is_causal = traits.is_causal and getattr(traits.config, "is_causal", True)
        if self.positions is None or not traits.reads_positions or not is_causal:
            return None
        if self.is_found_by_stock() and self.positions.shape[1] == self.tokens.shape[1]:
            return starts.from_steps(self.positions, self.tokens)
        masks = given.get("attention_mask")  # `generate` makes one for each kind of layer if the cache is static
        padding = masks.get("linear_attention") if isinstance(masks, dict) else self.padding
        return starts.from_positions(self.positions, self.tokens, padding, self.cache)


def is_patched(traits: Traits) -> bool:
    return str(traits.config._attn_implementation).startswith(stock.PREFIX)


def _refuse(traits: Traits, reason: str, where: Tensor | bool = True) -> None:
    """Raises if `where` holds anywhere. A compiled or captured call cannot look, so it asserts on the device."""
    message = f"{traits.name} cannot keep packed documents apart, because {reason}; accepted: one document in a row"
    if isinstance(where, Tensor) and is_tracing(where):
        internals.assert_on_device(~where.any(), message)
    elif where.any() if isinstance(where, Tensor) else where:
        raise ValueError(message)


def _check_cache(call: _Call) -> None:
    if (packed := getattr(call.cache, PACKED, None)) is not None:
        holds_tokens = starts.cached_tokens(call.cache) > 0  # or it was reset
        _refuse(call.traits, "its cache holds several, and later tokens would see them all", packed & holds_tokens)
        setattr(call.cache, PACKED, None)


def _unsupported(call: _Call, traced: bool) -> str | None:
    traits, given = call.traits, call.given
    if traits.unsupported:
        return traits.unsupported
    if traced and (traits.mixers or isinstance(call.cache, StaticCache)):
        return "it is compiled or captured, with recurrent or convolution layers or a static cache"
    if call.cache is not None and starts.cached_tokens(call.cache) > 0:
        return "its cache holds earlier tokens"
    if given.get("cu_seq_lens_q") is not None and given.get("encoder_hidden_states") is not None:
        return "each would see all the encoder's tokens"
    if getattr(traits.config, "attn_temperature_tuning", False) and call.tokens.shape[1] >= traits.config.floor_scale:
        return f"it scales queries by their place in the row from token {traits.config.floor_scale} on"
    return None


def _missed_by_stock(call: _Call, found: Tensor) -> Tensor:
    """The starts that transformers' own attention would let tokens see across."""
    if "flash" in str(call.traits.config._attn_implementation):
        if call.given.get("cu_seq_lens_q") is None and (len(found) > 1 or not call.traits.stock_reads_positions):
            return found
        return found & (False if call.padding is None else ~call.padding.to(found.device).bool().all())
    if not call.is_found_by_stock() or getattr(call.traits.config, "attention_chunk_size", None):
        return found
    return found & ~starts.from_steps(call.positions, call.tokens)  # type: ignore[arg-type]


def _mark_cache(out: Any, packed: Tensor | bool) -> None:
    for each in out.values() if isinstance(out, dict) else out if isinstance(out, tuple) else ():
        if isinstance(each, Cache):
            setattr(each, PACKED, packed)


def _run(call: _Call, run: Callable[..., Any], packing: Packing, packed: Tensor | bool, **changes: Any) -> Any:
    carrier = CarrierMask(call.padding, call.tokens, packing)
    out = run(**{**call.given, **changes, "attention_mask": carrier})
    if not carrier.arrived:
        _refuse(call.traits, "it changes its attention_mask, or makes its masks in its own way", packed)
    _mark_cache(out, packed)
    return out


def _run_documents(call: _Call, run: Callable[..., Any], found: Tensor, traced: bool) -> Any:
    traits, packed = call.traits, found.any() if traced else True
    if reason := _unsupported(call, traced):
        _refuse(traits, reason, packed)
        return run(**call.given)
    lengths = mixers.Lengths(found) if traits.mixers else None
    changes = {} if lengths is None else {mixers.KEYWORD: lengths}
    if is_patched(traits) and not call.has_own_mask:
        out = _run(call, run, Packing(*runs(found.cumsum(-1))), packed, **changes)
    else:
        if not call.has_own_mask:
            _refuse(traits, NOT_PATCHED, _missed_by_stock(call, found))
        out = run(**{**call.given, **changes})
        _mark_cache(out, packed)
    if lengths is not None and len(lengths.reached) < traits.mixers:
        _refuse(traits, "it does not pass seq_idx to its recurrent or convolution layers")
    return out


def unsupported_shared_prompt(traits: Traits) -> str | None:
    if not is_patched(traits):
        return NOT_PATCHED
    if traits.config.is_encoder_decoder or not (traits.is_causal and getattr(traits.config, "is_causal", True)):
        return "it is not a causal decoder"
    if traits.mixers:
        return "answers would see each other through its recurrent or convolution layers"
    return traits.unsupported


def _run_shared_prompts(call: _Call, run: Callable[..., Any]) -> Any:
    if reason := unsupported_shared_prompt(call.traits) or _unsupported(call, traced=False):
        raise ValueError(f"{call.traits.name} cannot honour seen_until, because {reason}")
    end, positions = call.given.pop("seen_until"), call.positions
    if positions is None or call.padding is None:
        raise ValueError(
            "seen_until came with a custom mask, or without position_ids or attention_mask; "
            "accepted: the whole batch of a PreferenceCollator"
        )
    checks.tensors(seen_until=end)
    for name, tensor in ("seen_until", end), ("position_ids", positions):
        checks.shape(name, tensor, *call.tokens.shape[:2])
    ids = {} if call.given.get("input_ids") is None else {"input_ids": token_ids.plain(call.given["input_ids"])}
    return _run(call, run, Packing(torch.zeros_like(end), end, positions), True, **ids)


def _read(model: nn.Module, traits: Traits, given: dict[str, Any]) -> _Call | None:
    """None if a model around this one has read the call, or if it has no text."""
    if isinstance(given.get("attention_mask"), CarrierMask) or isinstance(given.get(mixers.KEYWORD), mixers.Lengths):
        return None
    if "decoder_input_ids" in traits.parameters:  # its encoder and its decoder each read their own
        if given.get("cu_seq_lens_q") is not None or given.get("seen_until") is not None:
            _refuse(traits, "its decoder would see all the encoder's tokens")
        return None
    tokens = token_ids.plain(given.get("input_ids")) if given.get("inputs_embeds") is None else given["inputs_embeds"]
    return _Call(model, traits, given, tokens) if isinstance(tokens, Tensor) and tokens.dim() >= 2 else None


def forward(model: nn.Module, run: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    traits = getattr(model, TRAITS, None)  # gone after `unpatch`, if someone has wrapped this forward in turn
    call = traits and _read(model, traits, dict(**dict(zip(traits.parameters, arguments, strict=False)), **named))
    if call is None:
        return run(*arguments, **named)
    _check_cache(call)
    if call.given.get("seen_until") is not None:
        return _run_shared_prompts(call, run)
    if not call.has_own_mask or call.traits.mixers:  # the caller's mask decides for attention layers
        if (found := call.starts()) is not None and ((traced := is_tracing(found)) or found.any()):
            return _run_documents(call, run, found, traced)
    return run(*arguments, **named)


def generate(model: nn.Module, run: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """For a static cache, `generate` makes the masks before the forward, which takes them for the caller's own."""
    traits, positions, mask = getattr(model, TRAITS, None), named.get("position_ids"), named.get("attention_mask")
    if traits is not None and positions is not None and positions.dim() > 1 and (mask is None or mask.dim() == 2):
        tokens = positions[0] if positions.dim() == 3 else positions
        tokens = tokens if mask is None else tokens[:1].expand(len(mask), -1)
        if (found := starts.from_positions(positions, tokens, mask, None)) is not None:
            _refuse(traits, "generated tokens would see them all", found)
    return run(*arguments, **named)
