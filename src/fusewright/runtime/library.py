"""Registration with torch.library."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.runtime import warming

_library = torch.library.Library("fusewright", "FRAGMENT")


def define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers `fusewright::schema` for every device, and returns the operator."""

    def serve(*arguments: Any) -> Any:
        if warming.state.kernels is None:
            return implementation(*arguments)
        return warming.rehearse(implementation, fake, arguments)

    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, serve, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusewright::{name}", fake, lib=_library)
    return getattr(torch.ops.fusewright, name).default


def _refuse(gradient: torch.Tensor, like: torch.Tensor, operator: str) -> torch.Tensor:
    raise RuntimeError(f"{operator} has no backward; detach its inputs or call it under torch.no_grad()")


# An operator, so that torch.compile can trace the backward and still fail only when it is run.
_refuse_gradient = define(
    "refuse_gradient(Tensor gradient, Tensor like, str operator) -> Tensor",
    _refuse,
    lambda gradient, like, operator: torch.empty_like(like),
)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.operator = operator
        ctx.save_for_backward(*inputs)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(_refuse_gradient(gradient, like, ctx.operator) for like in ctx.saved_tensors)


def call_without_backward(name: str, operator: Any, tensors: tuple[torch.Tensor | None, ...], *options: Any) -> Any:
    """Calls an operator that returns a tuple of new tensors. A backward pass that reaches them raises.

    This costs less host time than an autograd kernel, which every call would pass through.
    """
    if torch.is_grad_enabled() and (tracked := [t for t in tensors if t is not None and t.requires_grad]):
        with torch.no_grad():
            results = operator(*tensors, *options)
        return tuple(_NoBackward.apply(name, result, *tracked) for result in results)
    return operator(*tensors, *options)
