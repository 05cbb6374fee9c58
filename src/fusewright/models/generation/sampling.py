"""Choosing each request's next token, on the device and inside the graph."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.runtime import checks

UNIT = 2**40  # probabilities are summed as integers, because a GPU's running sum of floats is not repeatable


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        checks.number("temperature", self.temperature)
        checks.number("top_p", self.top_p)
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature is {self.temperature}; accepted: 0, for greedy choice, or more")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}; accepted: more than 0, up to 1")
        if self.top_k is not None:
            checks.integer("top_k", self.top_k, 1)
        if self.seed is not None:
            checks.integer("seed", self.seed, 0, 2**63 - 1)


class Sampler:
    """From logits [B, V] to tokens [B], up to `steps` times. All its random numbers are drawn first, on the CPU."""

    def __init__(self, sampling: Sampling, requests: int, steps: int, device: torch.device) -> None:
        self._sampling = sampling
        if sampling.temperature:
            generator = None if sampling.seed is None else torch.Generator().manual_seed(int(sampling.seed))
            draws = torch.rand(steps, requests, dtype=torch.float64, generator=generator, device="cpu")
            self._draws, self._step = draws.to(device), torch.zeros(1, dtype=torch.int64, device=device)

    def __call__(self, logits: Tensor) -> Tensor:
        temperature, top_k, top_p = self._sampling.temperature, self._sampling.top_k, self._sampling.top_p
        if not temperature:
            return logits.argmax(-1)
        tokens = None
        if top_k is not None or top_p < 1:
            logits, tokens = logits.sort(dim=-1, descending=True, stable=True)
            logits = logits[:, :top_k]
        gaps = logits.float() - logits.amax(-1, keepdim=True)
        running = ((gaps / max(temperature, 1e-30)).exp() * UNIT).long().cumsum(-1)
        total = running[:, -1:]
        if top_p < 1:
            last = torch.searchsorted(running, (total.double() * top_p).long())
            total = running.gather(1, last.clamp(max=running.shape[1] - 1))
        draws = self._draws.index_select(0, self._step).view(-1, 1)
        self._step += 1
        chosen = torch.searchsorted(running, (draws * total).long(), right=True).clamp(max=running.shape[1] - 1)
        return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0]
