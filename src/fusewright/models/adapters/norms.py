"""Training through transformers' RMSNorms in one kernel each way.

Their forward is seven operators on fp32 copies, and checkpointing runs it twice.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusewright.models import structure


def _forward(norm: Any, hidden_states: Tensor) -> Tensor:
    x, weight = hidden_states, norm.weight
    if not (norm.training and x.is_cuda and x.dtype == weight.dtype):
        return type(norm).forward(norm, x)
    with torch.autocast("cuda", enabled=False):
        return functional.rms_norm(x, weight.shape, weight, norm.variance_epsilon)


def fuse(model: nn.Module) -> None:
    """It takes effect on a GPU, in training mode."""
    for module in model.modules():
        if structure.is_plain_norm(module) and "weight" in module._parameters and "forward" not in vars(module):
            module.forward = partial(_forward, module)
