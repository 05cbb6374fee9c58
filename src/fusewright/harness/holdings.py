"""The tensors that a trial's call holds, so that a test can change or restore them without knowing the operator."""

import types
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from fusewright.harness.inputs import Inputs


def _parts(holder: Any) -> list[Any]:
    if isinstance(holder, types.FunctionType):
        return [cell.cell_contents for cell in holder.__closure__ or ()]
    if isinstance(holder, partial):
        return [holder.func, holder.args, holder.keywords]
    if isinstance(holder, types.MethodType):
        return [holder.__self__]
    if isinstance(holder, Mapping):
        return list(holder.values())
    if isinstance(holder, tuple | list):
        return list(holder)
    is_ours = type(holder).__module__.startswith("fusewright.") and not isinstance(holder, Inputs)
    return list(getattr(holder, "__dict__", {}).values()) if is_ours else []


def _walk(holder: Any, seen: dict[int, Any]) -> Iterator[torch.Tensor]:
    if id(holder) not in seen:
        seen[id(holder)] = holder
        if isinstance(holder, torch.Tensor):
            yield holder
        for part in _parts(holder):
            yield from _walk(part, seen)


def tensors(call: Callable[[], Any]) -> list[torch.Tensor]:
    """In an order that is the same for all trials of one kind."""
    return list(_walk(call, {}))


def memory(call: Callable[[], Any]) -> list[torch.Tensor]:
    """The whole storage behind each of them, as bytes."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors(call)}
    return [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in storages.values()]


def corrupt_indices(call: Callable[[], Any], inputs: Inputs) -> None:
    """Puts a third of all pages, slots, expert ids, positions, lengths and bounds outside their range, near and far."""
    for tensor in tensors(call):
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
            limits, largest = torch.iinfo(tensor.dtype), min(int(tensor.max()), 2**30)
            wild = tensor.new_tensor([-1, -2, largest + 1, largest + 70, 2**20, 2**31 - 1, limits.min, limits.max])
            chosen = inputs.integers(3, *tensor.shape) == 0
            tensor.copy_(torch.where(chosen, wild[inputs.integers(len(wild), *tensor.shape)], tensor))
