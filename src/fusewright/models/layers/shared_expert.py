"""A gated shared expert as one more expert of its block's table, so that it takes no launch of its own."""

from typing import Any

import torch
from torch import Tensor

from fusewright import moe

PARTS, TENSORS = ("gate_proj", "up_proj", "down_proj"), ("codes", "factors")


def _pairs(block: Any) -> list[tuple[Any, Any]]:
    """Each table with the shared expert's matrix, if all three would fit their tables. Otherwise none."""
    if type(block.switch_mlp) is not moe.Experts or block.shared_expert is None:
        return []
    pairs = [(block.switch_mlp._modules[part], block.shared_expert._modules.get(part)) for part in PARTS]
    for table, layer in pairs:
        if type(table) is not moe.IndexedLinear or type(layer) is not moe.Linear or table.shape[1:] != layer.shape:
            return []
        kinds = {(each.codes.shape[1:], each.factors.shape[1:], each.factors.dtype) for each in (table, layer)}
        if len(kinds) > 1 or table.bias is not None or layer.bias is not None:
            return []
    return pairs


def store_behind_tables(block: Any) -> None:
    """Moves the shared expert of a `SparseBlock` to just after its last expert. No module is replaced."""
    for table, layer in _pairs(block):
        for name in TENSORS:
            both = torch.cat((getattr(table, name), getattr(layer, name)))
            setattr(table, name, both[:-1])
            setattr(layer, name, both[-1:])
        if both.is_cuda:  # the next table is too large for the memory that this one has left
            torch.cuda.empty_cache()


def _spanning(table: Tensor, last: Tensor) -> Tensor | None:
    is_next = table.is_contiguous() and last.is_contiguous() and last.data_ptr() == table.data_ptr() + table.nbytes
    if not (is_next and table.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()):
        return None
    return table.as_strided((len(table) + 1, *table.shape[1:]), table.stride())


def all_experts(block: Any) -> moe.Experts | None:
    """The routed experts and then the shared one, with no copy. None unless they still lie together."""
    weights = []
    for table, layer in _pairs(block):
        codes, factors = (_spanning(getattr(table, name), getattr(layer, name)) for name in TENSORS)
        if codes is None or factors is None:
            return None
        weights.append(moe.PackedWeight(codes, factors, (len(codes), *layer.shape)))
    return moe.Experts(*weights, activation=block.switch_mlp.activation, keep_fp16=True) if weights else None
