"""Each column's importance: the mean square of its inputs, when the 16-bit model reads a text.

All windows of the text pass through transformers' forward at once. A hook reads each matrix just before its product
and drops it afterwards, so only one is in memory at a time.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.models.checkpoints.converting import Packed
from fusewright.models.checkpoints.reading import Checkpoint
from fusewright.models.checkpoints.skeleton import Skeleton, Slot
from fusewright.models.checkpoints.widths import EMBEDDING, HEAD

TEXT = Path(__file__).with_name("calibration.txt")
WINDOW, MIN_TOKENS, MAX_WINDOWS = 512, 128, 32
PIECE = 4 * WINDOW  # characters, which make about a window
PRIOR_TOKENS = 8  # an expert's mean starts from this many tokens of its table's, so a rare expert has one too
FLOOR = 0.01  # of the mean, added to every column: one that this text leaves idle may matter in another

Read = Callable[[Slot], dict[str, Tensor | Packed]]


def read_text(calibration: bool | str | os.PathLike[str]) -> str:
    """Of a long text, pieces at even steps."""
    if not isinstance(calibration, bool | str | os.PathLike):
        raise TypeError(f"calibration is a {type(calibration).__name__}; accepted: True, False or a text file's path")
    file = TEXT if isinstance(calibration, bool) else Path(calibration).expanduser()
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not text in UTF-8: {error}") from error
    return "".join(text[first : first + PIECE] for first in range(0, len(text), max(PIECE, len(text) // MAX_WINDOWS)))


def windows(text: str, checkpoint: Checkpoint) -> Tensor:
    """Token ids [windows, length]. Each starts as the tokenizer starts a text."""
    from fusewright.models.generation.text import Tokenizer  # it imports transformers

    tokenizer, config = Tokenizer(checkpoint.folder, checkpoint.config), checkpoint.config
    start = torch.tensor(tokenizer.encode(""), dtype=torch.int64)
    ids = torch.tensor(tokenizer.encode(text), dtype=torch.int64)[len(start) :]
    if len(ids) < MIN_TOKENS:
        raise ValueError(f"the calibration text has {len(ids)} tokens; accepted: {MIN_TOKENS} or more")
    if (largest := int(ids.max())) >= config.vocab_size:
        raise ValueError(f"the tokenizer gives the id {largest}, and the model has {config.vocab_size} tokens")
    length = min(min(WINDOW, config.max_position_embeddings) - len(start), len(ids))
    firsts = torch.linspace(0, len(ids) - length, min(round(len(ids) / length), MAX_WINDOWS)).long()
    return torch.stack([torch.cat([start, ids[first : first + length]]) for first in firsts])


def importance_of(x: Tensor, expert_ids: Tensor | None = None, experts: int = 1) -> Tensor:
    """[experts, columns], from a matrix's inputs [..., columns] and, for a table, each one's expert."""
    squares = x.flatten(0, -2).float().square()
    means = squares.mean(0, keepdim=True)
    if expert_ids is not None:
        counts = expert_ids.bincount(minlength=experts)
        sums = torch.stack([own.sum(0) for own in squares[expert_ids.argsort(stable=True)].split(counts.tolist())])
        means = (sums + PRIOR_TOKENS * means) / (counts[:, None] + PRIOR_TOKENS)
    return (means + FLOOR * means.mean(1, keepdim=True)).clamp_(min=torch.finfo(torch.float32).tiny).cpu()


def _dense(weights: dict[str, Tensor | Packed], dtype: torch.dtype) -> Tensor:
    first, *second = (
        w.arranged().dequantize(dtype) if isinstance(w, Packed) else w.to(dtype) for w in weights.values()
    )
    return torch.cat([first.mT, *second], 1).flatten(0, 1) if second else first  # the two tables of a `kv_b_proj`


@torch.no_grad()
def measure(checkpoint: Checkpoint, ids: Tensor, read: Read) -> dict[str, Tensor]:
    """The importance of each matrix that multiplies, by its name. `read` gives a slot's weights as they are stored."""
    device, found = checkpoint.device, dict[str, Tensor]()
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16  # most CPUs multiply bf16 slowly
    skeleton, slots = Skeleton(checkpoint.config, dtype), {slot.name: slot for slot in checkpoint.sources}
    absent = torch.full((), torch.nan, dtype=dtype, device=device)

    def fill(slot: Slot) -> Tensor:
        return absent.expand(slot.shape) if slot.packable else _dense(read(slots[slot.name]), slot.dtype)

    def before(slot: Slot, module: Any, inputs: tuple[Tensor, ...]) -> None:
        module.weight.data = _dense(read(slot), dtype)
        if not isinstance(module, nn.Embedding):
            found[slot.name] = importance_of(inputs[0], inputs[1] if slot.experts else None, slot.shape[0])

    def after(module: Any, *_: object) -> None:
        module.weight.data = absent.expand(module.weight.shape)

    model = skeleton.filled(fill, device)
    for slot in slots.values():
        if slot.packable:
            module = model.get_submodule(slot.name.removesuffix(".weight"))
            module.register_forward_pre_hook(partial(before, slot))
            module.register_forward_hook(after)
    hidden = model.model(ids.to(device), use_cache=False).last_hidden_state
    found[f"{EMBEDDING if checkpoint.config.tie_word_embeddings else HEAD}.weight"] = importance_of(hidden)

    for name, importance in list(found.items()):
        if not importance.isfinite().all():
            raise ValueError(f"on the calibration text, the input of {name} is NaN or infinite")
        if tables := checkpoint.architecture.latent_tables(name, checkpoint.config):
            _, values = tables  # the keys' table is grouped along the other axis
            found[values] = importance
    return found
