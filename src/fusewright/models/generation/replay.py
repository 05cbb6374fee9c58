"""Repeating a step as a CUDA graph, and reading its tokens without making the GPU wait."""

import contextlib
import functools
import gc
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

LAG = 2  # steps that are queued beyond the one whose tokens the host waits for

_one_capture_at_a_time = threading.Lock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream that it has seen, so every capture takes the same one."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold another graph, and destroying that would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Replayed:
    """Each call runs `step` once: the first as it is, which compiles its kernels, and the others as a graph.

    It returns what `step` does. Each replay overwrites the tensors that the last one returned.
    """

    def __init__(self, step: Callable[[], Any], device: torch.device) -> None:
        self._step, self._device = step, device
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Any:
        if self._graph is not None:
            self._graph.replay()
            return self._result
        with _one_capture_at_a_time:
            main, side, graph = torch.cuda.current_stream(), _side_stream(self._device), torch.cuda.CUDAGraph()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                first = self._step()
            main.wait_stream(side)
            with _no_collection(), torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                self._result: Any = self._step()
        self._graph = graph
        return first


def read_back(tokens: Tensor, advance: Callable[[], None], count: int) -> Iterator[Tensor]:
    """What `tokens` holds now and after each call of `advance`, `count` times in all.

    Each is on the CPU, and holds its values until the next is asked for.
    """
    if not tokens.is_cuda:
        for step in range(count):
            if step:
                advance()
            yield tokens
        return

    yield tokens.cpu()
    ring = torch.empty(LAG + 1, *tokens.shape, dtype=tokens.dtype, device="cpu", pin_memory=True)
    pending: deque[tuple[torch.cuda.Event, Tensor]] = deque()
    for step in range(1, count):
        advance()
        copy, copied = ring[step % len(ring)], torch.cuda.Event()
        copy.copy_(tokens, non_blocking=True)
        copied.record()
        pending.append((copied, copy))
        while len(pending) > (LAG if 1 < step < count - 1 else 0):
            copied, copy = pending.popleft()
            copied.synchronize()
            yield copy
