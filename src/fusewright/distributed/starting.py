"""Starting a process group for a script that runs with or without torchrun."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

_entries = itertools.count()


def is_launched() -> bool:
    """Whether torchrun, or another launcher that sets its variables, started this process."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _device_kind(device: str | None) -> str:
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device is {device!r}; accepted: 'cpu' or 'cuda', since each rank takes its own GPU")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but PyTorch finds no GPU")
    return device or ("cuda" if torch.cuda.is_available() else "cpu")


@functools.cache
def _rendezvous() -> tuple["dist.Store", int, int]:
    """The store, this rank, and the number of ranks."""
    return next(dist.rendezvous("env://")) if is_launched() else (dist.HashStore(), 0, 1)


@contextmanager
def process_group(device: str | None = None) -> Iterator[torch.device]:
    """Starts the default process group, gives this rank's device, and ends the group on leaving.

    Under torchrun the group has all its processes, and otherwise only this one. Each takes the GPU of its local rank,
    and they use NCCL. On CPUs they use gloo, as they do if there are too few GPUs and some must share one. A group
    that is running already is left as it is.

    Args:
        device: "cpu" or "cuda". By default GPUs, if there are any.
    """
    on_gpu = _device_kind(device) == "cuda"
    if dist.is_initialized():
        yield torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        return
    own, backend = torch.device("cpu"), "gloo"
    if on_gpu:
        gpus = torch.cuda.device_count()
        own = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % gpus)
        torch.cuda.set_device(own)
        backend = "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"
    store, rank, size = _rendezvous()
    # The launcher's store outlives a group, and the next would hang on the addresses that it left there.
    store = dist.PrefixStore(f"fusewright/{next(_entries)}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    yield own
    dist.destroy_process_group()  # not after an error: NCCL would wait for ranks that are in a collective
