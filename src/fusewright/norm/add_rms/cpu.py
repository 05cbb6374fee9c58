"""The residual sum and RMSNorm of one token on a CPU, where the time goes in the number of PyTorch's calls."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusewright.norm.add_rms.api import AddRms


def unsupported(call: AddRms) -> str | None:
    if len(call.update) != 1:
        return "there is not one token"
    if call.update_weight is not None or call.scale is not None or not call.eps > 0:
        return "it has a second norm, a scale, or no eps"
    dtypes = {each.dtype for each in (call.residual, call.update, call.extra, call.weight) if each is not None}
    return None if len(dtypes) == 1 else "the dtypes differ"


def _run(call: AddRms) -> Sequence[Tensor]:
    """It rounds where the reference does: a product with a Python number is computed in fp32."""
    total = call.update if call.extra is None else call.update + call.extra
    if call.multiplier != 1 or call.residual is None:
        total = total * call.multiplier
    if call.residual is not None:
        total = call.residual + total
    wide = total.float()
    factor = (torch.linalg.vector_norm(wide).item() ** 2 / wide.numel() + call.eps) ** -0.5
    if call.weight is None:
        return total, total * factor
    if call.offset:
        return total, (wide * factor).mul_(call.weight.float() + call.offset).to(total.dtype)
    return total, (total * factor).mul_(call.weight)


def build(call: AddRms) -> Callable[[AddRms], Sequence[Tensor]]:
    return _run
