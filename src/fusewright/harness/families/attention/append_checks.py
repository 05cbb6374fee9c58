"""Checks of `attention.append`. q, k and v are parts of one projection, and the whole cache is compared."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from fusewright import attention
from fusewright.formats import fp8
from fusewright.harness.accuracy import Expected, exactly
from fusewright.harness.cases import CheckCase, Trial
from fusewright.harness.drawing import Dice, draw
from fusewright.harness.inputs import Inputs, random_rotations
from fusewright.harness.layouts import laid_out
from fusewright.runtime.target import Target

POSITIONS, PAGE_SIZE, EPS = 40, 6, 1e-6


def exact(x: Tensor, gain: Tensor | None, angles: Tensor | None, style: str) -> Tensor:
    """The norm and the rotation in fp64, with each pair as a complex number. `angles` is [T, width]."""
    x = x.double().clone() if gain is None else rms_norm(x.double(), x.shape[-1:], gain.double(), EPS)
    if angles is not None:
        width = angles.shape[1]
        first = torch.arange(width // 2, device=x.device) * (1 if style == "halves" else 2)
        second = first + (width // 2 if style == "halves" else 1)
        turned = torch.complex(x[..., first], x[..., second]) * torch.complex(*angles.double()[:, None].chunk(2, -1))
        x[..., first], x[..., second] = turned.real, turned.imag
    return x


@dataclass(frozen=True)
class Append:
    tokens: int = 5
    heads: int = 6
    kv_heads: int = 2  # 0 for q alone
    dim: int = 80
    width: int = 80
    style: str = "halves"
    dtype: torch.dtype = torch.bfloat16
    is_fp8: bool = False
    weight_offset: float | None = 0.0  # None for no norm
    norm_v: bool = False
    q_scales: bool = False
    ring: bool = False
    layout: str = "contiguous"

    def case(self, name: str) -> CheckCase:
        return CheckCase(name, "attention.append", self)

    def __call__(self, inputs: Inputs) -> Trial:
        tokens, kv_heads, dim, dtype = self.tokens, self.kv_heads, self.dim, self.dtype
        projected = laid_out(inputs.with_outliers(tokens, self.heads + 2 * kv_heads, dim, dtype=dtype), self.layout)
        q, k, v = projected.split([self.heads, kv_heads, kv_heads], 1)
        positions, table = inputs.integers(POSITIONS, tokens), random_rotations(inputs, POSITIONS, self.width or 2)
        slots = (inputs.permutation(tokens) * PAGE_SIZE + inputs.integers(PAGE_SIZE, tokens)).int()
        slots[1::4] = -1
        old = inputs.normal(2, tokens, PAGE_SIZE, kv_heads, dim).to(torch.float8_e4m3fn if self.is_fp8 else dtype)
        weights = [None if self.weight_offset is None else inputs.normal(dim, dtype=dtype) for _ in "qk"]
        gains = [each if each is None else each.double() + (self.weight_offset or 0) for each in weights]
        q_scales = inputs.normal(POSITIONS).exp() if self.q_scales else None
        scales = (inputs.integers(8, 2, kv_heads) + 1) / 300
        named: dict[str, Any] = dict(k_scale=scales[0], v_scale=scales[1]) if self.is_fp8 else {}
        named.update(
            positions=positions, cos_sin=table if self.width else None, style=self.style, q_scales=q_scales, eps=EPS,
            q_weight=weights[0], k_weight=weights[1], weight_offset=self.weight_offset or 0.0,
        )  # fmt: skip

        def written(new: list[Tensor]) -> Tensor:
            rows, cache = (positions if self.ring else slots) % PAGE_SIZE, old.float()
            stored = fp8.encode(torch.stack(new), scales[:, None, :, None]) if self.is_fp8 else torch.stack(new)
            cache[:, (slots // PAGE_SIZE)[slots >= 0], rows[slots >= 0]] = stored.float()[:, slots >= 0]
            return cache

        def call() -> dict[str, Tensor]:
            if not kv_heads:
                return {"q": attention.append(q, None, None, None, None, None, **named)}
            caches = [laid_out(each.clone(), self.layout) for each in old]
            new_q, *new = attention.append(
                q, k, v, caches[0], caches[1], slots, norm_v=self.norm_v, ring=self.ring, return_kv=True, **named
            )
            is_right = torch.stack([each.float() for each in caches]) == written(new)
            return {"q": new_q, "k": new[0], "v": new[1], "cache is right": is_right}

        def expect() -> dict[str, Expected]:
            angles = table[positions] if self.width else None
            new_q = exact(q, gains[0], angles, self.style) * (
                1 if q_scales is None else q_scales[positions, None, None]
            )
            expected = {"q": Expected(new_q, dtype)}
            if kv_heads:
                expected["k"] = Expected(exact(k, gains[1], angles, self.style), dtype)
                expected["v"] = Expected(exact(v, v.new_ones(dim), None, ""), dtype) if self.norm_v else exactly(v)
                expected["cache is right"] = exactly(torch.ones_like(old, dtype=torch.bool))
            return expected

        return Trial(call, expect)


CASES = {
    "norm-and-rope": Append(),
    "partial-fp8": Append(dim=96, width=48, style="interleaved", is_fp8=True, weight_offset=None, q_scales=True),
    "ring": Append(dim=256, width=64, weight_offset=1.0, norm_v=True, ring=True, dtype=torch.float16, layout="padded"),
    "no-rope": Append(dim=64, width=0, layout="spread"),
    "q-alone": Append(kv_heads=0, dim=512, width=512),
}
CHECKS = [each.case(f"append/{name}") for name, each in CASES.items()]


def configs(target: Target) -> list[CheckCase]:
    """A prompt, which takes larger programs."""
    prompt = Append(tokens=target.num_sms + 3, heads=32, kv_heads=4, dim=128, width=128)
    return [prompt.case("config/append/prompt"), replace(prompt, is_fp8=True).case("config/append/prompt-fp8")]


def _draw(dice: Dice, name: str) -> CheckCase:
    base = dice.choice(list(CASES.values()))
    return replace(base, tokens=dice.size(1, 2000), layout=dice.layout()).case(f"{name}/append")


def drawn(target: Target, seed: int) -> list[CheckCase]:
    return draw(_draw, 20, target, seed)
