"""Argument checks. Each message names the argument, what came and what is accepted."""

import numbers
from collections.abc import Collection
from typing import Protocol

import numpy
import torch
from torch.autograd import forward_ad

from fusewright.runtime import internals

INDEX_DTYPES = (torch.int32, torch.int64)
HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
MAX_LISTED = 64  # indices that Python compares sooner than PyTorch does
_check_variable = internals.variable("FUSEWRIGHT_CHECK")


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def tensors(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; accepted: a torch.Tensor")


def no_tangents(**named: torch.Tensor) -> None:
    """An operator would drop the tangent, which reads as a derivative of zero."""
    if not torch.compiler.is_compiling() and internals.may_have_tangents():
        for name, value in named.items():
            if forward_ad.unpack_dual(value).tangent is not None:
                raise ValueError(f"{name} has a forward-mode tangent; accepted: a tensor without one")


def optional_tensors(**named: object) -> None:
    for name, value in named.items():
        if value is not None and not isinstance(value, torch.Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; accepted: a torch.Tensor or None")


def instance(name: str, value: object, kind: type, accepted: str) -> None:
    """`accepted` describes `kind` as users know it."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; accepted: {accepted}")


def number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} is a {type(value).__name__}; accepted: a number")


def dtype(name: str, tensor: torch.Tensor, accepted: Collection[torch.dtype]) -> None:
    if tensor.dtype not in accepted:
        raise TypeError(f"{name} has dtype {tensor.dtype}; accepted: {', '.join(map(str, accepted))}")


def shape(name: str, tensor: Shaped, *accepted: int | str) -> None:
    """A number in `accepted` must match; a word names a dimension of any size."""
    sizes = tensor.shape
    fits = len(sizes) == len(accepted)
    for place, wanted in enumerate(accepted):
        fits = fits and (type(wanted) is str or sizes[place] == wanted)
    if not fits:
        raise ValueError(f"{name} has shape {list(sizes)}; accepted: [{', '.join(map(str, accepted))}]")


def tensor(name: str, value: torch.Tensor | None, dtypes: Collection[torch.dtype], *sizes: int | str) -> None:
    """`dtype` and `shape` at once, unless the value is None."""
    if value is not None:
        dtype(name, value, dtypes)
        shape(name, value, *sizes)


def same_device(**named: torch.Tensor | None) -> None:
    first, wanted = "", None
    for name, tensor in named.items():
        if tensor is not None and tensor.device != wanted:
            if first:
                raise ValueError(f"{name} is on {tensor.device}; accepted: {wanted}, where {first} is")
            first, wanted = name, tensor.device


def option(name: str, value: object, accepted: Collection[object]) -> None:
    if value not in accepted:
        raise ValueError(f"{name} is {value!r}; accepted: {', '.join(map(repr, accepted))}")


def unsupported(feature: str = "it", /, **named: object) -> None:
    """For options that another library's signature has, and that must be None here."""
    for name, value in named.items():
        if value is not None:
            raise ValueError(f"{name} is given; accepted: None, since {feature} is not supported")


def integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, numpy.integer, torch.SymInt)):
        raise TypeError(f"{name} is a {type(value).__name__}; accepted: an int")
    if value < least or (most is not None and value > most):
        raise ValueError(f"{name} is {value}; accepted: {least} {'or more' if most is None else f'to {most}'}")


def no_gradients(operator: str, **named: torch.Tensor | None) -> None:
    """For operators that write in place, and so cannot wait for a backward pass to refuse it."""
    if torch.is_grad_enabled():
        for name, tensor in named.items():
            if tensor is not None and tensor.requires_grad:
                raise ValueError(f"{operator} has no backward for {name}; detach it or call under torch.no_grad()")


def indices_wanted(backend: str | None = None) -> bool:
    """Whether to check indices: always on "reference" and "cpu", and elsewhere if FUSEWRIGHT_CHECK asks for it.

    The checks synchronise, so a graph capture skips them.
    """
    if backend not in ("reference", "cpu") and _check_variable() in (None, "", "0"):
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def within(name: str, values: torch.Tensor, least: int | None, most: int) -> None:
    """Synchronises: on a GPU, call it only if `indices_wanted`."""
    if values.is_cpu and values.dim() == 1 and values.numel() <= MAX_LISTED:
        listed = values.tolist()
        if not listed or (max(listed) <= most and (least is None or min(listed) >= least)):
            return
    outside = values > most if least is None else (values > most) | (values < least)
    if outside.any():
        accepted = f"at most {most}" if least is None else f"{least} to {most}"
        raise ValueError(f"{name} holds {values[outside][0].item()}; accepted: {accepted}")
