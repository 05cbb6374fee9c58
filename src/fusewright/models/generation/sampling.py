"""Choosing each request's next token, on the device and inside the graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.runtime import checks

UNIT = 2**40  # probabilities are summed as integers, because a GPU's running sum of floats is not repeatable
MAX_PENALTY = 1000


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if self.temperature is not None:
            checks.number("temperature", self.temperature)
            if not 0 <= self.temperature < math.inf:
                raise ValueError(f"temperature is {self.temperature}; accepted: 0, for greedy choice, or more")
        checks.number("top_p", self.top_p)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}; accepted: more than 0, up to 1")
        checks.number("min_p", self.min_p)
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p is {self.min_p}; accepted: 0 to 1")
        checks.number("repetition_penalty", self.repetition_penalty)
        if not 1 / MAX_PENALTY <= self.repetition_penalty <= MAX_PENALTY:
            accepted = f"{1 / MAX_PENALTY} to {MAX_PENALTY}, with 1 for none"
            raise ValueError(f"repetition_penalty is {self.repetition_penalty}; accepted: {accepted}")
        if self.top_k is not None:
            checks.integer("top_k", self.top_k, 1)
        if self.seed is not None:
            checks.integer("seed", self.seed, 0, 2**63 - 1)

    @property
    def sorts(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    @property
    def effective_temperature(self) -> float:
        return float(self.sorts or self.min_p > 0) if self.temperature is None else self.temperature


class _Penalty:
    """Moves the logit of each token that a request has had towards −inf by a factor, or away if that is below 1."""

    def __init__(self, factor: float, logits: Tensor, device: torch.device) -> None:
        self._factor, self._choose = float(factor), torch.minimum if factor > 1 else torch.maximum
        self._factors = torch.empty(logits.shape, dtype=torch.float32, device=device)

    def start(self, prompts: Sequence[Tensor]) -> None:
        size = self._factors.shape[1]
        places = torch.cat([prompt[prompt < size] + request * size for request, prompt in enumerate(prompts)])
        self._factors.fill_(1).view(-1).index_fill_(0, places.to(self._factors.device, non_blocking=True), self._factor)

    def __call__(self, logits: Tensor) -> Tensor:
        return self._choose(logits * self._factors, logits / self._factors)

    def note(self, tokens: Tensor) -> None:
        self._factors.scatter_(1, tokens[:, None], self._factor)


def _units(weights: Tensor) -> Tensor:
    return (weights * UNIT).long()


class Sampler:
    """From logits [B, V] to tokens [B], up to `steps` times. All its random numbers are drawn first, on the CPU.

    Attributes:
        choices: int64 [2, B]. The first row is the tokens. The second holds the bytes of each request's largest logit,
            which the choice computes anyway. So the copy that takes the tokens to the host shows NaN and infinity too.
    """

    def __init__(self, sampling: Sampling, requests: int, steps: int, device: torch.device) -> None:
        self._sampling, self._temperature = sampling, sampling.effective_temperature
        self._penalty: _Penalty | None = None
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

    def read_prompts(self, prompts: Sequence[Tensor], logits: Tensor) -> None:
        """Comes before each run too, with its first logits, and writes in place as well."""
        if (factor := self._sampling.repetition_penalty) != 1:
            self._penalty = self._penalty or _Penalty(factor, logits, self.choices.device)
            self._penalty.start(prompts)

    def parts(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the tokens and of the largest logits, in `choices` or in a copy of it."""
        return choices[0], choices[1].view(self._dtype)[: choices.shape[1]]

    def __call__(self, logits: Tensor) -> Tensor:
        """Fills `choices`, and returns it. Every token is in the vocabulary, whatever the logits hold."""
        logits = logits.to(self.choices.device)
        logits = logits if self._penalty is None else self._penalty(logits)
        self._dtype = logits.dtype
        tokens, peaks = self.parts(self.choices)
        if self._temperature:
            torch.amax(logits, -1, out=peaks)
            tokens.copy_(self._sample(logits, peaks))
        else:
            torch.max(logits, -1, out=(peaks, tokens))
        if self._penalty is not None:
            self._penalty.note(tokens)
        return self.choices

    def _sample(self, logits: Tensor, peaks: Tensor) -> Tensor:
        top_k, top_p, min_p = self._sampling.top_k, self._sampling.top_p, self._sampling.min_p
        tokens = None
        if self._sampling.sorts:
            logits, tokens = logits.sort(dim=-1, descending=True, stable=True)
            logits = logits[:, :top_k]
        gaps = logits.float() - peaks[:, None]
        weights = (gaps / max(self._temperature, 1e-30)).exp()  # the likeliest token's is 1
        running = _units(weights.masked_fill(weights < min_p, 0) if min_p else weights).cumsum(-1)
        total = running[:, -1:]
        if top_p < 1:  # as in transformers, it is a share of what there was before min_p
            whole = _units(weights).sum(-1, keepdim=True) if min_p else total
            last = torch.searchsorted(running, (whole.double() * top_p).long())
            total = running.gather(1, last.clamp(max=running.shape[1] - 1))
        draws = self._draws.index_select(0, self._step).view(-1, 1)
        self._step += 1
        chosen = torch.searchsorted(running, (draws * total).long(), right=True).clamp(max=running.shape[1] - 1)
        return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0]
