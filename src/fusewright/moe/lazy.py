"""Tensors that are computed from a packed weight only when something reads their values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

READ_ONLY = "a packed weight cannot be changed in place; accepted: a layer loaded with 16 bits, through `widths`"


class LazyTensor(Tensor):
    """Has a shape, a dtype and a device, and no memory. An operator gets its values, and one that writes to it raises.

    Args:
        rows: computes a range of the first dimension.
    """

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, rows: Callable[[range], Tensor]
    ) -> "LazyTensor":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, rows: Callable[[range], Tensor]
    ) -> None:
        self._rows = rows

    def _values(self) -> Tensor:
        return self._rows(range(len(self)))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        for each in func._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                if any(isinstance(leaf, cls) for leaf in _pytree.tree_leaves(given.get(each.name))):
                    raise TypeError(READ_ONLY)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].shape, args[0].dtype, args[0].device, args[0]._rows)
        if func is torch.ops.aten.slice.Tensor and given.get("dim", 0) == 0:  # as a loss in chunks reads a head
            whole = args[0]
            kept = range(len(whole))[given.get("start") : given.get("end") : given.get("step")]

            def rows(some: range) -> Tensor:
                return whole._rows(kept[some.start : some.stop : some.step])

            return cls((len(kept), *whole.shape[1:]), whole.dtype, whole.device, rows)
        args, kwargs = _pytree.tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        raise TypeError(READ_ONLY)

    def __setitem__(self, index: Any, values: Any) -> None:
        raise TypeError(READ_ONLY)

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._values().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyTensor(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"


class KeptTensor(LazyTensor):
    """One whose `rows` are views of values that are kept once computed. safetensors can then read their memory."""

    def data_ptr(self) -> int:
        return self._values().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._values().untyped_storage()
