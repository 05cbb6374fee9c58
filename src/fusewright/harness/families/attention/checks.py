"""Attention and its gradients on small inputs, with peaked softmaxes, outliers, and NaN around every tensor."""

import itertools
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from fusewright import attention
from fusewright.attention import IntervalMask, masks
from fusewright.attention.flash.hopper.config import TILINGS
from fusewright.attention.flash.reference import attend
from fusewright.harness.accuracy import Expected
from fusewright.harness.cases import CheckCase, Trial, backends_on
from fusewright.harness.families.attention import flashmask, judging
from fusewright.harness.inputs import Inputs
from fusewright.harness.layouts import laid_out
from fusewright.runtime.target import INTERPRETER, Target

MANY_ROWS = 64


def _among_nan(values: torch.Tensor) -> torch.Tensor:
    """A view, with NaN after each sequence and each head."""
    return torch.nn.functional.pad(values, (0, 8, 0, 0, 0, 3), value=torch.nan)[:, :-3, :, :-8]


def _with_garbage(values: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Each head of those tokens has one kind: in all its columns, or in one."""
    largest = torch.finfo(values.dtype).max
    kinds = values.new_tensor([torch.nan, torch.inf, -torch.inf, largest, -largest])
    numbers = torch.arange(values[..., 0].numel(), device=values.device).view(*values.shape[:3], 1)
    columns = torch.arange(values.shape[3], device=values.device)
    chosen = tokens[:, None, None] & ((numbers % 3 == 0) | (numbers % values.shape[3] == columns))
    return torch.where(chosen, kinds[numbers % len(kinds)], values)


def _padding(length: int, device: torch.device) -> torch.Tensor:
    """A few scattered tokens, and the last ones."""
    tokens = torch.arange(length, device=device)
    return (tokens % 211 == 70) | (tokens >= length - length // 16)


@dataclass(frozen=True)
class Attention:
    mask: str | None = None  # one of `flashmask.NAMES`, or "random"
    queries: int = 260
    keys: int = 260
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    deterministic: bool = True
    soft_cap: float | None = None
    with_sinks: bool = False
    mask_heads: int = 1  # of a random mask
    run: int = 150  # keys that share their ranges in a random mask, so that it has tiles of all three kinds
    layout: str | None = None  # None leaves NaN after each sequence and each head
    peak: float = 1.3  # with outliers, this gives scores a standard deviation near 2, so a few keys carry each softmax
    training: bool = True
    garbage: bool = False  # whether some tokens are padding that holds NaN, infinities and huge numbers

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "attention.attention", self, tuned=self.peak > 0)

    def _indices(self, inputs: Inputs) -> torch.Tensor:
        """Ranges that overlap, are empty, and pass both ends. Every 97th key has its own."""
        shape = self.batch, self.mask_heads, self.keys, 4
        indices = inputs.integers(self.queries + 80, *shape) - 40
        keys = torch.arange(self.keys, device=inputs.device)
        return indices[:, :, torch.where(keys % 97 == 96, keys, keys // self.run)].int()

    def __call__(self, inputs: Inputs) -> Trial:
        def draw(tokens: int, heads: int, dim: int, mean: float = 0.0) -> torch.Tensor:
            values = inputs.with_outliers(self.batch, tokens, heads, dim, dtype=self.dtype) + mean
            return laid_out(values, self.layout) if self.layout else _among_nan(values)

        # A sink's gradient is one sum over all rows. Without a mean, it could cancel to nearly nothing by chance.
        mean = 2 * self.value_dim**-0.5 * self.with_sinks
        q, d_out = draw(self.queries, self.heads, self.dim), draw(self.queries, self.heads, self.value_dim, mean)
        k, v = draw(self.keys, self.kv_heads, self.dim), draw(self.keys, self.kv_heads, self.value_dim, mean)
        sinks = [inputs.normal(self.heads) + 3] if self.with_sinks else []
        d_lse, indices = inputs.normal(self.batch, self.heads, self.queries), self._indices(inputs)
        sm_scale, given = self.peak * self.dim**-0.5, (q, k, v)
        if self.garbage:  # nobody sees the keys of padding, and the loss does not use its queries
            assert self.mask == "random"
            unused, unseen = _padding(self.queries, inputs.device), _padding(self.keys, inputs.device)
            indices[..., 0].masked_fill_(unseen, 0)
            indices[..., 1].masked_fill_(unseen, self.queries)
            d_out, d_lse = d_out.masked_fill(unused[:, None, None], 0), d_lse.masked_fill(unused, 0)
            given = _with_garbage(q, unused), _with_garbage(k, unseen), _with_garbage(v, unseen)

        def build_mask() -> IntervalMask | None:
            if self.mask == "random":
                return IntervalMask.from_flashmask(indices, causal=False, seqlen_q=self.queries)
            return flashmask.build(self.mask, self.keys, inputs.device) if self.mask else None

        def differentiate(leaves: list[torch.Tensor], out: torch.Tensor, lse: torch.Tensor) -> dict[str, torch.Tensor]:
            upstream = d_out.to(out.dtype), d_lse.to(lse.dtype)
            gradients = torch.autograd.grad((out, lse), leaves, upstream) if self.training else ()
            if self.garbage:
                out, lse = out.masked_fill(unused[:, None, None], 0), lse.masked_fill(unused, 0)
            return {"out": out.detach(), "lse": lse.detach(), **dict(zip(judging.GRADIENTS, gradients, strict=False))}

        def call() -> dict[str, torch.Tensor]:
            leaves = [tensor.detach().requires_grad_(self.training) for tensor in (*given, *sinks)]
            results = attention.attention(
                leaves[0], leaves[1], leaves[2], build_mask(), causal=self.causal, sm_scale=sm_scale, return_lse=True,
                deterministic=self.deterministic, soft_cap=self.soft_cap, sinks=leaves[3] if sinks else None,
            )  # fmt: skip
            with nullcontext() if self.deterministic else judging.default_algorithms():
                return differentiate(leaves, *results)

        def plain(visible: torch.Tensor, dtype: torch.dtype) -> dict[str, torch.Tensor]:
            leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (q, k, v, *sinks)]
            results = attend(leaves[0], leaves[1], leaves[2], visible, sm_scale, self.soft_cap, *leaves[3:])
            return differentiate(leaves, *results)

        def expect() -> dict[str, Expected]:
            mask = build_mask() or masks.full(self.keys, seqlen_q=self.queries, device=inputs.device)
            visible = (mask.with_causal() if self.causal else mask).to_dense()
            # The naive error is no steady measure of a few rows, or of a few sinks.
            exact = plain(visible, torch.float64)
            naive = plain(visible, self.dtype) if min(self.queries, self.keys) >= MANY_ROWS else {}
            found = {name: judging.expected(name, exact[name], self.dtype, naive.get(name)) for name in exact}
            if "d_sinks" in exact:
                found["d_sinks"] = judging.expected("d_sinks", exact["d_sinks"], torch.float32)
            return found

        return Trial(call, expect, varying=() if self.deterministic else ("dq",))


_FAST = Attention(deterministic=False)
_OTHERS = {
    "unmasked/more-queries": replace(_FAST, queries=300, keys=127, causal=True, heads=2),
    "random/grouped": replace(_FAST, mask="random", queries=130, keys=300, heads=2, mask_heads=2, with_sinks=True),
    "random/192+128": Attention("random", 129, 200, dim=192, causal=True, soft_cap=5.0),
    "unmasked/256": replace(_FAST, queries=70, keys=100, dim=256, value_dim=256, causal=True),
    "garbage/128": replace(_FAST, mask="random", queries=140, keys=200, heads=2, with_sinks=True, garbage=True),
    "garbage/192+128": Attention("random", 129, 200, dim=192, causal=True, soft_cap=5.0, garbage=True),
}
CHECKS = [
    *(Attention(name).case(f"mask/{name}") for name in flashmask.NAMES),
    *(case.case(name) for name, case in _OTHERS.items()),
]


def _backwards(base: Attention, target: Target) -> dict[str, Attention]:
    """A case for each way that the target has to take the backward at these dims."""
    names = backends_on(target)
    fused = {"fused": replace(base, deterministic=False)} if "ampere" in names else {}
    if "hopper" not in names:
        return {**fused, "recomputed": base}
    if max(base.dim, base.value_dim) > 128:  # one head's dS must outgrow the workspace
        large = replace(base, queries=16_385, keys=16_400, batch=1, heads=1, kv_heads=1, mask_heads=1)
        return {**fused, "stored": base, "recomputed": large}
    stored = {"stored": replace(base, mask=None)} if max(base.dim, base.value_dim) > 64 else {}
    return {**fused, "recomputed": replace(base, mask="random"), **stored}


def configs(target: Target) -> list[CheckCase]:
    """Every width, kind of backward and soft cap, and some padded dims. Dtypes and masks take turns.

    On a GPU there are more blocks than SMs, so that a Hopper program takes several.
    """
    large = Attention(queries=1025, keys=1100, batch=3, heads=24, kv_heads=6)
    sizes = Attention(queries=130, keys=140, heads=2) if target is INTERPRETER else large
    shapes = [
        *itertools.product(TILINGS, (None, 5.0)),
        ((8, 24), None),
        ((96, 72), 1e3),
        ((136, 200), None),
    ]
    cases = []
    for number, ((dim, value_dim), soft_cap) in enumerate(shapes):
        base = replace(
            sizes, dim=dim, value_dim=value_dim, soft_cap=soft_cap, with_sinks=number % 3 == 0, causal=number % 2 == 1,
            dtype=torch.float16 if number % 4 == 1 else torch.bfloat16, mask=None if number % 5 == 0 else "random",
            mask_heads=(1, sizes.kv_heads, sizes.heads)[number % 3],
        )  # fmt: skip
        for kind, case in _backwards(base, target).items():
            if soft_cap is None and (case.mask or kind == "fused") and case.queries == large.queries:
                spoiled = replace(case, mask="random", garbage=True)
                cases.append(spoiled.case(f"config/{dim}+{value_dim}/{kind}-garbage"))
            cases.append(case.case(f"config/{dim}+{value_dim}/{kind}{'-capped' if soft_cap else ''}"))
    if "hopper" in backends_on(target):  # the heads' dS outgrows the workspace together, so they go in two rounds
        cases.append(Attention(None, 4000, 4000, heads=24, kv_heads=24, causal=True).case("config/128+128/rounds"))
    return cases
