"""Checks of triangle attention, on peaked softmaxes and ragged sizes."""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusewright.harness import layouts
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.drawing import Dice, draw
from fusewright.harness.families.pairformer.attention_problems import Problem
from fusewright.harness.inputs import Inputs
from fusewright.runtime.target import Target

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MIN_LENGTH = 8  # a shorter row has too few terms for a steady measure of its error


@dataclass(frozen=True)
class Attention:
    rows: int = 9
    queries: int = 70
    keys: int = 70
    heads: int = 1
    dim: int = 32
    batch: int = 1
    dtype: torch.dtype = BF16
    bias_dtype: torch.dtype = BF16
    mask: str | None = "mixed"  # or "shared", with one for all rows
    layout: str = "starting"  # or "ending", which are views of one projection; or one of `layouts`
    precision: str = "half"
    training: bool = True
    offset: float = 0  # added to the bias of every third query, which changes no softmax

    def _mask(self, inputs: Inputs) -> Tensor | None:
        """Rows take turns: whole, padded at the end, with holes, and empty. The last third are whole."""
        if self.mask is None:
            return None
        keys, rows = (torch.arange(size, device=inputs.device) for size in (self.keys, self.rows))
        holes = inputs.normal(self.batch, self.rows, self.keys) > -0.5
        kinds = torch.where(3 * rows < 2 * self.rows, rows % 4, 0)[:, None]
        mask = (kinds == 0) | ((kinds == 1) & (keys < self.keys - 3)) | ((kinds == 2) & holes)
        return (holes[:, :1].float() if self.mask == "shared" else mask)[:, :, None, None]

    def _lay_out(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.layout not in ("starting", "ending"):
            return [layouts.laid_out(t, self.layout) for t in tensors]
        order = [0, 1, 3, 2, 4] if self.layout == "starting" else [0, 3, 1, 2, 4]
        projection = torch.stack([t.permute(order) for t in tensors], 3)
        return [t.permute([order.index(at) for at in range(5)]) for t in projection.unbind(3)]

    def problem(self, inputs: Inputs) -> Problem:
        def draw_like(tokens: int, std: float = 1) -> Tensor:
            return inputs.normal(self.batch, self.rows, self.heads, tokens, self.dim, dtype=self.dtype, std=std)

        q, d_out = self._lay_out([draw_like(self.queries, 2), draw_like(self.queries)])
        k, v = self._lay_out([draw_like(self.keys), draw_like(self.keys)])
        bias = inputs.normal(self.batch, 1, self.queries, self.keys, self.heads, std=2)
        bias[:, :, ::3] += self.offset
        bias = bias.to(self.bias_dtype).permute(0, 1, 4, 2, 3)
        bias = bias.mT.contiguous().mT if self.layout == "ending" else bias
        return Problem(q, k, v, bias, self._mask(inputs), d_out if self.training else None, self.precision)

    def __call__(self, inputs: Inputs) -> Trial:
        problem = self.problem(inputs)
        return Trial(problem.run, problem.expect)

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "pairformer.triangle_attention", self)


CHECKS = [
    Attention().case("attention/starting"),
    Attention(5, 33, 130, 2, 16, 2, bias_dtype=FP32, mask=None, layout="ending").case("attention/ending"),
    Attention(2, 65, 40, 2, 48, dtype=FP16, bias_dtype=FP32, mask="shared").case("attention/pair-bias"),
    Attention(4, 20, 35, 1, 24, dtype=FP32, bias_dtype=FP32, layout="shifted", precision="full").case("attention/fp32"),
]


def configs(target: Target) -> list[CheckCase]:
    kinds = {"bf16": (BF16, "half"), "fp16": (FP16, "half"), "tf32": (FP32, "half"), "fp32": (FP32, "full")}
    cases = []
    for kind, dim, rows, masked in itertools.product(kinds, (16, 24, 32, 48, 64, 128), (3, 9), (False, True)):
        dtype, precision = kinds[kind]
        for bias_dtype in dict.fromkeys([FP32, dtype]):
            attention = Attention(rows, 130, 200, 2, dim, 1, dtype, bias_dtype, "mixed" if masked else None)
            name = f"attention/config/{kind}/{dim}/{rows}-rows/{8 * bias_dtype.itemsize}-bit-bias{'/masked' * masked}"
            cases.append(replace(attention, precision=precision).case(name))
    return cases


def _draw(dice: Dice, name: str) -> CheckCase:
    base = dice.choice([case.build for case in CHECKS if isinstance(case.build, Attention)])
    attention = replace(
        base, rows=dice.size(1, 70), queries=dice.size(MIN_LENGTH, 300), keys=dice.size(MIN_LENGTH, 300),
        heads=dice.size(1, 4), batch=dice.size(1, 2), layout=dice.choice(["starting", "ending", dice.layout()]),
    )  # fmt: skip
    return attention.case(f"attention/{name}")


def drawn(target: Target, seed: int) -> list[CheckCase]:
    return draw(_draw, 100, target, seed)
