"""Problems for the operators that update a pool of states: `gdn.recurrent` and `gdn.step`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright import gdn
from fusewright.gdn.chunk.reference import log_decay
from fusewright.gdn.recurrent import api as recurrent_api
from fusewright.gdn.recurrent import reference as recurrent_reference
from fusewright.gdn.step import api as step_api
from fusewright.gdn.step import reference as step_reference
from fusewright.harness.accuracy import PRODUCT, SINGLE_PRECISION, Expected, exactly
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.families.gdn import problems
from fusewright.harness.families.gdn.problems import BF16, FP32, Source, Tensors
from fusewright.harness.inputs import Inputs
from fusewright.harness.layouts import laid_out

EPS = 1e-6
STATE = 1e-4  # the limit for an fp32 state after a few tokens, with fast exponentials


@dataclass(frozen=True)
class Recurrent:
    batch: int = 2
    tokens: int = 1
    key_heads: int = 1
    heads: int = 2
    key_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = BF16
    slots: str = "padded"  # the second row has slot −1, and two slots are idle; or "shuffled", or "none"
    layout: str = "contiguous"
    l2norm: bool = True

    @property
    def pool_size(self) -> int:
        return self.batch + (self.slots == "padded")

    def _pool(self, inputs: Source) -> dict[str, Any]:
        states = inputs.normal(self.pool_size, self.heads, self.value_dim, self.key_dim, dtype=FP32, std=0.3)
        slots = inputs.permutation(self.pool_size)[: self.batch].int()
        if self.slots == "padded":
            slots[1:2] = -1
        return {"states": laid_out(states, self.layout), "slots": None if self.slots == "none" else slots}

    def problem(self, inputs: Source) -> dict[str, Any]:
        rows, draw = (self.batch, self.tokens), problems.activations if self.l2norm else problems.unit_vectors
        q, k = (draw(inputs, *rows, self.key_heads, self.key_dim, dtype=self.dtype) for _ in range(2))
        v = problems.activations(inputs, *rows, self.heads, self.value_dim, dtype=self.dtype)
        a, b = inputs.normal(2, *rows, self.heads, dtype=FP32)
        tensors = dict(q=q, k=k, v=v, g=log_decay(a, *problems.gate_weights(inputs, self.heads)), beta=b.sigmoid())
        return {name: laid_out(t, self.layout) for name, t in tensors.items()} | self._pool(inputs)

    def ours(self, problem: dict[str, Any]) -> Tensor:
        return gdn.recurrent(**problem, l2norm=self.l2norm)

    def _exact(self, wide: dict[str, Any]) -> Tensor:
        return recurrent_reference.recurrent(
            recurrent_api.Recurrent(**wide, scale=self.key_dim**-0.5, l2norm=self.l2norm)
        )[0]

    def expect(self, problem: dict[str, Any]) -> dict[str, Expected]:
        wide = problems.widened(problem)
        limit = 10 * SINGLE_PRECISION if self.dtype == FP32 else PRODUCT
        expected = {"out": Expected(self._exact(wide), self.dtype, limit)}
        expected["states"] = Expected(wide["states"], FP32, STATE, problems.state_error)
        if "conv_states" in problem:
            expected["conv_states"] = exactly(wide["conv_states"].to(problem["conv_states"].dtype))
        return expected

    def trial(self, problem: dict[str, Any]) -> Trial:
        """Every call starts from the states as they are now."""
        before: Tensors = {name: problem[name].clone() for name in ("states", "conv_states") if name in problem}

        def call() -> Tensors:
            pools = {name: problem[name].copy_(values) for name, values in before.items()}
            return {"out": self.ours(problem), **pools}

        return Trial(call, partial(self.expect, problem | before))

    def __call__(self, inputs: Inputs) -> Trial:
        return self.trial(self.problem(inputs))

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "gdn.recurrent", self)


@dataclass(frozen=True)
class Step(Recurrent):
    """The inputs are columns of one projection's output."""

    taps: int = 4
    interleaved: bool = False  # by key head, as in Qwen3-Next
    extras: bool = False  # a bias, positions, a sigmoid gate, beta up to 2, and an fp32 window that lies by channel

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def _options(self) -> dict[str, Any]:
        return dict(max_beta=2.0, gate="sigmoid") if self.extras else dict(max_beta=1.0, gate="silu")

    def _projections(self, inputs: Source) -> Tensors:
        group, parts = self.heads // self.key_heads, self.key_heads if self.interleaved else 1
        widths = [
            self.key_heads // parts * w for w in (*[self.key_dim] * 2, *[group * self.value_dim] * 2, group, group)
        ]
        joined = problems.activations(inputs, self.batch, self.tokens, parts, sum(widths), dtype=self.dtype)
        q, k, v, z, a, b = laid_out(joined, self.layout).split(widths, 3)
        keys, values = (*q.shape[:2], self.key_heads, -1), (*q.shape[:2], *((parts, -1) if parts > 1 else (-1,)))
        by_key = {"q": q.view(keys), "k": k.view(keys), "a": a.view(values), "b": b.view(values)}
        return by_key | {"v": v.view(*values, self.value_dim), "z": z.view(*values, self.value_dim)}

    def problem(self, inputs: Source) -> dict[str, Any]:
        a_log, dt_bias = problems.gate_weights(inputs, self.heads)
        windows = inputs.normal(self.pool_size, self.taps - 1, self.channels, dtype=self.dtype).mT
        problem = self._projections(inputs) | self._pool(inputs)
        problem |= dict(
            conv_states=windows.float().contiguous() if self.extras else windows,
            conv_weight=inputs.normal(self.channels, self.taps, dtype=self.dtype, std=0.5),
            norm_weight=inputs.normal(self.value_dim, dtype=self.dtype), a_log=a_log, dt_bias=dt_bias,
        )  # fmt: skip
        if self.extras:
            starts = inputs.permutation(self.batch)[:, None] % 4 - 2
            problem["positions"] = starts + torch.arange(self.tokens, device=inputs.device)
            problem["conv_bias"] = inputs.normal(self.channels, dtype=FP32)
        return problem

    def ours(self, problem: dict[str, Any]) -> Tensor:
        return gdn.step(**problem, **self._options, eps=EPS)

    def _exact(self, wide: dict[str, Any]) -> Tensor:
        fields: dict[str, Any] = dict.fromkeys(("positions", "conv_bias")) | wide
        return step_reference.step(step_api.Step(**fields, **self._options, scale=self.key_dim**-0.5, eps=EPS))[0]

    def case(self, name: str) -> CheckCase:
        tuned = self.key_dim == self.value_dim == 128 and self.layout in ("contiguous", "sliced")
        return CheckCase(name, "gdn.step", self, tuned=tuned)
