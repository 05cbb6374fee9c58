"""Problems for `gdn.chunk`, forward and backward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusewright import gdn
from fusewright.gdn.chunk import api, reference
from fusewright.harness.accuracy import CHAIN, Expected
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.families.gdn import problems
from fusewright.harness.families.gdn.problems import BF16, FP32, Differentiable, Source, Tensors
from fusewright.harness.inputs import Inputs
from fusewright.harness.layouts import laid_out

CANCELLING = "d_q", "d_g"  # with one key, these are small differences of large terms, which 16 bits cannot hold


class _ExplicitInverse(TorchFunctionMode):
    """Makes a triangular solve a product with the inverse, as in the formulas."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is not torch.linalg.solve_triangular:
            return function(*arguments, **named or {})
        matrix, right = arguments
        return function(matrix, torch.eye(matrix.shape[-1], device=matrix.device), **named) @ right


def _in_16_bits(dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The reference's rule with 16-bit products."""
    with torch.autocast(tensors[0].device.type, dtype), _ExplicitInverse():
        return reference.chunked(*tensors)


@dataclass(frozen=True)
class Chunk:
    tokens: int = 0
    batch: int = 1
    lengths: tuple[int, ...] | None = None  # of packed sequences, which `tokens` of padding then follow
    key_heads: int = 1
    heads: int = 2
    key_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = BF16
    kind: str = "usual"  # or "no-decay", "strong-decay", "repeated-key"
    fused: bool = False  # whether the l2norm and the gates' activations are inside
    states: bool = False  # an initial state, and a gradient for the final one
    training: bool = False
    layout: str = "contiguous"

    @property
    def total(self) -> int:
        return self.tokens + sum(self.lengths or ())

    def problem(self, inputs: Source) -> Differentiable:
        rows = self.batch, self.total
        draw = problems.activations if self.fused else problems.unit_vectors
        q, k = (draw(inputs, *rows, self.key_heads, self.key_dim, dtype=self.dtype) for _ in range(2))
        v = problems.activations(inputs, *rows, self.heads, self.value_dim, dtype=self.dtype)
        g, beta = (inputs.normal(*rows, self.heads, dtype=self.dtype if self.fused else FP32) for _ in range(2))
        a_log, dt_bias = problems.gate_weights(inputs, self.heads)
        if not self.fused:
            g, beta = reference.log_decay(g, a_log, dt_bias), beta.sigmoid()
        if self.kind in ("no-decay", "repeated-key"):
            g.zero_()
        if self.kind == "repeated-key":
            k, beta = k[:, :1].expand_as(k).contiguous(), beta.fill_(0.98)
        if self.kind == "strong-decay":
            g[:, 5::61], g[:, 20::61], g[:, 40::61] = -200, -1e6, -torch.inf
        tensors = {name: laid_out(t, self.layout) for name, t in dict(q=q, k=k, v=v, g=g, beta=beta).items()}
        tensors |= dict(a_log=a_log, dt_bias=dt_bias) if self.fused else {}
        incoming = {"out": laid_out(inputs.normal(*v.shape, dtype=self.dtype), self.layout)} if self.training else {}
        if self.states:
            state = len(self.lengths) if self.lengths else self.batch, self.heads, self.value_dim, self.key_dim
            tensors["initial_state"] = inputs.normal(*state, dtype=FP32, std=0.3)
            incoming |= {"state": inputs.normal(*state, dtype=FP32, std=0.1)} if self.training else {}
        return Differentiable(tensors, incoming)

    def ours(self, cu_seqlens: Tensor | None) -> Callable[..., Tensors]:
        def run(**tensors: Tensor) -> Tensors:
            out, state = gdn.chunk(
                cu_seqlens=cu_seqlens, l2norm=self.fused, max_beta=1.0 if self.fused else None, scale=None, **tensors
            )
            return {"out": out, "state": state}

        return run

    def expect(self, problem: Differentiable, cu_seqlens: Tensor | None) -> dict[str, Expected]:
        def evaluate(rule: reference.Rule, **tensors: Tensor) -> Tensors:
            given = (tensors.get(name) for name in api.DIFFERENTIABLE)
            call = api.Chunk._make((*given, cu_seqlens, self.key_dim**-0.5, self.fused, float(self.fused)))
            return dict(zip(("out", "state"), reference.evaluate(call, rule), strict=True))

        dtypes = {"out": self.dtype, "state": FP32} | {f"d_{name}": t.dtype for name, t in problem.tensors.items()}
        expected, is_hard = {}, self.kind == "repeated-key" and self.training
        plain = problem.run(partial(evaluate, partial(_in_16_bits, self.dtype))) if is_hard else {}
        for name, values in problem.in_fp64().run(partial(evaluate, reference.chunked)).items():
            by_token = problems.head_error if values.dim() > 1 else problems.tensor_error
            missed = by_token(plain[name], values).max().item() if is_hard and name in CANCELLING else 0.0
            limit = 2 * missed if missed > CHAIN else CHAIN
            expected[name] = Expected(
                values, dtypes[name], limit, problems.state_error if "state" in name else by_token
            )
        return expected

    def __call__(self, inputs: Inputs) -> Trial:
        problem, cu_seqlens = self.problem(inputs), problems.boundaries(inputs, self.lengths)
        return Trial(partial(problem.run, self.ours(cu_seqlens)), partial(self.expect, problem, cu_seqlens))

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "gdn.chunk", self, tuned=self.key_dim == self.value_dim == 128)
