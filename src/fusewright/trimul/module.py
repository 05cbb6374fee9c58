"""The triangle multiplicative update as a layer."""

from typing import Any

import torch
from torch import nn

from fusewright.runtime import checks
from fusewright.trimul import call, layouts, weights
from fusewright.trimul.api import triangle_multiplication


class TriangleMultiplication(nn.Module):
    """`layer(pair, mask)` is `triangle_multiplication` with the layer's parameters, which have OpenFold's names.

    Args:
        dim: C, the pair's width.
        hidden_dim: H. The default is `dim`.
        bias: whether the six projections have biases.

    The other options are that function's. All but `gating` and `eps` are attributes, and may be changed later.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int | None = None,
        *,
        direction: str = "outgoing",
        gating: str = "output",
        bias: bool = False,
        residual: bool = False,
        eps: float = 1e-5,
        precision: str = "half",
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        hidden_dim = dim if hidden_dim is None else hidden_dim
        checks.integer("dim", dim, 1)
        checks.integer("hidden_dim", hidden_dim, 1)
        weights.check_widths(dim, hidden_dim)
        call.check_eps("eps", eps)
        self._set_up(layouts.OPENFOLD, direction, gating, residual, precision, recompute)
        for name, (rows, columns) in zip(
            self._layout.projections, weights.shapes(dim, hidden_dim, gating), strict=False
        ):
            self.add_module(name, nn.Linear(columns, rows, bias, device, dtype))
        for name, width in zip(self._layout.norms, (dim, hidden_dim), strict=True):
            self.add_module(name, nn.LayerNorm(width, eps, device=device, dtype=dtype))

    def _set_up(
        self, layout: layouts.Layout, direction: str, gating: str, residual: bool, precision: str, recompute: bool
    ) -> None:
        call.check_choices(direction, gating, precision, residual, recompute)
        nn.Module.__init__(self)
        self._layout, self._gating = layout, gating
        self.direction, self.residual, self.precision, self.recompute = direction, residual, precision, recompute

    @staticmethod
    def obstacle(module: nn.Module) -> str | None:
        """Why `from_module` would refuse `module`, or None if it would adopt it."""
        if isinstance(module, TriangleMultiplication):
            return "it is fused already"
        try:
            layouts.recognise(module)
        except (TypeError, ValueError) as error:
            return str(error)
        return None

    @staticmethod
    def from_module(module: nn.Module, *, precision: str = "half", recompute: bool = False) -> "TriangleMultiplication":
        """A fused layer that shares the parts of one from ESMFold, ESMFold2, OpenFold, Protenix or Boltz.

        It takes the same arguments, and has the same parameters and `state_dict`. `module` is left as it was.
        """
        if reason := TriangleMultiplication.obstacle(module):
            raise ValueError(f"this {type(module).__name__} cannot be adopted: {reason}")
        return AdoptedTriangleMultiplication(module, precision, recompute)

    @property
    def weights(self) -> weights.Weights:
        return self._layout.read(self)

    def _update(self, pair: torch.Tensor, mask: torch.Tensor | None, residual: bool) -> torch.Tensor:
        layouts.check_parts(self, self._layout)
        eps, out_eps = (getattr(self, name).eps for name in self._layout.norms)
        return triangle_multiplication(
            pair, self.weights, mask, direction=self.direction, gating=self._gating, residual=residual, eps=eps,
            out_eps=out_eps, precision=self.precision, recompute=self.recompute,
        )  # fmt: skip

    def forward(self, pair: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """pair [..., N, N, C] and mask [..., N, N] give [..., N, N, C]."""
        return self._update(pair, mask, self.residual)

    def extra_repr(self) -> str:
        return f"direction={self.direction!r}, gating={self._gating!r}, precision={self.precision!r}"


class AdoptedTriangleMultiplication(TriangleMultiplication):
    def __init__(self, module: nn.Module, precision: str, recompute: bool) -> None:
        found = layouts.recognise(module)
        self._set_up(found.layout, found.direction, "output", False, precision, recompute)
        self._names, self.training = found.parameters, module.training
        for name, child in module.named_children():
            self.add_module(name, child)

    def forward(self, *arguments: Any, **named: Any) -> torch.Tensor:
        """Takes the original's arguments, and also knows the first two as `pair` and `mask`."""
        if len(arguments) > len(self._names):
            raise TypeError(f"forward got {len(arguments)} arguments; accepted: {', '.join(self._names)}")
        given, aliases = (
            dict(zip(self._names, arguments, strict=False)),
            {"pair": self._names[0], "mask": self._names[1]},
        )
        for name, value in named.items():
            own = aliases.get(name, name)
            if own in given or own not in self._names:
                raise TypeError(f"forward got {name!r}; accepted: each of {', '.join(self._names)} once")
            given[own] = value
        adds = all([given.get(name, False) for name in layouts.RESIDUAL_OPTIONS])
        return self._update(given.get(self._names[0]), given.get(self._names[1]), self.residual or adds)  # type: ignore[arg-type]
