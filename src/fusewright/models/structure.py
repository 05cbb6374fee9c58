"""What code that runs a model's layers in its own way must know about them."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

DECORATORS = "torch.", "kernels."  # packages with whose decorators transformers wraps its forwards


@cache
def source(code: Any) -> str:
    """Of a function or a Python module. Empty if it cannot be read."""
    try:
        return textwrap.dedent(inspect.getsource(code))
    except (OSError, TypeError):
        return ""


def _origin(function: Any) -> str:
    """The module that holds its code. After `functools.wraps`, `__module__` names that of the wrapped function."""
    function = getattr(function, "func", function)
    origin = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    is_decorator = origin.startswith(DECORATORS) and hasattr(function, "__wrapped__")
    return _origin(function.__wrapped__) if is_decorator else origin


def _is_foreign(function: Callable[..., Any]) -> bool:
    """transformers' own hooks only collect outputs on request, and `patch` keeps what a module computes."""
    return not _origin(function).startswith(("transformers.", "fusewright."))


def _stock_class(module: nn.Module) -> Any:
    """transformers' class from which the module takes its forward, or None."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    return owner if owner.__module__.startswith("transformers.models.") else None


def _under_trainer(forward: Any) -> Any:
    """TRL's trainers leave a wrapper on a model, which only passes on the calls that are not theirs."""
    function = getattr(forward, "__func__", None)
    if function is None or not _origin(function).startswith("trl."):
        return forward
    return inspect.getclosurevars(function).nonlocals.get("original_forward", forward)


def _under_patch(module: nn.Module) -> Any:
    """What replaced the module's forward, looking through `patch`'s own wrappers. None if nothing did."""
    if "forward" not in vars(module):
        return None
    forward = _under_trainer(vars(module)["forward"])
    while hasattr(forward, "__wrapped__") and _origin(forward).startswith("fusewright."):
        forward = forward.__wrapped__  # type: ignore[union-attr]
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def is_watched(module: nn.Module) -> bool:
    """Whether someone has hooked the module, or replaced its forward or its class's, so that it must be called."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    forwards = _under_patch(module), getattr(_stock_class(module), "forward", None)
    return any(_is_foreign(each) for each in (*hooks, *forwards) if each is not None)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()`, in another order and several times sooner."""
    found, seen = [model], {model, None}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def any_watched(modules: Sequence[nn.Module]) -> bool:
    """`is_watched` for many. Those with nothing of their own are judged once for each class."""
    plain = {}
    for module in modules:
        if not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)):
            plain[type(module)] = module
        elif is_watched(module):
            return True
    return any(map(is_watched, plain.values()))


def stock_file(module: nn.Module) -> str | None:
    """The Python module of transformers that defines the forward, if it is one of a model's."""
    return getattr(_stock_class(module), "__module__", None)


def stock_name(module: nn.Module) -> str | None:
    """The name of transformers' class whose forward the module has, if it has one's."""
    owner = _stock_class(module)
    return None if owner is None or _is_foreign(owner.forward) else owner.__name__


def is_plain_norm(module: nn.Module) -> bool:
    """Whether it is an RMSNorm that can be computed from its `weight` and `variance_epsilon`."""
    return (stock_name(module) or "").endswith("RMSNorm") and hasattr(module, "variance_epsilon")


def angle_table(embeddings: Tensor | tuple[Tensor, Tensor], doubled: bool = True) -> Tensor:
    """What a rotary embedding returns, complex or as cos and sin, which may be `doubled`, as rows [cos | sin]."""
    if isinstance(embeddings, Tensor):
        return torch.cat((embeddings.real, embeddings.imag), -1).flatten(0, -2)
    return torch.cat([each.chunk(2, -1)[0] if doubled else each for each in embeddings], -1).flatten(0, -2)
