"""Small seeded calls of each operator, with their fp64 results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright import moe
from fusewright.formats import affine
from fusewright.harness import accuracy
from fusewright.harness.accuracy import Expected, exactly
from fusewright.harness.cases import Trial
from fusewright.harness.inputs import Inputs
from fusewright.harness.layouts import laid_out
from fusewright.moe.gemm import reference
from fusewright.moe.route import reference as routing


class Format(NamedTuple):
    bits: int = 4
    group_size: int = 64
    dtype: torch.dtype = torch.bfloat16  # of the scales; uint8 means mxfp4

    def __str__(self) -> str:
        return "mxfp4" if self.dtype == torch.uint8 else f"{self.bits}-bit-g{self.group_size}"


MXFP4 = Format(4, 32, torch.uint8)


def random_weight(inputs: Inputs, format: Format, *shape: int) -> moe.PackedWeight:
    """Every code occurs, and scales have both signs. A product with it keeps its input's size."""
    bits, group_size, dtype = format
    groups, size = (*shape[:-1], shape[-1] // group_size), shape[-1] ** -0.5
    words = affine.pack(inputs.integers(2**bits, *shape).to(torch.uint8), bits)
    if dtype == torch.uint8:
        exponents = inputs.integers(3, *groups) + 124 - shape[-1].bit_length() // 2
        return moe.PackedWeight.from_mlx(words, exponents.to(dtype))
    scales = (inputs.integers(2, *groups) * 2 - 1) * (1 + inputs.normal(*groups, std=0.2)) * 3 * size / 2**bits
    biases = inputs.normal(*groups, std=0.2 * size) - scales * (2**bits - 1) / 2
    return moe.PackedWeight.from_mlx(words, scales.to(dtype), biases.to(dtype), bits)


def _trial(
    ours: Callable[..., Tensor], exact: Callable[..., Tensor], leaves: dict[str, Tensor], upstream: Tensor | None,
    limit: float,
) -> Trial:  # fmt: skip
    """Both functions take the leaves. Given `upstream`, the leaves' gradients are compared too."""
    single = leaves["x"].dtype == torch.float32

    def results(function: Callable[..., Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
        if upstream is None:
            return {"out": function(*given.values())}
        tracked = [leaf.detach().requires_grad_() for leaf in given.values()]
        out = function(*tracked)
        gradients = dict(zip(given, torch.autograd.grad(out, tracked, upstream.to(out.dtype)), strict=True))
        # A token has too few routing weights for a relative error of their own.
        return {"out": out.detach(), **{f"d{k}": v if k == "x" else v.flatten() for k, v in gradients.items()}}

    def expect() -> dict[str, Expected]:
        found = results(exact, {name: leaf.double() for name, leaf in leaves.items()})
        limits = [limit, *[accuracy.CHAIN] * len(leaves)]
        return {
            name: Expected(values, like.dtype, accuracy.SINGLE_PRECISION if single else most)
            for (name, values), like, most in zip(found.items(), [leaves["x"], *leaves.values()], limits, strict=False)
        }

    return Trial(lambda: results(ours, leaves), expect)


def _ids(inputs: Inputs, experts: int, mapped: bool, skewed: bool, *shape: int) -> tuple[Tensor, Tensor | None]:
    """Ids repeat within a token, and some are outside the table. A map leaves out a quarter of its ids."""
    known = experts + experts // 3 + 1 if mapped else experts
    ids = inputs.integers(known + 2, *shape) - 1
    if skewed:  # three pairs in four go to one expert
        ids *= inputs.integers(4, *shape) == 0
    ids.view(-1)[0] = 0
    if not mapped:
        return ids.int(), None
    expert_map = torch.cat([inputs.permutation(experts), ids.new_full((known - experts,), -1)])
    return ids, expert_map.int()


@dataclass(frozen=True)
class Product:
    """`indexed_linear`, or `linear` if there are no experts."""

    format: Format = Format()
    tokens: int = 5
    experts: int = 0
    rows: int = 72
    columns: int = 256
    dtype: torch.dtype = torch.bfloat16
    biased: bool = False
    mapped: bool = False
    backward: bool = False
    layout: str = "contiguous"  # of x
    skewed: bool = False

    def __call__(self, inputs: Inputs) -> Trial:
        table = (self.experts,) if self.experts else ()
        weight = random_weight(inputs, self.format, *table, self.rows, self.columns)
        leaves = {"x": laid_out(inputs.with_outliers(self.tokens, self.columns, dtype=self.dtype), self.layout)}
        bias = inputs.normal(*table, self.rows, dtype=self.dtype) if self.biased else None
        upstream = inputs.normal(self.tokens, self.rows, dtype=self.dtype) if self.backward else None
        ids, expert_map = _ids(inputs, self.experts, self.mapped, self.skewed, self.tokens)

        def ours(x: Tensor) -> Tensor:
            if self.experts:
                return moe.indexed_linear(x, weight, ids, bias=bias, expert_map=expert_map)
            return moe.linear(x, weight, bias)

        def exact(x: Tensor) -> Tensor:
            if self.experts:
                return reference.indexed_linear(x, weight, reference.slots_of(ids, expert_map, self.experts), bias)
            return reference.linear(x, weight, bias)

        return _trial(ours, exact, leaves, upstream, accuracy.PRODUCT)


@dataclass(frozen=True)
class Layer:
    """`experts`, or `indexed_mlp` if `top_k` is None."""

    formats: tuple[Format, Format, Format] = (Format(),) * 3
    tokens: int = 7
    top_k: int | None = 2
    experts: int = 3
    hidden: int = 128
    inner: int = 64
    dtype: torch.dtype = torch.bfloat16
    activation: str = "silu"
    biased: bool = False
    mapped: bool = False
    backward: bool = False
    layout: str = "contiguous"  # of x
    skewed: bool = False
    keep_fp16: bool = False

    def __call__(self, inputs: Inputs) -> Trial:
        shapes = (self.inner, self.hidden), (self.inner, self.hidden), (self.hidden, self.inner)
        gate, up, down = (random_weight(inputs, f, self.experts, *s) for f, s in zip(self.formats, shapes, strict=True))
        biases = [inputs.normal(self.experts, rows, dtype=self.dtype) if self.biased else None for rows, _ in shapes]
        size = 3.0 if self.activation == "clamped_swiglu" else 1.0  # reaches the clamps
        leaves = {
            "x": laid_out(inputs.with_outliers(self.tokens, self.hidden, dtype=self.dtype, std=size), self.layout)
        }
        choices = () if self.top_k is None else (self.top_k,)
        if choices:
            leaves["weights"] = (inputs.integers(1024, self.tokens, *choices) + 1) / 1024
        ids, expert_map = _ids(inputs, self.experts, self.mapped, self.skewed, self.tokens, *choices)
        upstream = inputs.normal(self.tokens, self.hidden, dtype=self.dtype) if self.backward else None
        options: dict[str, Any] = dict(zip(("gate_bias", "up_bias", "down_bias"), biases, strict=True))
        options |= dict(activation=self.activation, expert_map=expert_map, keep_fp16=self.keep_fp16)

        def ours(x: Tensor, *weights: Tensor) -> Tensor:
            function: Any = moe.experts if weights else moe.indexed_mlp
            return function(x, gate, up, down, ids, *weights, **options)

        def exact(x: Tensor, *weights: Tensor) -> Tensor:
            function: Any = reference.experts if weights else reference.indexed_mlp
            slots = reference.slots_of(ids, expert_map, self.experts)
            return function(x, gate, up, down, slots, *weights, self.activation, biases)

        return _trial(ours, exact, leaves, upstream, accuracy.CHAIN)


def routing_trial(logits: Tensor, bias: Tensor | None, rule: routing.Rule) -> Trial:
    def call() -> dict[str, Tensor]:
        ids, weights = moe.route(logits, bias=bias, **rule._asdict())
        return {"ids": ids, "weights": weights}

    def expect() -> dict[str, Expected]:
        ids, weights = routing.route(logits.double(), bias, rule)
        return {"ids": exactly(ids), "weights": Expected(weights, torch.float32, accuracy.SINGLE_PRECISION)}

    return Trial(call, expect)


@dataclass(frozen=True)
class Router:
    experts: int
    rule: routing.Rule
    dtype: torch.dtype = torch.bfloat16
    biased: bool = False
    tokens: int = 3
    layout: str = "contiguous"

    def __call__(self, inputs: Inputs) -> Trial:
        bias = inputs.normal(self.experts, std=0.2) if self.biased else None
        logits = inputs.normal(self.tokens, self.experts, dtype=self.dtype, std=2)
        return routing_trial(laid_out(logits, self.layout), bias, self.rule)


@dataclass(frozen=True)
class Embedding:
    format: Format
    rows: int = 41
    columns: int = 384
    tokens: int = 9  # in each of two sequences

    def __call__(self, inputs: Inputs) -> Trial:
        weight = random_weight(inputs, self.format, self.rows, self.columns)
        ids = inputs.integers(self.rows, 2, self.tokens)
        return Trial(
            lambda: {"out": moe.embedding(ids, weight, torch.float32)},
            lambda: {"out": Expected(weight.dequantize()[ids], torch.float32, accuracy.SINGLE_PRECISION)},
        )
