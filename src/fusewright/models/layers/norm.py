"""RMSNorm, and the residual stream whose sums are fused into it."""

from typing import Any

import torch
from torch import Tensor

from fusewright.models.layers.batch import Unsupported
from fusewright.norm.add_rms.api import add_rms
from fusewright.norm.add_rms_linear.api import add_rms_linear


class Norm:
    """An RMSNorm that multiplies by `offset` + its module's weight, if that has one."""

    def __init__(self, module: Any, offset: float = 0.0) -> None:
        settings = vars(module)
        eps = settings.get("variance_epsilon", settings.get("eps"))
        if eps is None or not type(module).__name__.endswith("RMSNorm"):
            raise Unsupported(f"one of its norms is a {type(module).__name__}")
        self.module, self.offset, self.eps = module, float(offset), float(eps)
        self.weight: Tensor | None = getattr(module, "weight", None)

    def __call__(self, x: Tensor) -> Tensor:
        """x is [T, width]."""
        return add_rms(None, x, None, self.weight, self.eps, offset=self.offset)[1]

    def is_like(self, other: "Norm") -> bool:
        """Whether one kernel can apply both."""
        return self.eps == other.eps and self.offset == other.offset


class Residual:
    """The hidden states [T, hidden]. A sum waits for the norm that follows it, and the two are one launch.

    Attributes:
        total: the sum as of the last `normed` or `settled`.
    """

    total: Any

    def __init__(self, embeddings: Tensor, multiplier: float) -> None:
        self.total = None
        self.add(embeddings, multiplier=multiplier)

    def add(
        self, update: Tensor, extra: Tensor | None = None, *, norm: Norm | None = None, multiplier: float = 1.0,
        scale: Tensor | None = None,
    ) -> None:  # fmt: skip
        """total = (total + norm(update + extra) × multiplier) × scale. A `normed` or `settled` must come next."""
        self._waiting = update, extra, norm, multiplier, scale

    def _sum(self, weight: Tensor | None, eps: float, offset: float) -> Tensor:
        update, extra, norm, multiplier, scale = self._waiting
        del self._waiting
        if norm is not None and (norm.weight is None or (norm.eps, norm.offset) != (eps, offset)):
            update, extra, norm = norm(update if extra is None else update + extra), None, None
        self.total, out = add_rms(
            self.total, update, extra, weight, eps, multiplier,
            offset=offset, update_weight=None if norm is None else norm.weight, scale=scale,
        )  # fmt: skip
        return out

    def normed(self, norm: Norm) -> Tensor:
        return self._sum(norm.weight, norm.eps, norm.offset)

    def projected(
        self, norm: Norm, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """`normed`, and a narrow projection of it if the same launch can give that."""
        update, extra, update_norm, multiplier, scale = self._waiting
        if not (extra is update_norm is scale is None) or norm.weight is None:
            return self.normed(norm), None
        del self._waiting
        self.total, *results = add_rms_linear(
            self.total, update, norm.weight, weight, bias, norm.eps, multiplier, dtype, offset=norm.offset
        )
        return results[0], results[1]

    def settled(self) -> Tensor:
        norm = self._waiting[2]
        self._sum(None, *((1.0, 0.0) if norm is None else (norm.eps, norm.offset)))
        return self.total
