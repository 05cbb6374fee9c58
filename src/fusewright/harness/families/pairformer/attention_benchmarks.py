"""Triangle attention at the sizes of real proteins, against cuEquivariance and cuDNN."""

import functools
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusewright.harness.cases import BenchCase, Contender, Peer, Trial, Workload
from fusewright.harness.families.pairformer.attention_problems import Attend, Problem
from fusewright.harness.inputs import BulkInputs


def _cudnn(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    """It takes no mask beside the bias, and refuses the bias's gradient."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q[0], k[0], v[0], bias[0])[None]


def _enter(copies: list[Problem], attend: Attend | None = None) -> Contender:
    problem, count = copies[0], copies[0].q.shape[1]
    rows = sorted({0, count // 2, count - 1})

    def call() -> dict[str, Tensor]:
        return {name: t if name == "d_bias" else t[:, rows] for name, t in problem.run(attend).items()}

    calls = [partial(copy.run, attend) for copy in copies]
    return Contender(calls, Trial(call, functools.cache(partial(problem.expect, rows))))


def _dense(problem: Problem, bias_dtype: torch.dtype) -> Problem:
    """The peers are quickest on contiguous tensors. These copies are not timed."""
    q, k, v = (t.contiguous() for t in (problem.q, problem.k, problem.v))
    d_out = None if problem.d_out is None else problem.d_out.contiguous()
    return Problem(q, k, v, problem.bias.to(bias_dtype).contiguous(), problem.mask, d_out)


def _cuequivariance(copies: list[Problem]) -> Contender:
    from cuequivariance_torch import triangle_attention

    return _enter([_dense(copy, torch.float32) for copy in copies], triangle_attention)


@dataclass(frozen=True)
class Attention:
    """q, k and v are views of one projection, as in the models."""

    length: int
    heads: int = 4
    dim: int = 32
    rows: int | None = None  # the length, unless it is given
    mask: str | None = "padded"  # the last 3% of each row's keys are hidden; with "holes", a random sixth
    training: bool = False
    ending: bool = False
    bias_dtype: torch.dtype = torch.bfloat16
    with_peers: bool = True

    def problem(self, inputs: BulkInputs) -> Problem:
        length, rows = self.length, self.rows or self.length
        order = (0, 2, 3, 1, 4) if self.ending else (0, 1, 3, 2, 4)
        q, k, v = (t.permute(order) for t in inputs.normal(1, rows, length, 3, self.heads, self.dim).unbind(3))
        d_out = inputs.normal(1, rows, length, self.heads, self.dim).permute(order) if self.training else None
        bias = inputs.normal(1, 1, length, length, self.heads, dtype=self.bias_dtype).permute(0, 1, 4, 2, 3)
        mask = inputs.normal(1, rows, 1, 1, length) > -1
        if self.mask == "padded":
            mask[...] = torch.arange(length, device=inputs.device) < 0.97 * length
        return Problem(q, k, v, bias, mask if self.mask else None, d_out)

    def __call__(self, inputs: BulkInputs) -> Workload:
        first = self.problem(inputs)
        copies = [first, *(self.problem(inputs) for _ in range(inputs.copies(3 * first.q.nbytes) - 1))]
        peers = [Peer("cuEquivariance", "cuequivariance_ops_torch", partial(_cuequivariance, copies))]
        if not (self.mask or self.training):
            peers.append(Peer("cuDNN", "torch", lambda: _enter([_dense(c, first.q.dtype) for c in copies], _cudnn)))
        return Workload(
            ours=_enter(copies),
            nbytes=(12 if self.training else 4) * first.q.nbytes,
            flops=(14 if self.training else 4) * first.q.numel() * self.length,
            peers=peers if self.with_peers else (),
        )


_CASES = {
    **{f"forward/{length}": Attention(length) for length in (256, 384, 512, 1024)},
    **{f"unmasked/{length}": Attention(length, mask=None) for length in (512, 1024)},
    **{f"training/{length}": Attention(length, training=True) for length in (384, 768)},
    "kinds/holes": Attention(512, mask="holes"),
    "kinds/ending-node": Attention(512, ending=True),
    "kinds/fp32-bias": Attention(512, bias_dtype=torch.float32),
    "kinds/head-dim-16": Attention(512, dim=16),
    "kinds/head-dim-64": Attention(512, dim=64),
    "kinds/700": Attention(700),
    "kinds/pair-bias": Attention(768, heads=16, dim=48, rows=5),
}
BENCHMARKS = [BenchCase(f"attention/{name}", case) for name, case in _CASES.items()]
_SMALL = Attention(24, heads=1, with_peers=False)
SMALL_BENCHMARKS = [
    BenchCase("attention/forward/24", _SMALL),
    BenchCase("attention/training/24", replace(_SMALL, training=True)),
]
