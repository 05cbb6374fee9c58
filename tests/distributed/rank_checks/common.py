"""What the checks share."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import fusewright

ROOT = Path(__file__).parents[3]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device
    folder: Path

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    @property
    def is_last(self):
        return self.rank == self.size - 1


def within(errors, limit):
    assert (errors <= limit).all(), f"the worst error is {errors.max():.2e}, over {limit}"


@contextlib.contextmanager
def served(world, operator):
    """On a GPU the block must run the operator's kernels, and on an H100 its Hopper kernels."""
    with fusewright.trace() as calls:
        yield
    is_hopper = world.on_gpu and torch.cuda.get_device_capability() == (9, 0)
    wanted = {"hopper"} if is_hopper else {"ampere", "portable"} if world.on_gpu else {"cpu", "reference"}
    assert wanted & {call.backend for call in calls if call.operator.startswith(operator)}, calls


def summed(tensor):
    dist.all_reduce(tensor := tensor.clone())
    return tensor
