"""Recurrent and convolution layers, which run on one document at a time unless they are ours."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.models import structure

SUFFIXES = "GatedDeltaNet", "DeltaAttention", "ShortConv", "Mixer", "MambaLayer"  # of transformers' classes
CACHES = "cache", "past_key_values", "cache_params"  # its names for a cache, by version and model
KEYWORD = "seq_idx"  # the one that its models pass on to these layers
TAKES_DOCUMENTS = "_fusewright_takes_documents"  # on a layer: whether, for these hidden states, it reads `Lengths`
ABOUT_THE_BATCH = KEYWORD, "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", *CACHES


class Lengths:
    """The lengths of each row's documents. It is an argument of the layers, so a checkpoint keeps it."""

    def __init__(self, starts: Tensor) -> None:
        ends = [[*(row[1:].nonzero()[:, 0] + 1).tolist(), len(row)] for row in starts.cpu()]
        self.rows = [[end - start for start, end in zip([0, *row], row, strict=False)] for row in ends]
        offsets = [0, *accumulate(size for row in self.rows for size in row)]  # into the flattened batch
        self.offsets = torch.tensor(offsets, dtype=torch.int32, device=starts.device)
        self.reached: set[int] = set()  # the ids of the layers that were given it


def is_mixer(module: nn.Module) -> bool:
    return (structure.stock_name(module) or "").endswith(SUFFIXES)


def forward(layer: nn.Module, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    lengths = named.get(KEYWORD)
    if not isinstance(lengths, Lengths):
        return stock(*arguments, **named)
    lengths.reached.add(id(layer))
    takes_documents = vars(layer).get(TAKES_DOCUMENTS)
    if takes_documents is not None and takes_documents(layer, *arguments[:1] or [named["hidden_states"]]):
        return stock(*arguments, **named)
    named = {name: value for name, value in named.items() if name not in ABOUT_THE_BATCH}
    (hidden,) = arguments or (named.pop("hidden_states"),)
    padding = named.pop("attention_mask", None)
    rows = []
    for row, sizes in enumerate(lengths.rows):
        masks = [None] * len(sizes) if padding is None else padding[row, None].split(sizes, 1)
        documents = zip(hidden[row, None].split(sizes, 1), masks, strict=True)
        rows.append(torch.cat([stock(each, attention_mask=mask, **named) for each, mask in documents], 1))
    return torch.cat(rows)
