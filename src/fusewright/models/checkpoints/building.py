"""A model from a config and a callback that gives its weights."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.models.checkpoints.saving import saved_as_mlx
from fusewright.models.checkpoints.skeleton import Skeleton, Slot, Value


def build(
    config: Any, fill: Callable[[Slot], Value], *, device: torch.device | str, dtype: torch.dtype = torch.bfloat16
) -> Any:
    """transformers' causal language model for `config`, in evaluation mode. It allocates no weight itself.

    Args:
        fill: called once for each weight. It returns a tensor of `slot.shape` or, if `slot.packable`, may return a
            `PackedWeight`. For a `kv_b_proj` it may also return the two tables of a `layers.SplitLatent`.
        device: where the weights are moved, if they are not there.
        dtype: of the activations and of the dense weights.
    """
    return complete(Skeleton(config, dtype), fill, torch.device(device))


def complete(skeleton: Skeleton, fill: Callable[[Slot], Value], device: torch.device) -> Any:
    model = skeleton.filled(fill, device)
    model.__class__ = saved_as_mlx(model.__class__)
    return model
