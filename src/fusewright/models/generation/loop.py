"""Stepping a decoder and choosing tokens, as one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.distributed.ranks import Ranks
from fusewright.models import sharding
from fusewright.models.generation import replay
from fusewright.models.generation.sampling import Sampler, Sampling


def _step(decoder: Any, choose: Callable[[Tensor], Tensor], tokens: Tensor) -> None:
    choose(decoder.step(tokens))


class Loop:
    """It can be run again after another prefill. It captures anew only if the sampling's settings differ.

    Args:
        decoder: has `step(tokens)`, which returns logits.
        max_steps: of any one run.

    Attributes:
        steps: that the last run launched, which may be more than it yielded tokens for.
    """

    def __init__(
        self, decoder: Any, requests: int, max_steps: int, device: torch.device, graph: bool, ranks: Ranks | None
    ) -> None:
        self.decoder, self.graph, self.steps = decoder, graph, 0
        self._sizes, self._device, self._ranks = (requests, max_steps), device, ranks
        self._settings: Sampling | None = None
        self._launch: Any = None

    def close(self) -> None:
        """NCCL cannot end a group while a graph holds one of its collectives, and a traceback would keep this one."""
        self._launch = self._settings = None

    def _advance(self) -> None:
        self.steps += 1
        self._launch()

    def run(
        self, prompts: Sequence[Tensor], logits: Tensor, sampling: Sampling, count: int
    ) -> Iterator[tuple[list[int], list[float]]]:
        """Each request's token and its largest logit, `count` times. The first are chosen from `logits`."""
        if self._settings != (settings := replace(sampling, seed=None)):
            self.close()
            self._settings, self._sampler = settings, Sampler(settings, *self._sizes, self._device)
        sampler, self.steps = self._sampler, 0
        sampler.draw(count, sampling.seed)
        sampler.read_prompts(prompts, logits)
        choose = sharding.led_by_first(self._ranks, sampler)
        tokens, _ = sampler.parts(choose(logits))
        if self._launch is None:
            step = partial(_step, self.decoder, choose, tokens)
            self._launch = replay.Replayed(step, self._device) if self.graph else step
        for choices in replay.read_back(sampler.choices, self._advance, count):
            chosen, peaks = sampler.parts(choices)
            yield chosen.tolist(), peaks.tolist()
