"""Choosing each request's next token, on the device and inside the graph."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.runtime import checks

UNIT = 2**40  # probabilities are summed as integers, because a GPU's running sum of floats is not repeatable


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None:
            checks.number("temperature", self.temperature)
            if not 0 <= self.temperature < math.inf:
                raise ValueError(f"temperature is {self.temperature}; accepted: 0, for greedy choice, or more")
        checks.number("top_p", self.top_p)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}; accepted: more than 0, up to 1")
        if self.top_k is not None:
            checks.integer("top_k", self.top_k, 1)
        if self.seed is not None:
            checks.integer("seed", self.seed, 0, 2**63 - 1)


class Sampler:
    """From logits [B, V] to tokens [B], up to `steps` times. All its random numbers are drawn first, on the CPU.

    Attributes:
        choices: int64 [2, B]. The first row is the tokens. The second holds the bytes of each request's largest logit,
            which the choice computes anyway. So the copy that takes the tokens to the host shows NaN and infinity too.
    """

    def __init__(self, sampling: Sampling, requests: int, steps: int, device: torch.device) -> None:
        self._sampling, self._filters = sampling, sampling.top_k is not None or sampling.top_p < 1
        self._temperature = float(self._filters) if sampling.temperature is None else sampling.temperature
        self.choices = torch.zeros(2, requests, dtype=torch.int64, device=device)
        if self._temperature:
            self._draws = torch.empty(steps, requests, dtype=torch.float64, device=device)
            self._step = torch.empty(1, dtype=torch.int64, device=device)

    def draw(self, steps: int, seed: int | None) -> None:
        """Comes before each run of calls. It writes in place, so a captured graph takes the new numbers."""
        if self._temperature:
            generator = None if seed is None else torch.Generator().manual_seed(int(seed))
            draws = torch.rand(self._draws[:steps].shape, dtype=torch.float64, generator=generator, device="cpu")
            self._draws[:steps].copy_(draws, non_blocking=True)
            self._step.zero_()

    def parts(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the tokens and of the largest logits, in `choices` or in a copy of it."""
        return choices[0], choices[1].view(self._dtype)[: choices.shape[1]]

    def __call__(self, logits: Tensor) -> Tensor:
        """Fills `choices`, and returns it. Every token is in the vocabulary, whatever the logits hold."""
        logits, self._dtype = logits.to(self.choices.device), logits.dtype
        tokens, peaks = self.parts(self.choices)
        if self._temperature:
            torch.amax(logits, -1, out=peaks)
            tokens.copy_(self._sample(logits, peaks))
        else:
            torch.max(logits, -1, out=(peaks, tokens))
        return self.choices

    def _sample(self, logits: Tensor, peaks: Tensor) -> Tensor:
        temperature, top_k, top_p = self._temperature, self._sampling.top_k, self._sampling.top_p
        tokens = None
        if self._filters:
            logits, tokens = logits.sort(dim=-1, descending=True, stable=True)
            logits = logits[:, :top_k]
        gaps = logits.float() - peaks[:, None]
        running = ((gaps / max(temperature, 1e-30)).exp() * UNIT).long().cumsum(-1)
        total = running[:, -1:]
        if top_p < 1:
            last = torch.searchsorted(running, (total.double() * top_p).long())
            total = running.gather(1, last.clamp(max=running.shape[1] - 1))
        draws = self._draws.index_select(0, self._step).view(-1, 1)
        self._step += 1
        chosen = torch.searchsorted(running, (draws * total).long(), right=True).clamp(max=running.shape[1] - 1)
        return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0]
