"""Check cases for the layers around the attention. Their formulas are the models', differentiated by autograd."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusewright import pairformer
from fusewright.harness.accuracy import CHAIN, SINGLE_PRECISION, Expected, relative_error
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.drawing import Dice, draw
from fusewright.harness.inputs import Inputs
from fusewright.runtime.target import Target

Tensors = dict[str, Any]


def _normalised(given: Tensors, pair: Tensor) -> Tensor:
    return functional.layer_norm(pair, pair.shape[-1:], given.get("norm_weight"), given.get("norm_bias"))


def _linear(given: Tensors, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, given[name], given.get(f"{name}_bias"))


def _whole_error(actual: Tensor, expected: Tensor) -> Tensor:
    """A row of a gradient may be a small difference of large terms."""
    return relative_error(actual.flatten(), expected.flatten())


@dataclass(frozen=True)
class Layer:
    length: int = 13
    batch: int = 1
    channels: int = 128
    dtype: torch.dtype = torch.float32  # of the pair and the weights
    autocast: bool = True  # to bf16
    precision: str = "half"
    biases: bool = False
    affine: bool = True
    masked: bool = True
    swapped: bool = False  # the pair is a transposed view
    gradients: bool = True

    function = ""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def fused(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        raise NotImplementedError

    def formula(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        raise NotImplementedError

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.autocast else self.dtype

    def draw(self, inputs: Inputs) -> tuple[Tensor, Tensors, Tensor | None]:
        sides = self.batch, self.length, self.length
        pair = (3 * inputs.normal(*sides, self.channels) + 5 * inputs.normal(*sides, 1)).to(self.dtype)
        weights = {name: inputs.normal(*shape, std=shape[-1] ** -0.5) for name, shape in self.shapes().items()}
        if self.affine:
            weights["norm_weight"] = 1 + inputs.normal(self.channels, std=0.2)
            weights["norm_bias"] = inputs.normal(self.channels, std=0.2)
        mask = (inputs.integers(5, *sides) > 0).float()
        mask[:, -1:] = mask[:, :, -1:] = 0  # a padded residue
        weights = {name: each.to(self.dtype) for name, each in weights.items()}
        return pair.transpose(1, 2) if self.swapped else pair, weights, mask if self.masked else None

    def __call__(self, inputs: Inputs) -> Trial:
        pair, weights, mask = self.draw(inputs)
        noise = inputs.normal(*pair.shape).bfloat16()

        def run(function: Callable[..., Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
            leaves = {name: each.detach().to(dtype) for name, each in {"pair": pair, **weights}.items()}
            for each in leaves.values():
                each.requires_grad_(self.gradients)
            with torch.autocast(pair.device.type, torch.bfloat16, enabled=self.autocast):
                out = function(leaves["pair"], {name: leaves[name] for name in weights}, mask)
            if not self.gradients:
                return {"out": out}
            d_out = noise.flatten()[: out.numel()].view(out.shape).to(out.dtype)
            found = torch.autograd.grad(out, [*leaves.values()], d_out)
            return {"out": out.detach(), **{f"d_{name}": each for name, each in zip(leaves, found, strict=True)}}

        def expect() -> dict[str, Expected]:
            limit = SINGLE_PRECISION if self.precision == "full" else CHAIN
            exact = run(self.formula, torch.float64)
            out = Expected(exact.pop("out"), self.out_dtype, limit)
            return {
                "out": out,
                **{name: Expected(each, self.dtype, limit, _whole_error) for name, each in exact.items()},
            }

        return Trial(lambda: run(self.fused, self.dtype), expect)

    def case(self, name: str) -> CheckCase:
        return CheckCase(f"{self.function}/{name}", f"pairformer.{self.function}", self)


@dataclass(frozen=True)
class Transition(Layer):
    hidden: int = 512
    gated: bool = True
    residual: bool = False

    function = "pair_transition"

    @property
    def out_dtype(self) -> torch.dtype:
        return self.dtype if self.residual else super().out_dtype

    def shapes(self) -> dict[str, tuple[int, ...]]:
        matrices = {name: (self.hidden, self.channels) for name in ("up", "gate")[: 1 + self.gated]}
        matrices["out"] = self.channels, self.hidden
        return {**matrices, **{f"{name}_bias": shape[:1] for name, shape in matrices.items() if self.biases}}

    def draw(self, inputs: Inputs) -> tuple[Tensor, Tensors, Tensor | None]:
        pair, weights, mask = super().draw(inputs)
        if not self.gated and self.gradients and self.precision == "half":
            # ReLU's derivative jumps at 0, so it is defined only where no rounding can change a sign.
            weights["up_bias"] = 8 * inputs.normal(self.hidden, dtype=self.dtype).sign()
        return pair, weights, mask

    def fused(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        given = pairformer.TransitionWeights(**weights)
        return pairformer.pair_transition(pair, given, mask, residual=self.residual, precision=self.precision)

    def formula(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        x = _normalised(weights, pair)
        up = _linear(weights, "up", x)
        update = _linear(weights, "out", functional.silu(_linear(weights, "gate", x)) * up if self.gated else up.relu())
        update = update if mask is None else update * mask[..., None]
        return pair + update if self.residual else update


@dataclass(frozen=True)
class Bias(Layer):
    heads: int = 16

    function = "pair_bias"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.heads, self.channels)}

    def fused(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        return pairformer.pair_bias(pair, **weights, precision=self.precision)

    def formula(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        return _linear(weights, "weight", _normalised(weights, pair)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Attention(Layer):
    heads: int = 4
    dim: int = 32
    node: str = "starting"
    transpose_bias: bool = False

    function = "triangle_attention_layer"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, channels = self.heads * self.dim, self.channels
        biases = {"gate_bias": (width,), "out_bias": (channels,)} if self.biases else {}
        wide = dict.fromkeys(("q", "k", "v", "gate"), (width, channels))
        return {**wide, "bias": (self.heads, channels), "out": (channels, width), **biases}

    def fused(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        return pairformer.triangle_attention_layer(
            pair, pairformer.AttentionWeights(**weights), mask, node=self.node, transpose_bias=self.transpose_bias,
            precision=self.precision,
        )  # fmt: skip

    def formula(self, pair: Tensor, weights: Tensors, mask: Tensor | None) -> Tensor:
        x, valid = _normalised(weights, pair), torch.ones_like(pair[..., 0]) if mask is None else mask
        if self.node == "ending":
            x, valid = x.transpose(1, 2), valid.mT
        q, k, v = (_linear(weights, name, x).unflatten(-1, (self.heads, self.dim)) for name in "qkv")
        bias = torch.einsum(f"b{'kj' if self.transpose_bias else 'jk'}c,hc->bhjk", x, weights["bias"])
        scores = torch.einsum("bijhd,bikhd->bihjk", q, k) * self.dim**-0.5 + bias[:, None]
        scores = scores.masked_fill(valid[:, :, None, None] == 0, -1e9)
        mixed = torch.einsum("bihjk,bikhd->bijhd", scores.softmax(-1), v).flatten(-2)
        out = _linear(weights, "out", _linear(weights, "gate", x).sigmoid() * mixed)
        return out.transpose(1, 2) if self.node == "ending" else out


_FP32: dict[str, Any] = dict(autocast=False, biases=True)
_FULL: dict[str, Any] = dict(_FP32, precision="full", length=5, batch=2, channels=24)
_FP16: dict[str, Any] = dict(autocast=False, dtype=torch.float16, length=9, channels=64, affine=False, masked=False)
_RELU = Transition(gated=False, biases=True, residual=True)
LAYERS = {
    "autocast": (Transition(), Bias(), Attention()),
    "fp32": (replace(_RELU, masked=False, **_FP32), Bias(autocast=False), Attention(length=9, node="ending", **_FP32)),
    "full": (
        replace(_RELU, hidden=40, **_FULL),
        Bias(heads=3, **_FULL),
        Attention(heads=3, dim=8, swapped=True, **_FULL),
    ),
    "fp16-64": (Transition(hidden=128, swapped=True, **_FP16), Attention(dim=16, transpose_bias=True, **_FP16)),
    "256": (Transition(length=9, channels=256, hidden=264, biases=True), Attention(length=9, channels=256, heads=8)),
    "relu": (replace(_RELU, hidden=128, gradients=False),),
}
CHECKS = [layer.case("autocast") for layer in LAYERS["autocast"]]
CONFIGS = [layer.case(name) for name, layers in LAYERS.items() for layer in layers if name != "autocast"]


def _draw(dice: Dice, name: str) -> CheckCase:
    base: Any = dice.choice(CHECKS).build
    case = replace(base, length=dice.size(8, 70), batch=dice.size(1, 3)).case(name)
    return replace(case, name=f"layers/{name}")


def drawn(target: Target, seed: int) -> list[CheckCase]:
    return draw(_draw, 30, target, seed)
